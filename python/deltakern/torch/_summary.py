"""The delta rule's segment summary."""

from typing import Literal

import torch
from torch import Tensor

from deltakern import _native
from deltakern.torch._operation import Operation, count_sequences

_OPERATION = Operation(
    "delta_rule_summary",
    _native.delta_rule_summary,
    inputs="k v g beta erase write value_decay A_log dt_bias cu_seqlens",
    options="bool normalize_qk, float? norm_eps, str decay_form, float? lower_bound, "
    "str gate_form, str state_layout, str head_order",
    results=("transition", "offset"),
)


def delta_rule_summary(
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    erase: Tensor | None = None,
    write: Tensor | None = None,
    value_decay: None = None,
    normalize_qk: bool = False,
    norm_eps: float | None = None,
    decay_form: Literal["log", "softplus", "bounded"] = "log",
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    gate_form: Literal["activated", "sigmoid", "twice_sigmoid"] = "activated",
    head_order: Literal["grouped", "tiled"] = "grouped",
    cu_seqlens: Tensor | None = None,
    state_layout: Literal["kv", "vk"] = "kv",
    error_flag: Tensor | None = None,
    kernel: str | None = None,
) -> tuple[Tensor, Tensor]:
    """What each sequence does to the delta rule's state, whichever state it starts from.

        final_state = transition @ initial_state + offset

    With `state_layout="vk"` all of these are transposed, so the product is
    `initial_state @ transition`. The arguments are those of `delta_rule`. `value_decay` and a
    `beta` per value channel are refused: each value channel would need a transition of its own.

    Returns:
        The transition, [N, Hv, K, K], and the offset, [N, Hv, K, V] or [N, Hv, V, K], in float32
        (float64 for float64 inputs). An empty sequence has the identity and zeros.
    """
    inputs = (k, v, g, beta, erase, write, value_decay, A_log, dt_bias, cu_seqlens)
    options = (normalize_qk, norm_eps, decay_form, lower_bound, gate_form, state_layout, head_order)
    run = _OPERATION.choose_runner(inputs, (None, None, error_flag))
    transition = offset = None
    # Where k or v is missing or has the wrong rank, the library says so before it needs a result.
    if k is not None and v is not None and k.ndim == 4 == v.ndim:
        heads = (count_sequences(_OPERATION.name, k, cu_seqlens, has_slots=False), v.shape[2])
        keys, values = k.shape[3], v.shape[3]
        matrix = (values, keys) if state_layout == "vk" else (keys, values)
        dtype = torch.float64 if k.dtype == torch.float64 else torch.float32
        transition = k.new_empty((*heads, keys, keys), dtype=dtype)
        offset = k.new_empty((*heads, *matrix), dtype=dtype)
    run(inputs, options, (transition, offset, error_flag), kernel)
    assert transition is not None
    assert offset is not None
    return transition, offset
