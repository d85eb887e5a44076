"""The gated RMS norm."""

from typing import overload

import torch
from torch import Tensor

from deltakern.torch._backward import Backward
from deltakern.torch._native_op import Flags, Options, Results, Tensors, new_dense
from deltakern.torch._operation import BackwardChoice, Operation


def _new_sum(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if x is None else x.new_empty(x.shape, dtype=dtype)


_OPERATION = Operation(
    "gated_norm",
    inputs="x z weight bias residual",
    options="float? eps, str activation, float? weight_shift, ScalarType? sum_dtype",
    results={"out": (new_dense, "x"), "sum": (_new_sum, "x sum_dtype")},
    advances={"x": "out", "residual": "sum"},
)
_BACKWARD = Backward(_OPERATION, "x z weight bias residual", required="x z")


def _gradients(
    inputs: Tensors, options: Options, incoming: Tensors, needed: Flags, choice: BackwardChoice
) -> Results:
    x, *_, residual = inputs
    if x is None or residual is None or residual.dtype != x.dtype:
        return _BACKWARD.gradients(inputs, options, incoming, needed, choice)
    # The two terms of the sum share one gradient.
    gradients = _BACKWARD.gradients(inputs, options, incoming, (True, *needed[1:-1], False), choice)
    gradients[-1] = gradients[0] if needed[-1] else None
    return gradients


_OPERATION.backward = _gradients


@overload
def gated_rms_norm(
    x: Tensor,
    z: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    *,
    eps: float = ...,
    activation: str = ...,
    weight_shift: float = ...,
    residual: Tensor | None = ...,
    sum: None = ...,
    out: Tensor | None = ...,
    kernel: str | None = ...,
    backward_kernel: str | None = ...,
) -> Tensor: ...


@overload
def gated_rms_norm(
    x: Tensor,
    z: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    *,
    eps: float = ...,
    activation: str = ...,
    weight_shift: float = ...,
    residual: Tensor | None = ...,
    sum: Tensor | torch.dtype,
    out: Tensor | None = ...,
    kernel: str | None = ...,
    backward_kernel: str | None = ...,
) -> tuple[Tensor, Tensor]: ...


def gated_rms_norm(
    x: Tensor,
    z: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
    weight_shift: float = 0.0,
    residual: Tensor | None = None,
    sum: Tensor | torch.dtype | None = None,
    out: Tensor | None = None,
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The gated RMS norm over the last axis, in float32 or wider.

        sum = x + residual
        y = (sum / sqrt(mean(sum ** 2) + eps) * (weight + weight_shift) + bias) * activation(z)

    Args:
        x: [..., D], with up to 4 axes.
        z, residual: The shape of x, in any floating dtype.
        weight, bias: [D]. None is 1 and 0.
        activation: "silu" or "swish", or "sigmoid".
        weight_shift: 1 for a weight that is stored around zero.
        sum: Asks for the sum too. A dtype makes a new tensor. A tensor is written to, and may be
            `residual`.
        out: Where to write y. It may be x.
        kernel, backward_kernel: As in `delta_rule`.

    Returns:
        y in the dtype of x, or y and the sum if `sum` is given.
    """
    dtype, target = (sum, None) if isinstance(sum, torch.dtype) else (None, sum)
    options = (eps, "silu" if activation == "swish" else activation, weight_shift, dtype)
    new = (out is None, dtype is not None)
    y, total, _ = _OPERATION.call(
        (x, z, weight, bias, residual), options, new, (out, target, None), kernel, backward_kernel
    )
    assert y is not None
    return y if total is None else (y, total)
