"""Trains a small Gated DeltaNet language model in JAX on every device, then lets it write.

    python examples/train_jax.py
    JAX_NUM_CPU_DEVICES=4 JAX_PLATFORMS=cpu python examples/train_jax.py --steps 50

Each device gets one row of packed passages. The text is the Python language reference that ships
with Python as `pydoc_data.topics` (copyright Python Software Foundation, under the PSF License),
one byte to a token. Needs `deltakern[jax]`.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from deltakern.jax import MixerState, gated_delta_mixer

WIDTH, HEADS, HEAD_SIZE, BYTES = 128, 2, 64, 256
INNER = HEADS * HEAD_SIZE
PASSAGES = 4  # In a row. Their number is static, and their lengths are not.

Weights = dict[str, Any]


def make_weights(layers: int) -> Weights:
    """The layers' weights are stacked, for `scan`."""
    random = np.random.default_rng(0)

    def matrix(*shape: int) -> Any:
        return random.normal(0, shape[-2] ** -0.5, shape)

    stack = {
        "into": matrix(layers, WIDTH, 4 * INNER + 2 * HEADS),
        "conv_weight": random.normal(0, 0.5, (layers, 3 * INNER, 4)),
        "A_log": np.zeros((layers, HEADS)),
        "dt_bias": random.uniform(-4, -1, (layers, HEADS)),
        "norm_weight": np.ones((layers, HEAD_SIZE)),
        "out_of": matrix(layers, INNER, WIDTH),
    }
    embedding = random.normal(0, 1, (BYTES, WIDTH))
    return {"embedding": embedding, "layers": stack, "head": matrix(WIDTH, BYTES)}


def normalize(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


def predict(
    weights: Weights, tokens: Array, cu_seqlens: Array | None, states: MixerState | None
) -> tuple[Array, MixerState | None]:
    """The logits for [B, T] tokens, and the layers' stacked states after them."""

    @jax.checkpoint
    def layer(x: Array, own: tuple[Weights, MixerState | None]) -> tuple[Array, MixerState | None]:
        weights, state = own
        ends = [3 * INNER, 4 * INNER, 4 * INNER + HEADS]
        qkv, z, a, b = jnp.split(normalize(x) @ weights["into"], ends, axis=-1)
        y, state = gated_delta_mixer(
            qkv,
            z.reshape(*tokens.shape, HEADS, HEAD_SIZE),
            a,
            b,
            weights["conv_weight"],
            weights["A_log"],
            weights["dt_bias"],
            weights["norm_weight"],
            key_heads=HEADS,
            cu_seqlens=cu_seqlens,
            state=state,
        )
        return x + y.reshape(*tokens.shape, INNER) @ weights["out_of"], state

    x, states = jax.lax.scan(layer, weights["embedding"][tokens], (weights["layers"], states))
    return normalize(x) @ weights["head"], states


def row_loss(weights: Weights, tokens: Array, targets: Array, cu_seqlens: Array) -> Array:
    """Runs on each device, with a batch of one row."""
    logits, _ = predict(weights, tokens, cu_seqlens[0], None)
    scores = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], axis=-1)
    return jnp.asarray(jax.lax.pmean(-scores.mean(), "rows"))


def make_batch(text: Any, rows: int, length: int, random: np.random.Generator) -> tuple[Any, ...]:
    """Tokens, their successors, and the boundaries of each row's passages."""
    cuts = np.sort(random.integers(0, length, (rows, PASSAGES - 1)))
    cu_seqlens = np.concatenate([np.zeros((rows, 1), int), cuts, np.full((rows, 1), length)], 1)
    shifts = random.integers(0, len(text) - length, (rows, PASSAGES))
    places = np.arange(length) + shifts.ravel().repeat(np.diff(cu_seqlens).ravel()).reshape(
        rows, -1
    )
    return text[places], text[places + 1], cu_seqlens


def train(options: argparse.Namespace) -> tuple[Weights, list[float]]:
    mesh = Mesh(jax.devices(options.device), ("rows",))
    whole, by_row = PartitionSpec(), PartitionSpec("rows")
    loss = jax.shard_map(row_loss, mesh=mesh, in_specs=(whole, *[by_row] * 3), out_specs=whole)

    @partial(jax.jit, donate_argnums=0)
    def adam_step(trees: tuple[Weights, ...], step: int, batch: Any) -> tuple[Any, Array]:
        weights, means, squares = trees
        value, gradients = jax.value_and_grad(loss)(weights, *batch)
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
        squares = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, squares, gradients)
        rate = options.rate * jnp.sqrt(1 - 0.99**step) / (1 - 0.9**step)
        weights = jax.tree.map(
            lambda w, m, s: w - rate * m / (jnp.sqrt(s) + 1e-8), weights, means, squares
        )
        return (weights, means, squares), value

    weights = make_weights(options.layers)
    zeros = jax.tree.map(np.zeros_like, weights)
    trees = jax.device_put((weights, zeros, zeros), NamedSharding(mesh, whole))
    text = np.frombuffer("\n".join(topics.values()).encode(), np.uint8).astype(np.int32)
    random, losses = np.random.default_rng(0), []
    for step in range(1, options.steps + 1):
        trees, value = adam_step(trees, step, make_batch(text, mesh.size, options.length, random))
        losses.append(float(value))
        if step % 20 == 0 or step == 1:
            print(f"step {step:4}: loss {losses[-1]:.3f}", flush=True)
    return jax.device_get(trees[0]), losses


@partial(jax.jit, static_argnames="count")
def write(weights: Weights, prompt: Array, count: int) -> Array:
    """Reads the prompt in one call, and then samples a token at a time."""
    empty = MixerState.zeros(1, HEADS, HEADS, HEAD_SIZE, HEAD_SIZE)
    states = jax.tree.map(lambda x: jnp.stack([x] * len(weights["layers"]["into"])), empty)
    _, states = predict(weights, prompt[None, :-1], None, states)

    def sample(carry: tuple[Array, Any], key: Array) -> tuple[tuple[Array, Any], Array]:
        logits, states = predict(weights, carry[0][None, None], None, carry[1])
        token = jax.random.categorical(key, 2 * logits[0, 0])
        return (token, states), token

    return jax.lax.scan(sample, (prompt[-1], states), jax.random.split(jax.random.key(0), count))[1]


def main(argv: Sequence[str] | None = None) -> list[float]:
    """Returns each step's loss."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=1024, help="tokens for each device")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rate", type=float, default=5e-3)
    parser.add_argument("--device", help="a JAX platform, such as cpu or cuda")
    options = parser.parse_args(argv)
    weights, losses = train(options)
    prompt = b"The class "
    with jax.default_device(jax.devices(options.device)[0]):
        tokens = write(weights, jnp.array(list(prompt)), 200)
    print((prompt + bytes(tokens.tolist())).decode(errors="replace"))
    return losses


if __name__ == "__main__":
    main()
