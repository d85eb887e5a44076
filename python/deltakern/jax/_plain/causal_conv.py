"""The convolution as a sum of shifted inputs."""

import jax
import jax.numpy as jnp
from jax import Array

from deltakern.jax._call import Arrays, Options, Outlines, wide_dtype
from deltakern.jax._plain.sequences import Sequences, keep, take


def causal_conv(arrays: Arrays, options: Options, wanted: Outlines) -> Arrays:
    x = arrays["x"]
    sequences = Sequences(x, arrays, options)
    tokens = jax.lax.collapse(x, 0, 2).astype(wide_dtype(x))
    ids = arrays["seq_idx"].ravel() if "seq_idx" in arrays else jnp.zeros(len(tokens), jnp.int32)
    ring = arrays.get("ring_positions")
    history = sequences.initial_rows()  # From here on [N, S, D], newest last.
    if history is not None:
        history = history.mT if ring is None else _rotate(history.mT, ring)

    results = {"error_flag": sequences.faults}
    if "out" in wanted:
        results["out"] = _output(arrays, options, sequences, tokens, ids, history)
    if "final_state" in wanted:
        columns = wanted["final_state"].shape[2]
        last = _last_inputs(sequences, tokens, ids, history, columns)
        if ring is not None:
            last = _rotate(last, -(ring % columns + sequences.length))
        results["final_state"] = sequences.store(last.mT)
    return results


def _rotate(history: Array, by: Array) -> Array:
    columns = history.shape[1]
    sources = (jnp.arange(columns) + by[:, None] % columns) % columns
    return jax.vmap(take)(history, sources)


def _delay(values: Array, lag: int) -> Array:
    return jnp.pad(values, [(lag, 0)] + [(0, 0)] * (values.ndim - 1))[: len(values)]


def _output(
    arrays: Arrays,
    options: Options,
    sequences: Sequences,
    tokens: Array,
    ids: Array,
    history: Array | None,
) -> Array:
    taps = arrays["weight"].astype(tokens.dtype).T
    reach = len(taps) - 1
    _, position, live = (x.ravel() for x in sequences.of_tokens())
    live &= ids >= 0
    total = jnp.zeros_like(tokens)
    for lag in range(reach + 1):
        counts = live & (position >= lag) & (_delay(ids, lag) == ids)
        total += taps[reach - lag] * keep(counts, _delay(tokens, lag))

    if history is not None and reach:
        # It reaches a sequence's first tokens alone, and has the id of the very first.
        recent = jnp.pad(history[:, -reach:].astype(tokens.dtype), [(0, 0), (0, reach), (0, 0)])
        token = sequences.begin[:, None] + jnp.arange(reach)
        counts = jnp.arange(reach) < sequences.length[:, None]
        counts &= take(ids, token) == take(ids, token[:, :1])
        terms = sum(taps[j] * keep(counts, recent[:, j : j + reach]) for j in range(reach))
        total = total.at[token].add(terms, mode="drop")

    if "bias" in arrays:
        total += arrays["bias"].astype(tokens.dtype)
    if options["activation"] != "identity":
        total = jax.nn.silu(total) if options["activation"] == "silu" else jax.nn.relu(total)
    if "residual" in arrays:
        total += arrays["residual"].reshape(total.shape)
    return keep(live, total).reshape(arrays["x"].shape)


def _last_inputs(
    sequences: Sequences, tokens: Array, ids: Array, history: Array | None, columns: int
) -> Array:
    """The last columns of (zeros, the history, x), where they have the last token's id."""
    begin, length = sequences.begin[:, None], sequences.length[:, None]
    time = length - columns + jnp.arange(columns)
    last = keep(time >= 0, take(tokens, begin + time))
    if history is not None:
        last = jnp.where(
            time[..., None] < 0, jax.vmap(take)(history, history.shape[1] + time), last
        )
    same_id = take(ids, begin + jnp.maximum(time, 0)) == take(ids, begin + length - 1)
    return keep(same_id | (length == 0), last)
