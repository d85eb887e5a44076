"""FLA's inner functions, where it lets a back end in below the public ones.

The forward halves run inside FLA's autograd functions, which keep only the inputs. So a backward
half repeats the forward pass, and differentiates that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from deltakern.compat.fla._conv import causal_conv1d
from deltakern.compat.fla._norm import rms_norm_gated
from deltakern.compat.fla._rules import Result, fused_recurrent_gdn2, fused_recurrent_kda

_Tensors = Sequence[Tensor | None]


def _decline(**features: object) -> None:
    for name, value in features.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{name}: not supported as FLA's back end")


def _in_given_dtypes(x: Tensor) -> torch.autocast:
    return torch.autocast(x.device.type, enabled=False)


def _gradients(forward: Callable[..., Any], inputs: _Tensors, incoming: _Tensors) -> list[Any]:
    """Of each input, from those of `forward`'s results. None stands for none, in both."""
    leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        results = forward(*leaves)
    results = (results,) if isinstance(results, Tensor) else results
    used = [(y, dy) for y, dy in zip(results, incoming, strict=False) if dy is not None]
    found = iter(
        torch.autograd.grad(
            [y for y, _ in used],
            [x for x in leaves if x is not None],
            [dy.reshape(y.shape) for y, dy in used],
        )
    )
    return [None if x is None else next(found) for x in leaves]


def _recurrent(rule: Callable[..., Result], kwargs: dict[str, Any], in_place: bool) -> Result:
    serving = ("ssm_state_indices", "num_accepted_tokens", "out")
    _decline(
        inplace_final_state=kwargs.pop("inplace_final_state", in_place),
        **{name: kwargs.pop(name, None) for name in serving},
    )
    with torch.no_grad():  # FLA's have no gradients.
        return rule(**kwargs)


def fused_recurrent_kda_fwd(**kwargs: Any) -> Result:
    return _recurrent(fused_recurrent_kda, kwargs, in_place=True)


def fused_recurrent_gdn2_fwd(**kwargs: Any) -> Result:
    return _recurrent(fused_recurrent_gdn2, kwargs, in_place=False)


def causal_conv1d_fwd(
    x: Tensor, *, chunk_size: int = 64, layout_fallback: bool = False, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    with _in_given_dtypes(x):
        return causal_conv1d(x, **kwargs)


def causal_conv1d_bwd(
    x: Tensor,
    dy: Tensor,
    dht: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor | None, ...]:
    def forward(x: Tensor, *leaves: Any) -> tuple[Tensor, Tensor | None]:
        named = dict(zip(("weight", "bias", "residual", "initial_state"), leaves, strict=True))
        return causal_conv1d_fwd(x, **named, output_final_state=dht is not None, **kwargs)

    return tuple(_gradients(forward, (x, weight, bias, residual, initial_state), (dy, dht)))


def layer_norm_gated_fwd(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    eps: float = 1e-5,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    is_rms_norm: bool = False,
) -> tuple[Tensor, None, None, Tensor]:
    """(y, mean, 1 / rms, the sum). No kernel stores the third: its absence marks a call of ours."""
    _decline(
        layer_norm=not is_rms_norm,
        out_dtype=out_dtype not in (None, x.dtype),
        # The backward half would get the sum alone, in another dtype than the result's.
        residual_dtype=(residual_dtype if residual is None else residual.dtype)
        not in (None, x.dtype),
    )
    result = rms_norm_gated(x, g, weight, bias, activation, residual, residual is not None, eps=eps)
    y, total = (result, x) if isinstance(result, Tensor) else result
    return y, None, None, total


def layer_norm_gated_bwd(
    dy: Tensor,
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    eps: float = 1e-5,
    dresidual: Tensor | None = None,
    has_residual: bool = False,
    recompute_output: bool = False,
    **_: Any,
) -> tuple[Tensor | None, ...]:
    """x is the sum that the forward half returned."""
    outputs = []

    def forward(x: Tensor, g: Tensor, weight: Tensor | None, bias: Tensor | None) -> _Tensors:
        y = rms_norm_gated(x, g, weight, bias, activation, eps=eps)
        assert isinstance(y, Tensor)
        outputs.append(y.detach())
        return y, x

    found = _gradients(forward, (x, g, weight, bias), (dy, dresidual))
    return (*found, found[0] if has_residual else None, *outputs[:recompute_output])
