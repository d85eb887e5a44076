"""Times WebGPU on resident float32 arrays. docs/webgpu.md has the method.

Run `python bench/webgpu_speed.py`, with `--small` on a software adapter.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import deltakern
from deltakern import webgpu

KEY_HEADS, VALUE_HEADS, SIZE, CHANNELS = 16, 32, 128, 8192
RANDOM = np.random.default_rng(0)


def normal(*shape: int) -> NDArray[np.float32]:
    return RANDOM.standard_normal(shape, np.float32)


def seconds(call: Callable[[], object], wait: Callable[[], object], calls: int) -> float:
    """The median over five rounds of `calls` calls and one wait, after a round to warm up."""
    rounds = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        rounds.append((time.perf_counter() - start) / calls)
    return statistics.median(rounds[1:])


def rule_inputs(batch: int, tokens: int) -> dict[str, NDArray[Any]]:
    return {
        "q": normal(batch, tokens, KEY_HEADS, SIZE),
        "k": normal(batch, tokens, KEY_HEADS, SIZE),
        "v": normal(batch, tokens, VALUE_HEADS, SIZE),
        "g": -0.1 * np.abs(normal(batch, tokens, VALUE_HEADS)),
        "beta": RANDOM.random((batch, tokens, VALUE_HEADS), np.float32),
    }


def resident(inputs: dict[str, NDArray[Any]]) -> dict[str, webgpu.Array]:
    return {name: webgpu.array(values) for name, values in inputs.items()}


def copy_bandwidth(size: int, calls: int) -> float:
    """Bytes read and written per second by a copy between two buffers."""
    source, target = webgpu.array(normal(size // 4)), webgpu.zeros([size // 4])
    return 2 * size / seconds(partial(target.assign, source), webgpu.synchronize, calls)


def cuda_figures(inputs: dict[str, NDArray[Any]], calls: int) -> tuple[float, float] | None:
    """CUDA's copy bandwidth, and the seconds of cuda_recurrent on `inputs`."""
    if not deltakern.status().backends["cuda"].available:
        return None
    import torch

    from deltakern.torch import delta_rule

    source = torch.randn(1 << 27, device="cuda")
    copy = partial(torch.empty_like(source).copy_, source)
    tensors: dict[str, Any] = {name: torch.from_numpy(x).cuda() for name, x in inputs.items()}
    rule = partial(delta_rule, **tensors, normalize_qk=True, kernel="cuda_recurrent")
    wait = torch.cuda.synchronize
    return 2 * source.nbytes / seconds(copy, wait, 50), seconds(rule, wait, calls)


def report(name: str, call: Callable[[], None], calls: int, note: Callable[[float], str]) -> None:
    elapsed = seconds(call, webgpu.synchronize, calls)
    kernel = deltakern.explain(call).kernel
    print(f"{name:22} {kernel:24} {elapsed * 1e6:10.1f} us  {note(elapsed)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check that it runs")
    small = parser.parse_args().small
    batch, tokens, calls, long_calls = (1, 4, 1, 1) if small else (64, 8192, 256, 8)

    chosen = webgpu.adapters()[webgpu.adapter()]
    prefill = rule_inputs(1, tokens)
    own = copy_bandwidth(1 << (20 if small else 29), min(calls, 50))
    cuda = cuda_figures(prefill, long_calls)
    bandwidth = max(own, cuda[0]) if cuda else own
    print(f"{chosen.name} ({chosen.api}): a copy moves {own / 1e9:.0f} GB/s")
    if cuda:
        print(f"CUDA: a copy moves {cuda[0] / 1e9:.0f} GB/s, cuda_recurrent {cuda[1] * 1e6:.0f} us")

    def share(*arrays: webgpu.Array) -> Callable[[float], str]:
        moved = sum(each.nbytes for each in arrays)
        return lambda elapsed: f"{moved / elapsed / bandwidth:.0%} of the faster copy's bandwidth"

    def rule(arrays: dict[str, webgpu.Array]) -> Callable[[], None]:
        out = webgpu.zeros(arrays["v"].shape)
        return partial(webgpu.run, "delta_rule", **arrays, out=out, normalize_qk=True)

    for size in dict.fromkeys((batch, 1)):
        state = webgpu.array(normal(size, VALUE_HEADS, SIZE, SIZE))
        step = resident(rule_inputs(size, 1)) | {"initial_state": state, "final_state": state}
        report(f"GDN decode, batch {size}", rule(step), calls, share(*step.values()))

    conv = resident({"x": normal(1, tokens, CHANNELS), "weight": normal(CHANNELS, 4)})
    conv["out"] = webgpu.zeros(conv["x"].shape)
    convolve = partial(webgpu.run, "causal_conv", **conv, activation="silu")
    report(f"conv 1x{tokens}", convolve, min(calls, 128), share(*conv.values()))

    report(
        f"GDN prefill 1x{tokens}",
        rule(resident(prefill)),
        long_calls,
        lambda elapsed: f"{elapsed / cuda[1]:.2f} times cuda_recurrent" if cuda else "",
    )


if __name__ == "__main__":
    main()
