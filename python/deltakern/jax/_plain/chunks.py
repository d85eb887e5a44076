"""Sequences cut into chunks at static shapes, and the sums of log decays within a chunk."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import Precision

from deltakern.jax._plain.sequences import Sequences, keep, owners, take

# exp gives 0 from here on in every dtype, and unlike -inf it can be multiplied by 0.
LEAST_LOG_DECAY = -1e4

Product = Callable[[Array, Array], Array]


def exact_product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=Precision.HIGHEST)


def product_for(tokens: Array) -> Product:
    """For bfloat16 tokens, TF32 on a GPU and three passes on a TPU are exact enough."""
    if tokens.dtype != jnp.bfloat16:
        return exact_product
    return lambda a, b: jnp.matmul(a, b, precision=Precision.HIGH)


class Chunks:
    """Arrays of [B, T, H, D] as [chunks, B, H, size, D], with zeros for tokens of no sequence.

    Each packed sequence starts a chunk, so that not even a NaN passes from one to the next.
    """

    def __init__(self, sequences: Sequences, largest_size: int) -> None:
        self._sequences = sequences
        tokens, count = sequences.tokens, sequences.count
        typical = -(-tokens // max(count, 1)) if sequences.packed else tokens
        self.size = size = min(largest_size, 1 << max(typical - 1, 0).bit_length())
        if not sequences.packed:
            self.count = -(-tokens // size)
            position = jnp.arange(self.count * size).reshape(self.count, 1, size)
            live = position < sequences.length[:, None]
        else:
            self.count = (tokens + count * (size - 1)) // size
            counts = -(-sequences.length // size)
            ends = jnp.cumsum(counts)
            self._first, self._last = ends - counts, ends - 1
            self._owner = owners(ends, self.count)
            self._rank = jnp.arange(self.count) - take(self._first, self._owner)
            position = (self._rank[:, None] * size + jnp.arange(size))[:, None]
            live = position < take(sequences.length, self._owner)[:, None, None]
            self._token = take(sequences.begin, self._owner)[:, None, None] + position
        self.live = live[:, :, None, :, None]

    def split(self, values: Array, dtype: np.dtype[Any]) -> Array:
        """[B, T, H] counts as [B, T, H, 1]."""
        values = (values if values.ndim == 4 else values[..., None]).astype(dtype)
        if self._sequences.packed:
            cut = take(values[0], self._token)
        else:
            missing = self.count * self.size - values.shape[1]
            padded = jnp.pad(values, [(0, 0), (0, missing), (0, 0), (0, 0)])
            cut = padded.reshape(len(values), self.count, self.size, *values.shape[2:])
            cut = cut.swapaxes(0, 1)
        return jnp.where(self.live, cut.swapaxes(2, 3), 0)

    def join(self, values: Array) -> Array:
        rows = jax.lax.collapse(values.transpose(1, 0, 3, 2, 4), 1, 3)
        sequence, position, live = self._sequences.of_tokens()
        if not self._sequences.packed:
            return keep(live, rows[:, : self._sequences.tokens])
        return keep(live, take(rows[0], take(self._first, sequence) * self.size + position))

    def scan(
        self, step: Callable[..., Any], initial: Array | None, zero: Array, inputs: Any
    ) -> tuple[Array, Any]:
        """`jax.lax.scan` from each sequence's initial state, or `zero`, to its final one."""
        sequences = self._sequences
        rows = jnp.broadcast_to(zero, (sequences.count, *zero.shape))
        rows = rows if initial is None else initial.astype(zero.dtype)
        if not sequences.packed:
            return jax.lax.scan(step, rows, inputs)

        def restart_and_step(state: Array, chunk: Any) -> Any:
            rank, start, own = chunk
            state, outputs = step(
                jnp.where(rank == 0, zero if start is None else start, state), own
            )
            return state, (state[0], outputs)

        starts = None if initial is None else take(rows, self._owner)
        _, (states, outputs) = jax.lax.scan(
            restart_and_step, zero[None], (self._rank, starts, inputs)
        )
        is_empty = (sequences.length == 0)[:, None, None, None]
        return jnp.where(is_empty, rows, take(states, self._last)), outputs


# Each span of tokens is summed on its own. A difference of running sums would lose the small
# gradients of a strong decay, and give NaN after a gate at -inf.


class Spans(NamedTuple):
    """Sums of `steps`, [..., size, D]."""

    before: Array  # From the chunk's start to each token
    after: Array  # From each token to the chunk's end
    whole: Array  # [..., 1, D]


def spans(steps: Array, *, decay_last: bool = False) -> Spans:
    """A token's own step comes before it, unless the decay is last."""
    before = np.tri(steps.shape[-2], k=-decay_last, dtype=steps.dtype)
    return Spans(
        exact_product(jnp.asarray(before), steps),
        exact_product(jnp.asarray(1 - before), steps),
        steps.sum(-2, keepdims=True),
    )


def spans_between(steps: Array, *, decay_last: bool = False) -> Array:
    """For `steps` of [..., size, 1], the sum from token j to token i at [i, j], or 0 if j > i."""
    before = np.tri(steps.shape[-2], k=-decay_last, dtype=steps.dtype)
    return exact_product(before * steps.mT, jnp.asarray(1 - before.T))
