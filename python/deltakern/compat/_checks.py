"""The checks that the drop-in front ends share."""

from collections.abc import Mapping

from torch import Tensor


def require(function: str, name: str, value: object, axes: str | None = None) -> None:
    """Raises unless `value` is a tensor, with as many axes as `axes` lists."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{function}: {name}: expected a tensor, got {type(value).__name__}")
    if axes is not None and value.ndim != axes.count(",") + 1:
        raise ValueError(f"{function}: {name}: expected shape [{axes}], got {list(value.shape)}")


def require_shape(function: str, name: str, value: Tensor, axes: str, *sizes: int) -> None:
    """For a tensor that the op will see transposed, and would describe in its own axes."""
    if value.shape != sizes:
        raise ValueError(
            f"{function}: {name}: expected shape [{axes}] = {list(sizes)}, got {list(value.shape)}"
        )
    for axis, size in zip(axes.split(", "), sizes, strict=True):
        if size == 0 and axis not in ("B", "T"):
            raise ValueError(f"{function}: {name}: expected {axis} >= 1, got shape {list(sizes)}")


def refuse_keywords(function: str, keywords: Mapping[str, object]) -> None:
    if keywords:
        raise TypeError(f"{function}: got an unexpected keyword argument {next(iter(keywords))!r}")
