"""FLA's gated RMS norm."""

import torch
from torch import Tensor, nn

from deltakern._errors import REFUSALS, respell
from deltakern.compat._checks import require
from deltakern.torch import gated_rms_norm
from deltakern.torch._dense_rows import dense_rows

_ACTIVATIONS = ("swish", "silu", "sigmoid")
_MOST_AXES = 4  # That the op takes.
_NAMES = {"gated_norm": "rms_norm_gated", "z": "g"}


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Tensor | tuple[Tensor, Tensor]:
    """Normalises x + residual over the last axis, and gates it by activation(g).

    With `prenorm` it also returns that sum: in the dtype of `residual` if there is one, else in
    float32 with `residual_in_fp32`, else in that of x.
    """
    require("rms_norm_gated", "x", x)
    require("rms_norm_gated", "g", g)
    shape = x.shape
    if g.shape[-1:] == shape[-1:] and g.numel() == x.numel():
        g = g.reshape(shape)  # FLA pairs the rows, whatever axes count them.
    if x.ndim > _MOST_AXES:
        x, g = x.flatten(0, -2), g.flatten(0, -2)
        if isinstance(residual, Tensor) and residual.shape == shape:
            residual = residual.flatten(0, -2)
    sum_dtype = torch.float32 if residual_in_fp32 else x.dtype
    if isinstance(residual, Tensor):
        residual, sum_dtype = dense_rows(residual), residual.dtype
    try:
        result = gated_rms_norm(
            dense_rows(x),
            dense_rows(g),
            weight,
            bias,
            eps=eps,
            activation=activation,
            residual=residual,
            sum=sum_dtype if prenorm else None,
        )
    except REFUSALS as error:
        respell(error, _NAMES)
        raise
    if isinstance(result, Tensor):
        return result.reshape(shape)
    return result[0].reshape(shape), result[1].reshape(shape)


class FusedRMSNormGated(nn.Module):
    """`rms_norm_gated` with a learnt weight. It loads the state dict of FLA's."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise ValueError(
                f"{type(self).__name__}: activation: expected one of {', '.join(_ACTIVATIONS)}, "
                f"got {activation!r}"
            )
        self.hidden_size, self.elementwise_affine = hidden_size, elementwise_affine
        self.eps, self.activation = eps, activation
        ones = torch.ones(hidden_size, device=device, dtype=dtype)
        self.weight = nn.Parameter(ones) if elementwise_affine else None
        self.bias: Tensor | None = None

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}, activation={self.activation}"

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        options = (self.activation, residual, prenorm, residual_in_fp32, self.eps)
        return rms_norm_gated(x, g, self.weight, self.bias, *options)


class FusedRMSNormSwishGate(FusedRMSNormGated):
    """The same, always with swish."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, eps, "swish", device, dtype)
