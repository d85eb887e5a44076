"""Decodes 100,000 steps, and reports the error and any growth of memory.

Run `python bench/long_decode.py cpu`, `cuda` or `webgpu`. docs/limits.md has the method.
"""

import argparse
import ctypes
import gc
import json
import mmap
import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file
from torch import Tensor

import deltakern
from deltakern import torch as ops

OPS = ("layer", "journal", "mixer", "rule")  # The slowest first
DTYPES = (("float32", "float32"), ("bfloat16", "float32"), ("bfloat16", "bfloat16"))  # With states'
HEADS = 2  # The first decays mildly, and the second not at all. They share one key head.
JOURNAL_LENGTH = 8

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Case:
    op: str
    dtype: str
    state_dtype: str
    size: int = 128  # K and V
    period: int = 1000  # So many different tokens repeat.
    periods: int = 100

    def simplest(self) -> "Case":
        """The first of the cases that have this one's reference."""
        return replace(self, op="mixer" if self.op == "journal" else self.op, state_dtype="float32")


class Decoder(NamedTuple):
    step: Callable[[int], None]  # Takes that token of the period.
    outputs: Callable[[], Tensor]  # Of the last period. It waits for the device.


class Memory(NamedTuple):
    heap: int  # Bytes that malloc has handed out
    objects: int  # Python's
    resident: int
    device: int  # Bytes in torch's CUDA tensors


def cases(backend: str, **sizes: int) -> list[Case]:
    every = [Case(op, dtype, state, **sizes) for op in OPS for dtype, state in DTYPES]
    if backend != "webgpu":
        return every
    return [case for case in every if case.op != "layer" or case.state_dtype == "float32"]


def draw(case: Case) -> tuple[Tensors, Tensors]:
    """A period's tokens, and the weights."""
    generator = torch.Generator().manual_seed(0)
    size, dtype = case.size, getattr(torch, case.dtype)
    channels, values = (2 + HEADS) * size, HEADS * size

    def normal(*shape: int, scale: float = 1) -> Tensor:
        return (scale * torch.randn(shape, generator=generator)).to(dtype)

    shapes = {"qkv": [channels], "z": [HEADS, size], "a": [HEADS], "b": [HEADS]}
    weights = {"A_log": torch.tensor([-3.0, -200.0]), "dt_bias": torch.zeros(HEADS)}
    if case.op == "rule":
        shapes = {"q": [1, size], "k": [1, size], "v": [HEADS, size], "g": [HEADS], "beta": [HEADS]}
    else:
        weights |= {"conv_weight": normal(channels, 4, scale=0.5)}
        weights |= {"norm_weight": 1 + normal(size, scale=0.2)}
    if case.op == "layer":
        shapes = {"x": [values]}
        for name, rows in {"qkv": channels, "z": values, "a": HEADS, "b": HEADS}.items():
            weights[f"in_proj_{name}"] = normal(rows, values, scale=values**-0.5)
        # Each half of y shows one head.
        blocks = [normal(size, size, scale=size**-0.5) for _ in range(HEADS)]
        weights["out_proj"] = torch.block_diag(*blocks)
    return {name: normal(1, case.period, *shape) for name, shape in shapes.items()}, weights


RAW_GATES: dict[str, Any] = {"decay_form": "softplus", "gate_form": "sigmoid"}


def reference(case: Case) -> Tensor:
    """The last period's outputs in float64. The mixer's definition rounds its q, k and v."""
    tokens, weights = ({name: x.double() for name, x in part.items()} for part in draw(case))
    if case.op == "layer":
        tokens = {n: tokens["x"] @ weights[f"in_proj_{n}"].T for n in ("qkv", "z", "a", "b")}
    gates: dict[str, Any] = {name: weights[name] for name in ("A_log", "dt_bias")} | RAW_GATES
    state = history = None
    with deltakern.use_backend("reference"):
        for _ in range(case.periods):
            inputs = list(tokens.values())
            if case.op != "rule":
                mixed, history = ops.causal_conv1d(
                    tokens["qkv"], weights["conv_weight"], activation="silu", initial_state=history
                )
                heads = mixed.to(getattr(torch, case.dtype)).double().unflatten(2, (-1, case.size))
                inputs = [*heads.split_with_sizes([1, 1, HEADS], 2), tokens["a"], tokens["b"]]
            o, state = ops.delta_rule(*inputs, initial_state=state, normalize_qk=True, **gates)
        if case.op == "rule":
            return o
        y = ops.gated_rms_norm(o, tokens["z"].view_as(o), weights["norm_weight"])
    return y.flatten(2) @ weights["out_proj"].T if case.op == "layer" else y


