"""What the front ends check of the block index's calls, as the library is not told of it."""

from collections.abc import Sequence


def refuse_new_table() -> None:
    raise ValueError(
        "block_centroids: out: expected the table to extend beside an offset, got none"
    )


def check_penalty(distance_penalty: object) -> None:
    """The library would take an absent one for 0, which is not the default."""
    if distance_penalty is None:
        raise TypeError("block_topk: distance_penalty: expected a number, got None")


def check_slots(out_shape: Sequence[int], slots: int) -> None:
    """The library takes K from the indices, and never sees `top_k`."""
    if len(out_shape) == 3 and out_shape[2] != slots:
        raise ValueError(f"block_topk: out: expected K = {slots}, got {list(out_shape)}")
