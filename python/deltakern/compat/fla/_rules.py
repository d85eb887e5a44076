"""FLA's six delta-rule functions.

The chunked and the recurrent form of a rule run the same op, which picks its kernel by the sizes.
Each returns (o, final state or None), and the chunked forms add the states before each chunk with
`return_intermediate_states`.
"""

from typing import Any

import torch
from torch import Tensor

from deltakern._errors import REFUSALS, respell
from deltakern.compat._checks import require
from deltakern.compat.fla._gates import log_decay
from deltakern.compat.fla._history import intermediate_states
from deltakern.compat.fla._options import (
    Arguments,
    beta_arguments,
    decay_arguments,
    history_step,
    state_arguments,
)
from deltakern.torch import delta_rule
from deltakern.torch._dense_rows import dense_rows

Result = tuple[Tensor, Tensor | None] | tuple[Tensor, Tensor | None, Tensor]

_NAMES = {"erase": "b", "write": "w", "value_decay": "gv"}


def _run(
    function: str,
    tokens: tuple[Tensor, Tensor, Tensor],
    scale: float | None,
    normalize_qk: bool,
    cu_seqlens: Tensor | None,
    arguments: Arguments,
    step: int | None = None,
    decay_name: str = "g",
) -> Result:
    arguments.update(scale=scale, normalize_qk=bool(normalize_qk), cu_seqlens=cu_seqlens)
    arguments["q"], arguments["k"], arguments["v"] = (dense_rows(x) for x in tokens)
    for name in ("g", "erase", "write"):
        gate = arguments.get(name)
        if isinstance(gate, Tensor) and gate.ndim == 4:
            arguments[name] = dense_rows(gate)
    try:
        o, state = delta_rule(**arguments)
    except REFUSALS as error:
        respell(error, {**_NAMES, "delta_rule": function, "g": decay_name})
        raise
    return (o, state) if step is None else (o, state, intermediate_states(arguments, step))


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Result:
    """GDN: g and beta are [B, T, Hv]. Also takes use_gate_in_kernel, A_log and dt_bias."""
    name = "chunk_gated_delta_rule"
    step = history_step(name, return_intermediate_states, cp_context, use_graph, kwargs)
    raw = kwargs.pop("use_gate_in_kernel", False)
    A_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    if raw:
        require(name, "A_log", A_log)
    arguments = {
        **decay_arguments(name, g, raw, A_log, dt_bias),
        **beta_arguments(name, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        **state_arguments(name, initial_state, output_final_state, state_v_first, kwargs),
    }
    return _run(name, (q, k, v), scale, use_qk_l2norm_in_kernel, cu_seqlens, arguments, step)


def _add_decays(function: str, decay: Arguments, gk: Tensor) -> Tensor:
    """One log decay per channel, from one per head and `gk`."""
    g = decay["g"]
    require(function, "g", g, "B, T, Hv")
    if gk.shape[:3] != g.shape:
        raise ValueError(
            f"{function}: gk: expected shape [B, T, Hv, K] beside g of {list(g.shape)}, "
            f"got {list(gk.shape)}"
        )
    if "decay_form" in decay:
        g = log_decay(function, g, decay["A_log"], decay["dt_bias"])
    g = g.to(torch.promote_types(g.dtype, torch.float32))
    return gk + torch.unsqueeze(g, -1)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """GDN, with further log decays per key channel (gk) and per value channel (gv)."""
    name = "fused_recurrent_gated_delta_rule"
    if use_gate_in_kernel:
        require(name, "g", g)
        require(name, "A_log", A_log)
    decay = decay_arguments(name, g, use_gate_in_kernel, A_log, dt_bias)
    if gk is not None:
        require(name, "gk", gk, "B, T, Hv, K")
        decay = {"g": gk if g is None else _add_decays(name, decay, gk)}
    if beta is None and use_beta_sigmoid_in_kernel:  # FLA takes the sigmoid of its default, 1.
        require(name, "v", v, "B, T, Hv, V")
        beta = v.new_ones(v.shape[:3])
    arguments = {
        "value_decay": gv,
        **decay,
        **beta_arguments(name, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        **state_arguments(name, initial_state, output_final_state, state_v_first, kwargs),
    }
    normalize, decay_name = use_qk_l2norm_in_kernel, "g" if gk is None else "gk"
    return _run(name, (q, k, v), scale, normalize, cu_seqlens, arguments, None, decay_name)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Result:
    """KDA: g is [B, T, Hv, K] and beta [B, T, Hv]. Also takes A_log and dt_bias."""
    name = "chunk_kda"
    step = history_step(name, return_intermediate_states, cp_context, use_graph, kwargs)
    A_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    arguments = {
        **decay_arguments(name, g, use_gate_in_kernel, A_log, dt_bias, lower_bound, safe_gate),
        **beta_arguments(name, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        **state_arguments(name, initial_state, output_final_state, state_v_first, kwargs),
    }
    return _run(name, (q, k, v), scale, use_qk_l2norm_in_kernel, cu_seqlens, arguments, step)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """KDA: g is [B, T, Hv, K] and beta [B, T, Hv]."""
    name = "fused_recurrent_kda"
    arguments = {
        **decay_arguments(name, g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
        **beta_arguments(name, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        **state_arguments(name, initial_state, output_final_state, state_v_first, kwargs),
    }
    return _run(name, (q, k, v), scale, use_qk_l2norm_in_kernel, cu_seqlens, arguments)


def chunk_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cp_context: object = None,
    **kwargs: Any,
) -> Result:
    """GDN-2: g and b are [B, T, Hv, K] and w [B, T, Hv, V]. Also takes A_log and dt_bias."""
    name = "chunk_gdn2"
    step = history_step(name, return_intermediate_states, cp_context, False, kwargs)
    A_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    arguments = {
        "erase": b,
        "write": w,
        **decay_arguments(name, g, use_gate_in_kernel, A_log, dt_bias, lower_bound, safe_gate),
        **state_arguments(name, initial_state, output_final_state, state_v_first, kwargs),
    }
    return _run(name, (q, k, v), scale, use_qk_l2norm_in_kernel, cu_seqlens, arguments, step)


def fused_recurrent_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """GDN-2: g and b are [B, T, Hv, K] and w [B, T, Hv, V]."""
    name = "fused_recurrent_gdn2"
    arguments = {
        "erase": b,
        "write": w,
        **decay_arguments(name, g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
        **state_arguments(name, initial_state, output_final_state, state_v_first, kwargs),
    }
    return _run(name, (q, k, v), scale, use_qk_l2norm_in_kernel, cu_seqlens, arguments)