def layer_tensors(weights: Tensors) -> Tensors:
    """Under a checkpoint's names."""
    tensors = {f"{name}.weight": x for name, x in weights.items() if "proj" in name}
    tensors |= {name: weights[name] for name in ("A_log", "dt_bias")}
    filters = weights["conv_weight"].unsqueeze(1)
    return tensors | {"conv1d.weight": filters, "norm.weight": weights["norm_weight"]}


def new_state(case: Case, device: str) -> ops.MixerState:
    return ops.MixerState.zeros(
        *(1, 1, HEADS, case.size, case.size),
        dtype=getattr(torch, case.dtype),
        state_dtype=getattr(torch, case.state_dtype),
        device=device,
        journal_length=JOURNAL_LENGTH if case.op == "journal" else 0,
    )


def torch_decoder(case: Case, device: str) -> Decoder:
    tokens, weights = ({name: x.to(device) for name, x in part.items()} for part in draw(case))
    state = new_state(case, device)
    call: Callable[..., Tensor]
    if case.op == "layer":
        layer = ops.GatedDeltaLayer(HEADS * case.size, 1, HEADS, case.size, case.size)
        layer.load_state_dict(layer_tensors(weights), assign=True)
        layer.requires_grad_(False).stack_projections()
        call, options = layer, dict[str, Any](state=state)
    elif case.op == "rule":
        call, options = state.execute, weights | RAW_GATES | {"normalize_qk": True}
    else:
        call, options = ops.gated_delta_mixer, {**weights, "key_heads": 1, "state": state}
    steps: list[dict[str, Any]] = [
        {n: x[:, t : t + 1] for n, x in tokens.items()} | options for t in range(case.period)
    ]
    results = [torch.empty(0)] * case.period

    def step(token: int) -> None:
        results[token] = call(**steps[token])

    return Decoder(step, lambda: torch.cat(results, dim=1).cpu())


def webgpu_decoder(case: Case) -> Decoder:
    from deltakern import webgpu

    def resident(tensors: Tensors) -> dict[str, Any]:
        return {
            name: webgpu.array(x.float().numpy(), str(x.dtype).removeprefix("torch."))
            for name, x in tensors.items()
        }

    tokens, weights = draw(case)
    arrays, zeros = resident(tokens), new_state(case, "cpu")
    shape = tokens["x"].shape if case.op == "layer" else (1, case.period, HEADS, case.size)
    out = arrays["out"] = webgpu.zeros(shape, case.dtype)
    call: Callable[..., object]
    if case.op == "layer":
        with tempfile.TemporaryDirectory() as directory:
            save_checkpoint(case, weights, Path(directory))
            layer = webgpu.GatedDeltaLayer.load(directory, 0)
        call, options = layer, dict[str, Any](state=layer.make_state())
    else:
        states = {"recurrent": zeros.recurrent, "history": zeros.history, "journal": zeros.journal}
        pools = resident({name: x for name, x in states.items() if x is not None})
        if case.op == "rule":
            pools = dict.fromkeys(("initial_state", "final_state"), pools["recurrent"])
        op, option = ("delta_rule", "normalize_qk") if case.op == "rule" else ("mixer", "key_heads")
        options = resident(weights) | pools | RAW_GATES | {option: True if case.op == "rule" else 1}
        call = lambda **arguments: webgpu.run(op, **arguments)  # noqa: E731
    steps = [{n: x[:, t : t + 1] for n, x in arrays.items()} | options for t in range(case.period)]

    def step(token: int) -> None:
        call(**steps[token])

    return Decoder(step, lambda: torch.from_numpy(out.numpy()))


