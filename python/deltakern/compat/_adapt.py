"""What the drop-in front ends share."""

from collections.abc import Mapping

import torch
from torch import Tensor

_ROW_ALIGNMENT = 16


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


def dense_rows(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy where the tuned kernels could not read its last axis as it lies.

    The copy costs one pass over the input, and a general kernel many times that. What is no
    strided tensor is left for the op to refuse.
    """
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return tensor
    if tensor.ndim == 0 or tensor.shape[-1] == 1:
        return tensor
    if tensor.stride(-1) != 1 or (tensor.is_cuda and _copy_would_align(tensor)):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _copy_would_align(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling():  # There the compiler chooses the addresses.
        return False
    step = _ROW_ALIGNMENT // tensor.element_size()
    if tensor.shape[-1] % step != 0:
        return False
    if tensor.storage_offset() % step != 0:
        return True
    return not tensor.is_contiguous() and any(stride % step for stride in tensor.stride()[:-1])
