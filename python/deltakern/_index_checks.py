"""What the front ends check of the block index's calls, as the library is not told of it."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any


def require_count(op: str, name: str, value: Any, symbolic: type = int) -> None:
    """For an option that shapes a result, which is made before the library sees the call."""
    is_integer = isinstance(value, (int, Integral, symbolic))
    if not is_integer:
        raise TypeError(f"{op}: {name}: expected an integer, got {value!r}")
    if value < 1:
        raise ValueError(f"{op}: {name}: expected 1 or more, got {value}")


def count_slots(top_k: int, blocks: int, strict: bool, lesser: Callable[..., Any] = min) -> int:
    """With `strict` the centroids do not bound the choice, as a query's own block needs none."""
    slots: int = top_k if strict else lesser(top_k, blocks)
    return slots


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
