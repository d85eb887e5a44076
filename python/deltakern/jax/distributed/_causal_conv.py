"""The causal convolution on a sequence that is split over devices.

A piece shifts the state by its length and adds its newest inputs, so halos chain as summaries do.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

import deltakern.jax as local
from deltakern.jax._call import wide_dtype
from deltakern.jax._causal_conv import CONV
from deltakern.jax.distributed._layout import starting_states
from deltakern.jax.distributed._plan import SequencePlan, begin
from deltakern.jax.distributed._scan import Summary, scan


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    plan: SequencePlan,
    activation: str | None = None,
    residual: Array | None = None,
    initial_state: Array | None = None,
    final_state: bool = True,
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> tuple[Array, Array | None]:
    """The convolution on this device's tokens, as `deltakern.distributed.causal_conv1d`.

    Returns:
        y for this device's tokens, and the final state or None, as from `delta_rule`.
    """
    layout = begin("causal_conv", plan, final_state)
    x, weight = CONV.array("x", x), CONV.array("weight", weight)
    boundaries, head, tail = layout.fit("causal_conv", x)
    run = functools.partial(
        local.causal_conv1d,
        x,
        weight,
        bias,
        activation=activation,
        residual=residual,
        cu_seqlens=boundaries,
        kernel=kernel,
        backward_kernel=backward_kernel,
    )
    _, outline = jax.eval_shape(lambda: run(initial_state=initial_state))
    states = starting_states(initial_state, outline)
    # Wide, so that neither a halo nor its gradient is rounded on the way.
    states = states.astype(jnp.promote_types(states.dtype, wide_dtype(x)))

    columns = states.shape[2]
    if x.shape[1] and columns:
        start, stop = (0, x.shape[1]) if tail.tokens is None else tail.tokens
        positions = stop - columns + jnp.arange(columns)
        newest = jnp.where(positions >= start, jnp.take(x, positions, 1, mode="clip").mT, 0)
        own = jnp.asarray(stop - start), newest.astype(states.dtype)
        initial = jnp.where(tail.before == 0, tail.take(states), 0)
        own = _compose(own, (jnp.zeros_like(own[0]), initial))
        incoming = scan(layout.axis_name, _compose, own, tail.before > 0, head.before)
        states = head.put(states, incoming, head.before > 0)
    y, final = run(initial_state=states, final_state=final_state)
    return layout.finish(y, None if final is None else final.astype(outline.dtype))


def _compose(later: Summary, earlier: Summary) -> Summary:
    length, newest = later
    older = jnp.take(earlier[1], jnp.arange(newest.shape[2]) + length, 2, fill_value=0)
    return length + earlier[0], newest + older
