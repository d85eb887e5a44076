"""Copies an input whose rows the tuned kernels could not read, for the drop-in front ends."""

import torch
from torch import Tensor

_ROW_ALIGNMENT = 16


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
