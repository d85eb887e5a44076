"""The functions of causal-conv1d 1.7, whose tokens lie on the last axis."""

from torch import Tensor

from deltakern._errors import REFUSALS, respell
from deltakern.compat._checks import require
from deltakern.torch import causal_conv1d

__all__ = ["causal_conv1d_fn", "causal_conv1d_update", "causal_conv1d_varlen_states"]

_FN_NAMES = {
    "causal_conv": "causal_conv1d_fn",
    "initial_state": "initial_states",
    "final_state": "final_states_out",
}
_UPDATE_NAMES = {
    "causal_conv": "causal_conv1d_update",
    "initial_state": "conv_state",
    "final_state": "conv_state",
    "ring_positions": "cache_seqlens",
    "read_slots": "conv_state_indices",
}


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Convolves x, [B, D, T], with weight, [D, W]. States are [B, D, W - 1].

    Returns the output, or (output, final states) with `return_final_states`.
    """
    require("causal_conv1d_fn", "x", x, "B, D, T")
    require("causal_conv1d_fn", "weight", weight)
    if final_states_out is not None and not return_final_states:
        raise ValueError(
            "causal_conv1d_fn: final_states_out: expected none without return_final_states, got one"
        )
    try:
        y, state = causal_conv1d(
            x.transpose(1, 2),
            weight,
            bias,
            activation=activation,
            seq_idx=seq_idx,
            initial_state=initial_states,
            final_state=bool(return_final_states) if final_states_out is None else final_states_out,
        )
    except REFUSALS as error:
        respell(error, _FN_NAMES)
        raise
    return y.transpose(1, 2) if state is None else (y.transpose(1, 2), state)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Convolves x, [B, D] or [B, D, T], and advances conv_state, [slots, D, S], in place.

    With `cache_seqlens` the state is a ring. A negative `conv_state_indices` entry is padding.
    """
    is_step = isinstance(x, Tensor) and x.ndim == 2
    if not is_step:
        require("causal_conv1d_update", "x", x, "B, D, T")
    require("causal_conv1d_update", "conv_state", conv_state)
    require("causal_conv1d_update", "weight", weight)
    try:
        y, _ = causal_conv1d(
            x.unsqueeze(1) if is_step else x.transpose(1, 2),
            weight,
            bias,
            activation=activation,
            initial_state=conv_state,
            final_state=conv_state,
            ring_positions=cache_seqlens,
            read_slots=conv_state_indices,
        )
    except REFUSALS as error:
        respell(error, _UPDATE_NAMES)
        raise
    return y.squeeze(1) if is_step else y.transpose(1, 2)


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The last tokens of each sequence in x, [total, D], as [N, D, state_len], zeros first."""
    function = "causal_conv1d_varlen_states"
    require(function, "x", x, "total, D")
    require(function, "cu_seqlens", cu_seqlens, "N + 1")
    if not isinstance(state_len, int) or state_len < 0:
        raise ValueError(f"{function}: state_len: expected 0 or more, got {state_len!r}")
    states = x.new_empty((max(cu_seqlens.shape[0] - 1, 0), state_len, x.shape[1])).transpose(1, 2)
    try:
        causal_conv1d(x.unsqueeze(0), None, cu_seqlens=cu_seqlens, final_state=states)
    except REFUSALS as error:
        respell(error, {"causal_conv": function})
        raise
    return states
