"""Turns FLA's flags into arguments of `deltakern.torch.delta_rule`."""

import warnings
from typing import Any

from torch import Tensor

from deltakern.compat._checks import refuse_keywords

Arguments = dict[str, Any]


def refuse_context_parallelism(function: str, cp_context: object) -> None:
    if cp_context is not None:
        raise NotImplementedError(f"{function}: cp_context: context parallelism is not supported")


def decay_arguments(
    function: str,
    g: Tensor | None,
    use_gate_in_kernel: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None = None,
    safe_gate: bool = False,
) -> Arguments:
    """As in FLA, the other arguments only describe a raw g, and mean nothing without one."""
    if not use_gate_in_kernel:
        return {"g": g}
    if safe_gate and lower_bound is None:
        raise ValueError(f"{function}: lower_bound: expected one with safe_gate, got none")
    # FLA keeps a per-channel bias flat.
    if isinstance(dt_bias, Tensor) and isinstance(g, Tensor) and g.ndim == 4:
        if dt_bias.numel() != g.shape[2] * g.shape[3]:
            raise ValueError(
                f"{function}: dt_bias: expected shape [Hv * K] = [{g.shape[2] * g.shape[3]}], "
                f"got {list(dt_bias.shape)}"
            )
        dt_bias = dt_bias.reshape(g.shape[2:])
    return {
        "g": g,
        "decay_form": "softplus" if lower_bound is None else "bounded",
        "A_log": A_log,
        "dt_bias": dt_bias,
        "lower_bound": lower_bound,
    }


def beta_arguments(
    function: str, beta: Tensor | None, use_beta_sigmoid_in_kernel: bool, allow_neg_eigval: bool
) -> Arguments:
    if use_beta_sigmoid_in_kernel:
        return {"beta": beta, "gate_form": "twice_sigmoid" if allow_neg_eigval else "sigmoid"}
    if allow_neg_eigval:
        raise ValueError(
            f"{function}: allow_neg_eigval: expected False without use_beta_sigmoid_in_kernel"
        )
    return {"beta": beta}


def state_arguments(
    function: str,
    initial_state: Tensor | None,
    output_final_state: bool,
    state_v_first: bool,
    kwargs: Arguments,
) -> Arguments:
    """Also refuses whatever else is left in `kwargs`."""
    if "transpose_state_layout" in kwargs:
        if state_v_first:
            raise ValueError(
                f"{function}: transpose_state_layout: expected none beside state_v_first"
            )
        warnings.warn(
            "transpose_state_layout is the old name of state_v_first",
            DeprecationWarning,
            stacklevel=3,
        )
        state_v_first = kwargs.pop("transpose_state_layout")
    if kwargs.pop("head_first", False):
        raise ValueError(f"{function}: head_first: expected False; tensors are [B, T, H, ...]")
    refuse_keywords(function, kwargs)
    return {
        "initial_state": initial_state,
        "final_state": bool(output_final_state),
        "state_layout": "vk" if state_v_first else "kv",
    }


def history_step(
    function: str,
    return_intermediate_states: bool,
    cp_context: object,
    use_graph: bool,
    kwargs: Arguments,
) -> int | None:
    """Takes the chunked forms' own options. Returns the tokens between intermediate states."""
    refuse_context_parallelism(function, cp_context)
    kwargs.pop("chunk_indices", None)
    chunk_size = kwargs.pop("chunk_size", 64)
    if not isinstance(chunk_size, int) or chunk_size < 1:
        raise ValueError(f"{function}: chunk_size: expected 1 or more, got {chunk_size!r}")
    if return_intermediate_states and use_graph:
        raise NotImplementedError(
            f"{function}: return_intermediate_states: not supported with use_graph"
        )
    return chunk_size if return_intermediate_states else None
