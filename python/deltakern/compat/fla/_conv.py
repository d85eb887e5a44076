"""FLA's short convolution, whose states keep W columns."""

from typing import Any

from torch import Tensor

import deltakern.torch as native
from deltakern._errors import REFUSALS, respell
from deltakern.compat._checks import refuse_keywords, require
from deltakern.compat.fla._options import refuse_context_parallelism

_UPDATE_NAMES = {
    "causal_conv": "causal_conv1d_update",
    "initial_state": "cache",
    "final_state": "cache",
}


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Convolves x, [B, T, D], with weight, [D, W]. Returns y and a new [N, D, W] state or None."""
    function = "causal_conv1d"
    seq_idx = kwargs.pop("seq_idx", None)
    refuse_keywords(function, kwargs)
    refuse_context_parallelism(function, cp_context)
    if backend not in ("triton", "cuda", "mix", None):
        raise ValueError(f"{function}: backend: expected triton, cuda or mix, got {backend!r}")
    shape = x.shape if isinstance(x, Tensor) and x.ndim > 3 else None
    if shape is not None:  # D may be split into several axes.
        x = x.flatten(2)
        residual = residual.flatten(2) if isinstance(residual, Tensor) else residual
    require(function, "x", x, "B, T, D")
    require(function, "weight", weight, "D, W")
    assert weight is not None
    state: Tensor | bool = False
    if output_final_state:
        rows = x.shape[0]
        if cu_seqlens is not None:
            require(function, "cu_seqlens", cu_seqlens, "N + 1")
            rows = max(cu_seqlens.shape[0] - 1, 0)
        state = x.new_empty((rows, x.shape[2], weight.shape[1]))
    try:
        y, final_state = native.causal_conv1d(
            x,
            weight,
            bias,
            activation=activation,
            residual=residual,
            cu_seqlens=cu_seqlens,
            seq_idx=seq_idx,
            initial_state=initial_state,
            final_state=state,
        )
    except REFUSALS as error:
        respell(error, {"causal_conv": function})
        raise
    return y if shape is None else y.reshape(shape), final_state


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor | None,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Convolves one token of each of N sequences and advances cache, [N, D, W], in place.

    x is [N, D], [N, 1, D] or [1, N, D]; in the last two, D may be split into several axes.
    """
    function = "causal_conv1d_update"
    require(function, "x", x)
    require(function, "weight", weight, "D, W")
    if x.ndim < 2 or (x.ndim > 2 and x.shape[0] != 1 and x.shape[1] != 1):
        raise ValueError(
            f"{function}: x: expected shape [N, D], [N, 1, D] or [1, N, D], got {list(x.shape)}"
        )
    tokens = x.unsqueeze(1) if x.ndim == 2 else x.flatten(2)
    if tokens.shape[1] != 1:
        tokens = tokens.transpose(0, 1)
    if residual is not None:
        require(function, "residual", residual)
        if residual.numel() != x.numel():
            raise ValueError(
                f"{function}: residual: expected the shape of x, {list(x.shape)}, "
                f"got {list(residual.shape)}"
            )
        residual = residual.reshape(tokens.shape)
    try:
        y, _ = native.causal_conv1d(
            tokens,
            weight,
            bias,
            activation=activation,
            residual=residual,
            initial_state=cache,
            final_state=False if cache is None else cache,
        )
    except REFUSALS as error:
        respell(error, _UPDATE_NAMES)
        raise
    return y.reshape(x.shape), cache
