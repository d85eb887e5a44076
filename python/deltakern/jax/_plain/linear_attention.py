"""Linear attention in chunks: masked products within each, and a scan over their states."""

import jax
import jax.numpy as jnp
from jax import Array

from deltakern.jax._call import Arrays, Options, Outlines, wide_dtype
from deltakern.jax._plain.chunks import LEAST_LOG_DECAY, Chunks, product_for, spans, spans_between
from deltakern.jax._plain.sequences import Sequences


def linear_attention(arrays: Arrays, options: Options, wanted: Outlines) -> Arrays:
    dtype, product = wide_dtype(arrays["q"]), product_for(arrays["q"])
    heads, key_dim = arrays["q"].shape[2:]
    value_dim = arrays["v"].shape[3]
    sequences = Sequences(arrays["q"], arrays, options)
    # Pairs of tokens cost little beside a wide state. The history is each chunk's first state.
    size = 512 if key_dim >= 1024 else 64
    chunks = Chunks(sequences, 1 if "history" in wanted else size)
    q, v = chunks.split(arrays["q"], dtype), chunks.split(arrays["v"], dtype)
    k = chunks.split(arrays["k"], dtype) if "k" in arrays else q

    # A multiplier may be 0 or negative, so it has no logarithm: its spans count tokens instead.
    steps = chunks.live.astype(dtype)
    if "decay" not in arrays:
        g = arrays.get("g", jnp.zeros(heads))
        g = g.astype(dtype)[:, None, None] if g.ndim == 1 else chunks.split(g, dtype)
        steps = jnp.where(chunks.live, jnp.maximum(g, LEAST_LOG_DECAY), 0)

    def decay_over(span: Array) -> Array:
        if "decay" not in arrays:
            return jnp.exp(span)
        return jnp.power(arrays["decay"].astype(dtype)[:, None, None], span.astype(jnp.int32))

    last = options["decay_last"]
    before, after, whole = map(decay_over, spans(steps, decay_last=last))
    pairs = decay_over(spans_between(steps, decay_last=last)) * product(q, k.mT)
    o = product(jnp.tril(pairs, -options["strict"]), v)

    def step(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        q, k, values, decay = chunk
        return decay * state + product(k.mT, values), (product(q, state), state)

    initial, zero = sequences.initial_rows(), jnp.zeros((heads, key_dim, value_dim), dtype)
    final, (from_state, states) = chunks.scan(step, initial, zero, (q, k, after * v, whole))
    if initial is not None or chunks.count > 1:
        o += before * from_state
    results = {
        "out": chunks.join(o) * options.get("scale", key_dim**-0.5),
        "final_state": sequences.store(final),
        "error_flag": sequences.faults,
    }
    if "history" in wanted:
        history = chunks.join(jax.lax.collapse(states, 3)[..., None, :])
        results["history"] = history.reshape(wanted["history"].shape)
    return results