def save_checkpoint(case: Case, weights: Tensors, directory: Path) -> None:
    config = {
        "model_type": "qwen3_5_text",
        "hidden_size": HEADS * case.size,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": HEADS,
        "linear_key_head_dim": case.size,
        "linear_value_head_dim": case.size,
        "linear_conv_kernel_dim": 4,
        "rms_norm_eps": 1e-6,
    }
    (directory / "config.json").write_text(json.dumps(config))
    named = {f"layers.0.linear_attn.{name}": x for name, x in layer_tensors(weights).items()}
    save_file(named, directory / "model.safetensors")


class _MallocInfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


_libc = ctypes.CDLL(None)
_libc.mallinfo2.restype = _MallocInfo
_libc.malloc.restype = ctypes.c_void_p


def fill_malloc_cache() -> None:
    """glibc counts a thread's cache of small free blocks as in use, and it fills only slowly."""
    for block in [_libc.malloc(size) for size in range(24, 1040, 16) for _ in range(16)]:
        _libc.free(ctypes.c_void_p(block))


def memory() -> Memory:
    gc.collect(1)
    fill_malloc_cache()
    heap = _libc.mallinfo2().fields
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    device = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
    return Memory(heap[4] + heap[7], sys.getallocatedblocks(), pages * mmap.PAGESIZE, device)


def decode(case: Case, backend: str) -> tuple[Tensor, Memory]:
    """The last period's outputs, and how memory grew after the first fifth of the periods."""
    decoder = webgpu_decoder(case) if backend == "webgpu" else torch_decoder(case, backend)
    readings = []
    for period in range(1, case.periods + 1):
        for token in range(case.period):
            decoder.step(token)
        decoder.outputs()
        if period in (case.periods // 5, case.periods):
            readings.append(memory())
    return decoder.outputs(), Memory(*(end - start for start, end in zip(*readings, strict=True)))


def errors(actual: Tensor, expected: Tensor) -> list[float]:
    """Of each head."""
    found, right = (x.double().reshape(x.shape[1], HEADS, -1) for x in (actual, expected))
    return [float((found - right)[:, h].norm() / right[:, h].norm()) for h in range(HEADS)]


# Between processes, torch would hand over its tensors in shared memory.
def reference_job(case: Case) -> NDArray[np.float64]:
    return reference(case).numpy()


def decode_job(case: Case, backend: str) -> tuple[NDArray[np.float64], Memory]:
    outputs, growth = decode(case, backend)
    return outputs.double().numpy(), growth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=("cpu", "cuda", "webgpu"))
    parser.add_argument("--jobs", type=int, default=1, help="processes, with one thread each")
    parser.add_argument("--periods", type=int, default=Case.periods, help="of 1,000 steps")
    options = parser.parse_args()
    if options.jobs < 1 or options.periods < 5:
        parser.error("expected --jobs of 1 or more, and --periods of 5 or more")
    chosen = cases(options.backend, periods=options.periods)
    torch.set_num_threads(1)
    print("op       inputs    state     mild decay  no decay  growth", flush=True)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        distinct = dict.fromkeys(case.simplest() for case in chosen)
        references = {case: pool.submit(reference_job, case) for case in distinct}
        runs = [pool.submit(decode_job, case, options.backend) for case in chosen]
        for case, run in zip(chosen, runs, strict=True):
            outputs, growth = run.result()
            expected = references[case.simplest()].result()
            mild, none = errors(torch.from_numpy(outputs), torch.from_numpy(expected))
            name = f"{case.op:9}{case.dtype:10}{case.state_dtype:10}"
            print(f"{name}{mild:<12.1e}{none:<10.1e}{growth}", flush=True)


if __name__ == "__main__":
    main()
