"""Times the projections, linear attention and the block index on resident WebGPU arrays.

Run `python bench/webgpu_ops.py`, with `--small` on a software adapter.
"""

import argparse
import itertools
import math
from collections.abc import Callable
from functools import partial

import numpy as np
from webgpu_speed import RANDOM, normal, report

from deltakern import webgpu

POOL = 1 << 20
# Decode takes turns over this many bytes of weights, so that no cache holds them.
WEIGHT_BYTES = 120e6


def noise(*shape: int, dtype: str = "float32") -> webgpu.Array:
    """Random values, which repeat after POOL of them."""
    count = math.prod(shape)
    size = min(count, POOL)
    values = RANDOM.integers(1 << 32, size=size) if dtype == "uint32" else normal(size)
    pool, result = webgpu.array(values, dtype), webgpu.zeros([count], dtype)
    for first in range(0, count, size):
        result[first : first + size].assign(pool[: count - first])
    return result.reshape(*shape)


def bandwidth(*arrays: webgpu.Array) -> Callable[[float], str]:
    return lambda elapsed: f"{sum(each.nbytes for each in arrays) / elapsed / 1e9:.0f} GB/s"


def projection(bits: int, tokens: int, rows: int, depth: int, calls: int) -> None:
    def draw() -> dict[str, webgpu.Array]:
        if bits == 0:
            return {"weight": noise(rows, depth, dtype="bfloat16")}
        groups = {name: noise(rows, depth // 64, dtype="bfloat16") for name in ("scales", "biases")}
        return {"weight": noise(rows, depth * bits // 32, dtype="uint32"), **groups}

    weights = [draw()]
    size = sum(each.nbytes for each in weights[0].values())
    weights += [draw() for _ in range(min(int(WEIGHT_BYTES / size), calls - 1))]
    turns = itertools.cycle(weights)
    x, out = noise(tokens, depth, dtype="bfloat16"), webgpu.zeros([tokens, rows], "bfloat16")
    run = partial(webgpu.run, "affine_matmul", x=x, out=out, bits=bits, group_size=bits and 64)
    report(
        f"{bits or 16}-bit {tokens}x{rows}x{depth}",
        lambda: run(**next(turns)),
        calls,
        lambda s: f"{size / s / 1e9:.0f} GB/s, {2 * tokens * rows * depth / s / 1e12:.1f} TFLOPS",
    )


def attention(name: str, inputs: dict[str, webgpu.Array], calls: int, **options: object) -> None:
    """A call without states, and its gradients, the decay's too."""
    out = noise(*inputs["q"].shape[:3], inputs["v"].shape[3])
    grads = {f"grad_{key}": webgpu.zeros(each.shape) for key, each in inputs.items()}
    run = partial(webgpu.run, **inputs, **options)
    report(name, partial(run, "linear_attention", out=out), calls, lambda _: "")
    backward = partial(run, "linear_attention_backward", grad_out=out, **grads)
    report("  backward", backward, 1, lambda _: "")


def attentions(tokens: int, size: int, keys: int, calls: int) -> None:
    def heads(batch: int, length: int) -> dict[str, webgpu.Array]:
        g = webgpu.array(np.full([batch, length, 32], -0.01, np.float32))
        return {name: noise(batch, length, 32, size) for name in "qkv"} | {"g": g}

    def dragon(batch: int, length: int) -> dict[str, webgpu.Array]:
        decay = webgpu.array(np.full([4], 0.97, np.float32))
        return {
            "q": noise(batch, length, 4, keys),
            "v": noise(batch, length, 1, 2 * size),
            "decay": decay,
        }

    def decode(name: str, inputs: dict[str, webgpu.Array], **options: object) -> None:
        batch, _, count, width = inputs["q"].shape
        state = webgpu.zeros([batch, count, width, inputs["v"].shape[3]])
        out = webgpu.zeros([batch, 1, count, state.shape[3]])
        arrays = inputs | {"initial_state": state, "final_state": state, "out": out}
        step = partial(webgpu.run, "linear_attention", **arrays, **options)
        report(name, step, calls, bandwidth(state, state))

    form = {"scale": 1.0, "strict": True, "decay_last": True}
    decode("GLA decode, batch 64", heads(64, 1))
    decode("Dragon decode", dragon(1, 1), **form)
    attention(f"GLA 1x{16 * tokens}", heads(1, 16 * tokens), 2)
    for batch, length in ((4, tokens), (1, 4 * tokens)):
        inputs = dragon(batch, length)
        for kernel in ("webgpu_wide", "webgpu_recurrent"):
            attention(f"Dragon {batch}x{length}", inputs, 2, kernel=kernel, **form)


def block_index(tokens: int, calls: int) -> None:
    keys = noise(1, tokens, 64, dtype="bfloat16")
    centroids = webgpu.zeros([1, tokens // 64, 64], "bfloat16")
    pool = partial(webgpu.run, "block_centroids", keys=keys, out=centroids, block_size=64)
    report(f"centroids {tokens}", pool, calls, bandwidth(keys))

    choose = partial(webgpu.run, "block_topk", block_size=64, distance_penalty=0.5)
    for queries, offset in ((tokens // 16, 0), (1, tokens - 1)):
        out = webgpu.zeros([1, queries, 32], "int32")
        call = partial(choose, q=keys[:, :queries], centroids=centroids, out=out, offset=offset)
        report(f"top-k {queries} at {offset}", call, calls, lambda _: "")

    names = ("local", "sparse", "compressed", "out")
    streams = {name: noise(1, 16, tokens // 32, 64, dtype="bfloat16") for name in names}
    mix = partial(webgpu.run, "superposition", **streams, logits=noise(1, tokens // 32, 3))
    report("superposition", mix, calls, bandwidth(*streams.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check that it runs")
    small = parser.parse_args().small
    shrink, calls = (64, 1) if small else (1, 256)

    print(webgpu.adapters()[webgpu.adapter()].name)
    for bits, tokens in ((4, 1), (8, 1), (0, 1), (4, 4)):
        projection(bits, tokens, 32768 // shrink, 8192 // shrink, calls)
    projection(4, 1, 12288 // shrink, 2560, calls)
    projection(4, 2048 // shrink, 12288 // shrink, 2560, min(calls, 4))
    attentions(512 // shrink, 128 // shrink, 8192 // shrink, calls)
    block_index((1 << 20) // shrink**2, min(calls, 128))


if __name__ == "__main__":
    main()
