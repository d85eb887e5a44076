"""The centroids of blocks of keys."""

from torch import SymInt, Tensor

from deltakern._index_checks import refuse_new_table, require_count
from deltakern._spellings import CENTROIDS_SPELLINGS
from deltakern.torch._backward import Backward
from deltakern.torch._native_op import Tensors, wide_dtype
from deltakern.torch._operation import Operation


def _new_centroids(keys: Tensor | None, block_size: int) -> Tensor | None:
    if keys is None or keys.ndim != 3:
        return None
    batch, tokens, channels = keys.shape
    return keys.new_empty((batch, (tokens + block_size - 1) // block_size, channels))


def _new_state(keys: Tensor | None) -> Tensor | None:
    if keys is None or keys.ndim != 3:
        return None
    return keys.new_empty((keys.shape[0], 2, keys.shape[2]), dtype=wide_dtype(keys))


class _Centroids(Operation):
    spellings = CENTROIDS_SPELLINGS

    def objection(self, inputs: Tensors, given: Tensors) -> str | None:
        if all(tensor is None for tensor in (*inputs[1:], *given[:-1])):
            return None
        return (
            f"{self.name}: a call that resumes or writes given tensors has no gradient. "
            "Pool all the keys in one call, without `out`"
        )


_OPERATION = _Centroids(
    "block_centroids",
    inputs="keys offsets initial_state",
    options="int block_size, SymInt offset, bool pad_zeros",
    results={"out": (_new_centroids, "keys block_size"), "final_state": (_new_state, "keys")},
    advances={"initial_state": "final_state"},
)
_OPERATION.backward = Backward(_OPERATION, "keys", required="keys").gradients


def block_centroids(
    keys: Tensor,
    block_size: int = 64,
    *,
    pad_zeros: bool = False,
    offset: int = 0,
    offsets: Tensor | None = None,
    initial_state: Tensor | None = None,
    final_state: Tensor | bool = True,
    out: Tensor | None = None,
    error_flag: Tensor | None = None,
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Half the sum of the mean and the maximum of each block's keys, for prefill and decode alike.

    Args:
        keys: [B, T, D]. Key t of row b has the position `offset + offsets[b] + t`.
        block_size: The positions in a block.
        pad_zeros: Fill a partial block up with zeros, which count in its mean and its maximum.
        offset, offsets: A number, and [B] integers of which a negative one marks padding. Either
            needs `out`.
        initial_state: [B, 2, D]: the sum and the maximum of the open block's keys so far. It is
            needed with `offsets`, or with an `offset` inside a block.
        final_state: True makes a new float32 one (float64 for float64 keys), and False none. A
            tensor is written to; pass `initial_state` to advance it in place. It has no gradient.
        out: A table [B, N, D] that begins at position 0. Only the blocks of `keys` are written.
        error_flag, kernel, backward_kernel: As in `delta_rule`.

    Returns:
        `out`, or else [B, ceil(T / block_size), D] in the dtype of keys; and the state or None.
    """
    require_count(_OPERATION.name, "block_size", block_size, SymInt)
    if out is None and (offset != 0 or offsets is not None):
        refuse_new_table()
    new = (out is None, final_state is True)
    given = (out, None if isinstance(final_state, bool) else final_state, error_flag)
    options = (block_size, offset, pad_zeros)
    out, state, _ = _OPERATION.call(
        (keys, offsets, initial_state), options, new, given, kernel, backward_kernel
    )
    assert out is not None
    if state is not None and final_state is True and state.requires_grad:
        state = state.detach()
    return out, state
