"""Log decays from raw gates, in torch. The rules do this faster with `use_gate_in_kernel`."""

import torch
from torch import Tensor

from deltakern.compat._checks import require

_LINEAR_BELOW = -40  # There log(softplus(x)) is x, to float64's last digit.
_LARGEST_LOG = 80  # exp() of it fits float32, so that no gradient is 0 * inf.


def _parameter(function: str, name: str, value: Tensor | None, shape: torch.Size) -> Tensor | None:
    if value is None:
        return None
    require(function, name, value)
    if value.numel() != shape.numel():
        raise ValueError(
            f"{function}: {name}: expected the elements of {list(shape)}, got {list(value.shape)}"
        )
    return value.reshape(shape)


def log_decay(
    function: str,
    g: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None = None,
    per_channel: bool = False,
) -> Tensor:
    """In float32 or wider, from g of [..., H], or of [..., H, K] if `per_channel`."""
    require(function, "g", g)
    if g.ndim < 1 + per_channel:
        axes = "..., H, K" if per_channel else "..., H"
        raise ValueError(f"{function}: g: expected shape [{axes}], got {list(g.shape)}")
    head = g.shape[-1 - per_channel :]
    A_log = _parameter(function, "A_log", A_log, torch.Size([head[0], 1][: len(head)]))
    dt_bias = _parameter(function, "dt_bias", dt_bias, head)
    x = g.to(torch.promote_types(g.dtype, torch.float32))
    x = x if dt_bias is None else x + dt_bias
    log_rate = x.new_zeros(()) if A_log is None else A_log.to(x.dtype)
    if lower_bound is not None:
        return lower_bound * torch.sigmoid(log_rate.clamp(max=_LARGEST_LOG).exp() * x)
    # In logarithms, as exp(A_log) may overflow where the softplus is 0.
    softplus = torch.nn.functional.softplus(x.clamp(min=_LINEAR_BELOW), threshold=-_LINEAR_BELOW)
    log_softplus = torch.where(x < _LINEAR_BELOW, x, softplus.log())
    return -(log_rate + log_softplus).clamp(max=_LARGEST_LOG).exp()


def fused_gdn_gate(
    g: Tensor,
    A_log: Tensor,
    dt_bias: Tensor | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """-exp(A_log) * softplus(g + dt_bias), for g of [..., H]."""
    return log_decay("fused_gdn_gate", g, A_log, dt_bias).to(output_dtype)


def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The same for g of [..., H, K], or else lower_bound * sigmoid(exp(A_log) * (g + dt_bias))."""
    return log_decay("fused_kda_gate", g, A_log, dt_bias, lower_bound, True).to(output_dtype)
