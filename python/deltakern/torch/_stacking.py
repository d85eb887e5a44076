"""Runs neighbouring projections of one format as one product.

Each module keeps its own tensors under its own names. `stack` makes them rows of one matrix, and
`Products` finds out whether they still are, so no copy of a weight can go stale.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from deltakern.torch._affine_linear import AffineLinear
from deltakern.torch._affine_matmul import affine_matmul

_PLAIN_TENSORS = (Tensor, nn.Parameter)
_ROW_MULTIPLE = 8  # A product's rows are the next kernel's stride, which must stay aligned.


def own_tensors(modules: Iterable[Any]) -> list[Tensor] | None:
    """Their weights, or None if a call of any of the modules could do more than multiply."""
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        return None
    tensors: list[Any] = []
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__:
            return None
        if type(module) is AffineLinear:
            tensors += module._buffers.values()
        elif type(module) is nn.Linear and module._parameters["bias"] is None:
            tensors.append(module.weight)
        else:
            return None
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TENSORS:
            return None
    return tensors


def _format(module: nn.Module) -> tuple[int, int]:
    return (module.bits, module.group_size) if isinstance(module, AffineLinear) else (0, 0)


def _runs(modules: Sequence[nn.Module]) -> list[list[nn.Module]]:
    """Neighbours that can be one product."""

    def kind(module: nn.Module) -> object:
        tensors = own_tensors([module])
        if tensors is None or any(x.ndim != 2 or len(x) != len(tensors[0]) for x in tensors):
            return id(module)
        return _format(module), [(x.dtype, x.device, x.shape[1]) for x in tensors]

    runs: list[list[nn.Module]] = []
    for _, group in itertools.groupby(modules, kind):
        run = list(group)
        end = len(run)
        while end > 1 and sum(_rows(run[:end])) % _ROW_MULTIPLE:
            end -= 1
        runs += filter(None, (run[:end], run[end:]))
    return runs


def _rows(run: Sequence[Any]) -> list[int]:
    return [len(module.weight) for module in run]


def _fields(run: Sequence[nn.Module]) -> list[tuple[Tensor, ...]]:
    """The weights of a run, then any scales and biases."""
    return list(zip(*(own_tensors([module]) or () for module in run), strict=True))


def _joined(parts: Sequence[Tensor]) -> Tensor | None:
    """The matrix whose rows they are, if there is one."""
    first = parts[0].detach()
    if len(parts) == 1:
        return first
    rows = 0
    for part in parts:
        if (
            not part.is_contiguous()
            or part.untyped_storage().data_ptr() != first.untyped_storage().data_ptr()
            or part.storage_offset() != first.storage_offset() + rows * first.shape[1]
        ):
            return None
        rows += len(part)
    return first.as_strided((rows, first.shape[1]), (first.shape[1], 1))


def stack(modules: Sequence[nn.Module]) -> None:
    """Moves each run's tensors into one matrix, unless they are there already."""
    for run in _runs(modules):
        for parts in _fields(run):
            if parts[0].is_meta or _joined(parts) is not None:
                continue
            with torch.inference_mode(parts[0].is_inference()):
                whole = parts[0].new_empty(sum(map(len, parts)), parts[0].shape[1])
                for part, rows in zip(parts, whole.split_with_sizes(_rows(run)), strict=True):
                    part.data = rows.copy_(part.detach())


class _Product(NamedTuple):
    tensors: Sequence[Any]
    bits: int
    group_size: int
    widths: list[int]


class Products:
    """The fewest products that stand for calls of plain modules, while their tensors stay put."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._products = []
        for run in _runs(modules):
            stacked = all(_joined(parts) is not None for parts in _fields(run))
            for piece in [run] if stacked else [[module] for module in run]:
                tensors = [_joined(parts) for parts in _fields(piece)]
                self._products.append(_Product(tensors, *_format(piece[0]), _rows(piece)))

    def __call__(self, x: Tensor, constant_weights: bool) -> list[Tensor]:
        """Each module's result, without gradients."""
        results: list[Tensor] = []
        for tensors, bits, group_size, widths in self._products:
            if bits:
                y = affine_matmul(
                    x, *tensors, bits=bits, group_size=group_size, constant_weights=constant_weights
                )
            else:
                y = nn.functional.linear(x, tensors[0])
            results += y.split_with_sizes(widths, -1) if len(widths) > 1 else (y,)
        return results
