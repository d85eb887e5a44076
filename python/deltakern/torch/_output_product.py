"""A layer's last product, which must not fail once the state has advanced."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from deltakern import _native
from deltakern.torch._affine_linear import AffineLinear
from deltakern.torch._affine_matmul import affine_matmul


class Reserved(NamedTuple):
    y: Tensor  # [B T, H]
    weight: Tensor


class OutputProduct:
    """Stands for a call of a plain `nn.Linear` or `AffineLinear`, with its gradient."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._quantized = isinstance(module, AffineLinear)
        self._settled: set[object] = set()

    def reserve(self, z: Tensor, rehearses: bool) -> Reserved:
        """Takes the memory for an input like z. `rehearses` also raises what the product would."""
        weight, dtype = self._module.weight, z.dtype
        if _is_any_autocast_enabled():
            dtype = _dtype_under_autocast(z)
            weight = weight if self._quantized else weight.to(_dtype_under_autocast(weight))
        batch, tokens, width = z.shape
        y = z.new_empty((batch * tokens, weight.shape[0]), dtype=dtype)
        if rehearses:
            # Only strict mode can refuse one length and not another. One row has cuBLAS take its
            # own memory.
            rows = len(y) if _native.get_strict() else min(batch * tokens, 1)
            if (dtype, rows) not in self._settled:
                with torch.no_grad():
                    self._multiply(y.new_zeros((rows, width)), weight, y[:rows], False)
                self._settled.add((dtype, rows))
        return Reserved(y, weight)

    def __call__(self, x: Tensor, reserved: Reserved, constant_weights: bool) -> Tensor:
        """[B T, Hv V] to [B T, H]."""
        y, weight = reserved
        try:
            self._multiply(x, weight, y, constant_weights)
        except (MemoryError, RuntimeError):  # torch's host allocator has no exception of its own.
            # One row needs no workspace. Any other error comes again.
            for row in range(len(y)):
                self._multiply(x[row : row + 1], weight, y[row : row + 1], constant_weights)
        return y

    def _multiply(self, x: Tensor, weight: Tensor, y: Tensor, constant_weights: bool) -> None:
        if not self._quantized:
            y.addmm_(x, weight.t(), beta=0)  # Unlike `out=`, this has a gradient.
            return
        module = self._module
        affine_matmul(
            x,
            weight,
            module._buffers["scales"],
            module._buffers["biases"],
            bits=module.bits,
            group_size=module.group_size,
            constant_weights=constant_weights,
            out=y,
        )


def _dtype_under_autocast(tensor: Tensor) -> torch.dtype:
    device = "cuda" if tensor.is_cuda else "cpu"
    if tensor.dtype == torch.float64 or tensor.is_meta or not torch.is_autocast_enabled(device):
        return tensor.dtype
    return torch.get_autocast_dtype(device)
