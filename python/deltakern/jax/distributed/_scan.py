"""Passes a state along the devices of a sequence, in a logarithmic number of rounds."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

# What a piece does to a state, and the state that it makes from zeros.
Summary = tuple[Array, Array]


def scan(
    axis_name: str,
    compose: Callable[[Summary, Summary], Summary],
    own: Summary,
    passes_on: Array,
    sources: Array,
    *,
    reverse: bool = False,
) -> Array:
    """The state that reaches this device from the `sources` devices before it, if there are any.

    `own` is for later devices. Unless it `passes_on` what came in, its sequence begins here and its
    second part is the state itself. Selection, not a product with zero, keeps sequences apart, so
    that a NaN stays in its own.
    """
    size = jax.lax.axis_size(axis_name)
    received = outgoing = own
    distance = 1
    while distance < size:
        pairs = [(rank, rank + distance) for rank in range(size - distance)]
        pairs = [(target, source) for source, target in pairs] if reverse else pairs
        message = jax.lax.ppermute(outgoing, axis_name, pairs)
        if distance == 1:
            received = message
        else:
            received = _select(distance <= sources, compose(received, message), received)
        outgoing = _select(passes_on, compose(own, received), own)
        distance *= 2
    return received[1]


def _select(condition: Array, chosen: Summary, other: Summary) -> Summary:
    return jnp.where(condition, chosen[0], other[0]), jnp.where(condition, chosen[1], other[1])
