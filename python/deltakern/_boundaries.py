"""Checks the boundaries of sequences that are spread over several devices."""

from collections.abc import Sequence
from itertools import pairwise


def check_boundaries(boundaries: Sequence[int], total: int | None) -> None:
    """`total` is the number of tokens on all devices, if it is known."""
    for before, after in pairwise([0, *boundaries]):
        if after < before:
            raise ValueError(
                "SequencePlan: cu_seqlens: expected entries that rise from 0 or more, "
                f"got {after} after {before}"
            )
    if total is not None and boundaries[-1] > total:
        raise ValueError(
            f"SequencePlan: cu_seqlens: expected entries up to the {total} tokens of all ranks, "
            f"got {boundaries[-1]}"
        )
