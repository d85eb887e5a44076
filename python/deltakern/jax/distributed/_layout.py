"""Where the sequences of a batch lie among the devices. All of it may be traced."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deltakern._boundaries import check_boundaries


class Piece(NamedTuple):
    """This device's part of the sequence that crosses one end of its shard, if any does."""

    sequence: Array | None  # None: every row of a batch that is not packed.
    tokens: Array | None  # Its local `cu_seqlens`, [2].
    before: Array  # The number of devices that it spans before this one.
    after: Array

    def take(self, states: Array) -> Array:
        return states if self.sequence is None else states[self.sequence][None]

    def put(self, states: Array, rows: Array, present: Array) -> Array:
        rows = jnp.where(present, rows, self.take(states))
        return rows if self.sequence is None else states.at[self.sequence].set(rows[0])


class Layout:
    def __init__(
        self, tokens: int | Array, cu_seqlens: Array | Sequence[int] | None, axis_name: str
    ) -> None:
        self.axis_name, self._tokens = axis_name, tokens
        size, rank = jax.lax.axis_size(axis_name), jax.lax.axis_index(axis_name)
        self._static = isinstance(tokens, Integral)
        own = _integers("tokens", tokens, 0)
        self.lengths = jnp.full(size, own) if self._static else jax.lax.all_gather(own, axis_name)
        offsets = jnp.cumulative_sum(self.lengths, include_initial=True)
        self.offset, total = offsets[rank], offsets[-1]

        self._packed = cu_seqlens is not None or not self._static
        self._traced = not self._static
        boundaries = jnp.stack([0, total])
        if cu_seqlens is not None:
            boundaries = _integers("cu_seqlens", cu_seqlens, 1)
            if len(boundaries) < 2:
                raise ValueError(
                    "SequencePlan: cu_seqlens: expected one sequence or more, got none"
                )
            if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(cu_seqlens)):
                self._traced = True
            else:
                known = size * int(tokens) if self._static else None
                check_boundaries(np.asarray(cu_seqlens).tolist(), known)
        self._rising = (jnp.diff(boundaries, prepend=0, append=total) >= 0).all()
        self._local = jnp.clip(boundaries - self.offset, 0, own)

        # An empty sequence lies with the token that follows it.
        begins, ends = boundaries[:-1], boundaries[1:]
        first, last = (
            (jnp.minimum(position, total - 1)[:, None] >= offsets[1:-1]).sum(1)
            for position in (begins, jnp.maximum(ends - 1, begins))
        )
        self._before, self._after = rank - first, last - rank
        self._enters = (first < rank) & (rank <= last)
        self._leaves = (first <= rank) & (rank < last)
        self._ends_here = last == rank

    def fit(self, op: str, tokens: Array) -> tuple[Array | None, Piece, Piece]:
        """For this device's [B, T, ...] array: its `cu_seqlens`, its first piece and its last."""
        if tokens.ndim < 2 or (self._static and self._tokens != tokens.shape[1]):
            expected = f"the plan's {self._tokens} tokens" if self._static else "[B, T, ...]"
            raise ValueError(f"{op}: expected {expected}, got shape {list(tokens.shape)}")
        if not self._packed:
            return None, self._piece(self._enters, None), self._piece(self._leaves, None)
        # A kernel that failed on one device would leave the others waiting in a collective.
        local = jnp.where(self._is_valid(tokens), self._local, 0)
        return local, self._piece(self._enters, local), self._piece(self._leaves, local)

    def finish(self, out: Array, states: Array | None) -> tuple[Array, Array | None]:
        """Zeroes the states of sequences that end on other devices. A faulty plan gives NaN."""
        if states is not None:
            states = jnp.where(self._ends_here.reshape(-1, *[1] * (states.ndim - 1)), states, 0)
        if not self._traced:
            return out, states
        factor = jnp.where(self._is_valid(out), 1, jnp.nan)
        if states is not None:
            states = states * factor.astype(states.dtype)
        return out * factor.astype(out.dtype), states

    def _is_valid(self, tokens: Array) -> Array:
        return self._rising & ((self.lengths >= 0) & (self.lengths <= tokens.shape[1])).all()

    def _piece(self, crosses: Array, local: Array | None) -> Piece:
        row, found = jnp.argmax(crosses), crosses.any()
        before, after = (jnp.where(found, x[row], 0) for x in (self._before, self._after))
        if local is None:
            return Piece(None, None, before, after)
        return Piece(row, jnp.where(found, local[row + jnp.arange(2)], 0), before, after)


def starting_states(initial: Array | None, outline: jax.ShapeDtypeStruct) -> Array:
    return jnp.zeros(outline.shape, outline.dtype) if initial is None else jnp.asarray(initial)


def _integers(name: str, value: Any, axes: int) -> Array:
    array = jnp.asarray(value)
    if array.ndim != axes or not jnp.issubdtype(array.dtype, jnp.integer):
        expected = "one axis of integers" if axes else "an integer"
        raise TypeError(
            f"SequencePlan: {name}: expected {expected}, got {array.dtype} {list(array.shape)}"
        )
    return array.astype(jnp.int32)
