"""Where each sequence lies among the tokens, and which slots it uses: src/core/sequences.h."""

import jax.numpy as jnp
from jax import Array

from deltakern import _native
from deltakern.jax._call import Arrays, Options


def widen(mask: Array, like: Array) -> Array:
    """A mask over the leading axes of `like`."""
    return mask.reshape(mask.shape + (1,) * (like.ndim - mask.ndim))


def keep(mask: Array, values: Array) -> Array:
    """Selects rather than multiplies, so that a NaN goes too."""
    return jnp.where(widen(mask, values), values, 0)


def take(values: Array, indices: Array) -> Array:
    """Rows of `values`, and zeros for an index outside them."""
    if len(values) == 0:
        return jnp.zeros(indices.shape + values.shape[1:], values.dtype)
    return values.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def owners(ends: Array, count: int) -> Array:
    """For each of `count` items, the first range that ends after it, or len(ends)."""
    marks = jnp.zeros(count + 1, jnp.int32).at[jnp.clip(ends, 0, count)].add(1)
    return jnp.cumsum(marks[:count])


class Sequences:
    """Tokens are numbered through all rows. Padding, or a sequence at fault, has a length of 0."""

    def __init__(self, tokens: Array, arrays: Arrays, options: Options) -> None:
        self.batch, self.tokens = tokens.shape[:2]
        self._initial, self._final = arrays.get("initial_state"), arrays.get("old_final_state")
        self._boundaries = boundaries = arrays.get("cu_seqlens")
        self.packed = boundaries is not None
        if boundaries is None:
            boundaries = jnp.arange(self.batch + 1) * self.tokens
        self.count = len(boundaries) - 1
        begin, end = boundaries[:-1], boundaries[1:]
        bad_lengths = (begin < 0) | (end < begin) | (end > self.batch * self.tokens)

        self._read = arrays.get("read_slots", arrays.get("write_slots"))
        self._write = arrays.get("write_slots", self._read)
        read = jnp.arange(self.count) if self._read is None else self._read
        write = read if self._write is None else self._write
        first_valid = options.get("first_valid_slot", 0)
        wanted = ~bad_lengths & (read >= first_valid)
        reads = wanted & (arrays["fresh"] == 0) if "fresh" in arrays else wanted
        writes = wanted & (write >= first_valid)
        bad_slot = jnp.zeros_like(wanted)
        for used, slots, pool in ((reads, read, self._initial), (writes, write, self._final)):
            if pool is not None:
                bad_slot |= used & (slots >= len(pool))

        self.faults = bad_lengths.any() * _native.BAD_LENGTHS | bad_slot.any() * _native.BAD_SLOT
        self.begin = begin.astype(jnp.int32)
        self.length = jnp.where(wanted & ~bad_slot, end - begin, 0).astype(jnp.int32)
        self._reads, self._writes = reads & ~bad_slot, writes & ~bad_slot

    def of_tokens(self) -> tuple[Array, Array, Array]:
        """Each token's sequence, its position there, and whether it has one. All are [B, T]."""
        token = jnp.arange(self.batch * self.tokens).reshape(self.batch, self.tokens)
        if self._boundaries is None:
            sequence = jnp.broadcast_to(jnp.arange(self.batch)[:, None], token.shape)
        else:
            sequence = owners(self._boundaries[1:], self.tokens)[None]
        position = token - take(self.begin, sequence)
        return sequence, position, (position >= 0) & (position < take(self.length, sequence))

    def initial_rows(self) -> Array | None:
        """The state that each sequence starts from."""
        if self._initial is None:
            return None
        rows = self._initial if self._read is None else take(self._initial, self._read)
        return keep(self._reads, rows)

    def store(self, rows: Array) -> Array:
        """The final state, given that of each sequence."""
        pool = self._final
        if pool is None:
            return rows
        rows = rows.astype(pool.dtype)
        if self._write is None:
            return jnp.where(widen(self._writes, rows), rows, pool)
        return pool.at[jnp.where(self._writes, self._write, len(pool))].set(rows, mode="drop")
