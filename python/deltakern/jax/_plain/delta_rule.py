"""The delta rule in chunks: matrix products within each, and a scan over their states."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deltakern.jax._call import Arrays, Options, Outline, Outlines, wide_dtype
from deltakern.jax._plain.chunks import (
    LEAST_LOG_DECAY,
    Chunks,
    Product,
    exact_product,
    product_for,
    spans,
    spans_between,
)
from deltakern.jax._plain.sequences import Sequences

_CHUNK_SIZE = 64

Scan = Callable[[Callable[..., Any], Any], tuple[Array, Any]]


class _Tokens(NamedTuple):
    """[chunks, B, H, size, D]. q and k have the key heads, and a gate per head has D = 1."""

    q: Array
    k: Array
    values: Array  # write * v
    g: Array
    erase: Array
    beta: Array
    value_decay: Array | None


def delta_rule(arrays: Arrays, options: Options, _: Outlines) -> Arrays:
    k, v = arrays["k"], arrays["v"]
    sequences = Sequences(k, arrays, options)
    chunks = Chunks(sequences, _CHUNK_SIZE)
    tokens = _read_tokens(chunks, arrays, options)

    def stored(state: Array) -> Array:
        return state.mT if options["state_layout"] == "vk" else state

    def spread(per_key_head: Array) -> Array:
        members = v.shape[2] // k.shape[2]
        if options["head_order"] == "tiled":
            return jnp.tile(per_key_head, (members, 1, 1))
        return jnp.repeat(per_key_head, members, axis=-3)

    def scan(step: Callable[..., Any], inputs: Any) -> tuple[Array, Any]:
        initial = sequences.initial_rows()
        zero = jnp.zeros((v.shape[2], k.shape[3], v.shape[3]), wide_dtype(k))
        return chunks.scan(step, None if initial is None else stored(initial), zero, inputs)

    # With a gate on the state's columns, each would need products of its own.
    if chunks.size == 1 or tokens.value_decay is not None or tokens.beta.shape[-1] > 1:
        final, o = _by_tokens(tokens._replace(q=spread(tokens.q), k=spread(tokens.k)), scan)
    else:
        final, o = _by_chunks(tokens, scan, spread, product_for(k))
    return {
        "out": chunks.join(o) * options.get("scale", k.shape[3] ** -0.5),
        "final_state": sequences.store(stored(final)),
        "error_flag": sequences.faults,
    }


def summary(arrays: Arrays, options: Options, _: Outlines) -> Arrays:
    """The final state of [identity | zeros], to which [zeros | v] is written."""
    k, v = arrays["k"], arrays["v"]
    key_dim = k.shape[3]
    inputs = {"q": k, **arrays}
    for name in ("v", "write"):
        if name in arrays and arrays[name].ndim == 4:
            inputs[name] = jnp.pad(arrays[name], [(0, 0)] * 3 + [(key_dim, 0)])
    start = jnp.eye(key_dim, key_dim + v.shape[3], dtype=wide_dtype(k))
    rows = (Sequences(k, arrays, options).count, v.shape[2])
    inputs["initial_state"] = jnp.broadcast_to(start, rows + start.shape)
    results = delta_rule(inputs, {**options, "state_layout": "kv"}, {})
    parts = jnp.split(results["final_state"], [key_dim], axis=-1)
    transition, offset = (part.mT if options["state_layout"] == "vk" else part for part in parts)
    return {"transition": transition, "offset": offset, "error_flag": results["error_flag"]}


# ---- Inputs ----


def _read_tokens(chunks: Chunks, arrays: Arrays, options: Options) -> _Tokens:
    dtype = wide_dtype(arrays["k"])
    v = chunks.split(arrays["v"], dtype)
    per_head = Outline((*v.shape[:-1], 1), dtype)

    def unit(name: str) -> Array:
        x = chunks.split(arrays[name], dtype)
        if not options["normalize_qk"]:
            return x
        squares = jnp.square(x).sum(-1, keepdims=True) + options.get("qk_eps", 1e-6)
        return x * jax.lax.rsqrt(jnp.where(chunks.live, squares, 1))

    def gate(name: str) -> Array:
        if name not in arrays:
            return jnp.ones(*per_head)
        x = chunks.split(arrays[name], dtype)
        if options["gate_form"] == "activated":
            return x
        doubled = options["gate_form"] == "twice_sigmoid" and name != "write"
        return jax.nn.sigmoid(x) * (1 + doubled)

    g = jnp.zeros(*per_head)
    if "g" in arrays:
        g = _log_decay(chunks.split(arrays["g"], dtype), arrays, options)
        g = jnp.where(chunks.live, jnp.maximum(g, LEAST_LOG_DECAY), 0)
    value_decay = chunks.split(arrays["value_decay"], dtype) if "value_decay" in arrays else None
    values = gate("write") * v
    return _Tokens(unit("q"), unit("k"), values, g, gate("erase"), gate("beta"), value_decay)


def _log_decay(raw: Array, arrays: Arrays, options: Options) -> Array:
    """No step overflows, as infinity times 0 would be NaN here or in the gradient."""
    if options["decay_form"] == "log":
        return raw

    def per_head(name: str) -> Array:
        weight = arrays.get(name, jnp.zeros(raw.shape[2]))
        return weight.astype(raw.dtype).reshape(len(weight), 1, -1)

    x, a_log = raw + per_head("dt_bias"), per_head("A_log")
    if options["decay_form"] == "bounded":
        rate = jnp.exp(jnp.minimum(a_log, math.log(np.finfo(raw.dtype).max) - 1))
        return float(options["lower_bound"]) * jax.nn.sigmoid(rate * x)
    # Far below 0, softplus is exp.
    log_softplus = jnp.where(x < -40, x, jnp.log(jax.nn.softplus(jnp.maximum(x, -41))))
    return -jnp.exp(jnp.minimum(a_log + log_softplus, math.log(-LEAST_LOG_DECAY)))


# ---- Token by token ----


def _by_tokens(tokens: _Tokens, scan: Scan) -> tuple[Array, Array]:
    def advance(state: Array, token: _Tokens) -> tuple[Array, Array]:
        state *= jnp.exp(token.g)[..., None]
        if token.value_decay is not None:
            state *= jnp.exp(token.value_decay)[..., None, :]
        u = token.beta * (token.values - ((token.erase * token.k)[..., None] * state).sum(-2))
        state += token.k[..., None] * u[..., None, :]
        return state, (token.q[..., None] * state).sum(-2)

    @jax.checkpoint  # The backward pass then keeps a state for each chunk, not for each token.
    def step(state: Array, chunk: _Tokens) -> tuple[Array, Array]:
        in_time = jax.tree.map(lambda x: jnp.moveaxis(x, -2, 0), chunk)
        state, o = jax.lax.scan(advance, state, in_time)
        return state, jnp.moveaxis(o, 0, -2)

    return scan(step, tokens)


# ---- Chunk by chunk ----


def _by_chunks(
    tokens: _Tokens, scan: Scan, spread: Callable[[Array], Array], product: Product
) -> tuple[Array, Array]:
    """With S the chunk's first state, its rows of u solve (I + coupling) u = values - erasers S."""
    q, k, g = spread(tokens.q), spread(tokens.k), tokens.g
    size = k.shape[-2]
    erase = tokens.beta * tokens.erase
    if g.shape[-1] > 1:
        coupling, reads = _products_by_halves(jnp.stack([erase * k, q]), k, g, product)
        reads += jnp.eye(size, dtype=k.dtype) * (q * k).sum(-1, keepdims=True)
    else:
        decay = jnp.tril(jnp.exp(spans_between(g)))
        reads = decay * spread(product(tokens.q, tokens.k.mT))
        if erase.shape[-1] > 1:
            coupling = decay * product(erase * k, k.mT)
        else:
            coupling = decay * erase * spread(product(tokens.k, tokens.k.mT))
    # Substitution: a series in powers of the coupling would blow up on repeated keys.
    identity = jnp.broadcast_to(jnp.eye(size, dtype=k.dtype), coupling.shape)
    inverse = jax.lax.linalg.triangular_solve(
        coupling, identity, left_side=True, lower=True, unit_diagonal=True
    )
    before, after, whole = map(jnp.exp, spans(g))
    readers = jnp.concatenate([product(inverse, before * erase * k), before * q], axis=-2)

    def step(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        readers, values, writers, decay = chunk
        erased, o = jnp.split(product(readers, state), 2, axis=-2)
        u = values - erased
        return decay * state + product(writers, u), (o, u)

    values = product(inverse, tokens.beta * tokens.values)
    final, (o, u) = scan(step, (readers, values, (after * k).mT, whole.mT))
    return final, o + product(reads, u)


def _products_by_halves(rows: Array, k: Array, g: Array, product: Product) -> Array:
    """The sum over channels of rows[i] * k[j] * the decay from j to i, at [i, j] for j < i.

    Any such pair lies in the two halves of exactly one aligned block of 2, 4, ... tokens. Its decay
    is split at that block's middle, so both factors are at most 1 however strong the decay is.
    """
    size = k.shape[-2]
    i, j = np.indices((size, size))
    half = 1 << np.arange(size.bit_length() - 1)[:, None, None]
    in_later_half = i // half % 2 == 1
    to_middle = (i // half == j // half) & np.where(in_later_half, j <= i, j > i)
    across = in_later_half & (j // half == i // half - 1)

    @jax.checkpoint
    def add_level(total: Array, level: tuple[Array, Array]) -> tuple[Array, None]:
        span, pairs = level
        factor = jnp.exp(exact_product(span, g))
        return jnp.where(pairs, product(rows * factor, (k * factor).mT), total), None

    total = jnp.zeros((*rows.shape[:-1], size), k.dtype)
    levels = (jnp.asarray(to_middle, k.dtype), jnp.asarray(across))
    return jax.lax.scan(add_level, total, levels)[0]
