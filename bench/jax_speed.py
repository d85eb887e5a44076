"""Times `deltakern.jax` under `jit`, beside the same kernels in PyTorch and the plain JAX form.

    python bench/jax_speed.py --device cuda

Each time is the median wall time of a call, among calls issued back to back, with the contenders
taking turns. The inputs are far larger than any cache. Needs `deltakern[jax,torch]`.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the card.

import jax
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

import deltakern
import deltakern.jax
import deltakern.torch

ROWS = ("gdn", "gdn-train", "kda", "conv", "mixer")
KEY_HEADS, HEADS, SIZE = 16, 32, 128
CHANNELS = (2 * KEY_HEADS + HEADS) * SIZE
# Twice the limits of accuracy, as two results are compared and neither is exact.
LIMITS = {"cpu": 2e-4, "cuda": 2e-2}

Contender = Callable[[], Any]


def make_inputs(row: str, tokens: int, device: str) -> dict[str, Tensor]:
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    if row == "conv":
        return {"x": normal(1, tokens, CHANNELS), "weight": normal(CHANNELS, 4)}
    values, gate = normal(1, tokens, HEADS, SIZE), normal(1, tokens, HEADS)
    if row == "mixer":
        inputs = {"qkv": normal(1, tokens, CHANNELS), "z": values, "a": gate, "b": gate.flip(1)}
        inputs |= {"conv_weight": normal(CHANNELS, 4), "norm_weight": normal(SIZE)}
        return inputs | {"A_log": normal(HEADS) - 2, "dt_bias": normal(HEADS)}
    keys = (1, tokens, HEADS if row == "kda" else KEY_HEADS, SIZE)
    q, k = (torch.nn.functional.normalize(normal(*keys), dim=-1) for _ in "qk")
    g = -0.1 * torch.nn.functional.softplus(normal(*keys if row == "kda" else gate.shape).float())
    return {"q": q, "k": k, "v": values, "g": g, "beta": gate.sigmoid()}


def forward(row: str, module: Any, inputs: dict[str, Any], **options: Any) -> Any:
    """The output, and the final state where the op makes one."""
    if row == "conv":
        return module.causal_conv1d(**inputs, activation="silu", **options)
    if row == "mixer":
        return module.gated_delta_mixer(**inputs, key_heads=KEY_HEADS, **options)
    return module.delta_rule(**inputs, **options)


def in_torch(row: str, copies: list[dict[str, Tensor]]) -> Contender:
    def infer(inputs: dict[str, Tensor]) -> Any:
        return forward(row, deltakern.torch, inputs)

    def train(inputs: dict[str, Tensor]) -> Any:
        o, state = infer(inputs)
        leaves = [inputs[name] for name in sorted(inputs)]
        return o, state, torch.autograd.grad(o, leaves, inputs["v"])

    if not row.endswith("-train"):
        return lambda: [infer(inputs) for inputs in copies]
    leaves = [{name: x.detach().requires_grad_() for name, x in each.items()} for each in copies]
    return lambda: [train(inputs) for inputs in leaves]


def in_jax(row: str, copies: list[dict[str, jax.Array]], kernel: str | None) -> Contender:
    def infer(inputs: dict[str, jax.Array]) -> Any:
        return forward(row, deltakern.jax, inputs, kernel=kernel)

    def train(inputs: dict[str, jax.Array]) -> Any:
        o, pull, state = jax.vjp(infer, inputs, has_aux=True)
        return o, state, pull(inputs["v"])

    compiled = jax.jit(lambda copies: [*map(train if row.endswith("-train") else infer, copies)])
    return lambda: compiled(copies)


def largest_error(results: Any, expected: Any) -> float:
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True)
    wide = ((from_dlpack(a).float(), b.detach().float()) for a, b in pairs)
    return max(float((a - b).norm() / b.norm()) for a, b in wide)


def seconds_per_call(contender: Contender, calls: int, device: str) -> float:
    start = time.perf_counter()
    for _ in range(calls - 1):
        contender()
    jax.block_until_ready(contender())
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def measure(row: str, options: argparse.Namespace) -> list[float]:
    """The seconds of PyTorch, of the FFI and, if it is wanted, of the plain form."""
    device = options.device
    tensors = [make_inputs(row, options.tokens, device) for _ in range(options.ops)]
    arrays = jax.tree.map(lambda x: jax.numpy.from_dlpack(x).copy(), tensors)
    kernels = [None, "plain"] if options.plain else [None]
    contenders = [in_torch(row, tensors), *(in_jax(row, arrays, kernel) for kernel in kernels)]
    for contender in contenders[1:]:
        error = largest_error(jax.block_until_ready(contender()), contenders[0]())
        if not error <= LIMITS[device]:
            raise SystemExit(f"{row}: JAX differs from PyTorch by {error:.3g}")
    # A sample lasts about 0.2 s, so that waiting for its last call counts for little.
    first = [min(seconds_per_call(each, 1, device) for _ in range(2)) for each in contenders]
    calls = [max(1, int(0.2 / seconds)) for seconds in first]
    turns = [
        [seconds_per_call(*pair, device) for pair in zip(contenders, calls, strict=True)]
        for _ in range(options.samples)
    ]
    return [statistics.median(samples) / options.ops for samples in zip(*turns, strict=True)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--ops", type=int, default=1, help="calls in one compiled function")
    parser.add_argument("--samples", type=int, default=7)
    parser.add_argument("--plain", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args(argv)
    hardware = deltakern.status().backends[options.device].reason
    print(f"1 x {options.tokens}; {hardware}; jax {jax.__version__}, torch {torch.__version__}")
    print(f"{'':10}{'PyTorch ms':>12}{'JAX ms':>12}{'/ PyTorch':>12}{'plain ms':>12}{'/ JAX':>12}")
    for row in options.rows:
        in_pytorch, ffi, *plain = (1e3 * seconds for seconds in measure(row, options))
        cells = [in_pytorch, ffi, ffi / in_pytorch, *plain, *(x / ffi for x in plain)]
        print(f"{row:10}" + "".join(f"{cell:12.3f}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
