"""The delta rule's segment summary."""

from typing import Literal

import torch
from torch import Tensor

from deltakern.torch._backward import without
from deltakern.torch._delta_rule import BACKWARD, GATES, OPTIONS, new_state
from deltakern.torch._native_op import Flags, Options, Results, Tensors, count_sequences
from deltakern.torch._operation import BackwardChoice, Operation


def _new_transition(k: Tensor | None, v: Tensor | None, cu_seqlens: Tensor | None) -> Tensor | None:
    if k is None or v is None or k.ndim != 4 or v.ndim != 4:
        return None
    shape = (count_sequences(k, cu_seqlens), v.shape[2], k.shape[3], k.shape[3])
    return k.new_empty(shape, dtype=torch.promote_types(k.dtype, torch.float32))


_OPERATION = Operation(
    "delta_rule_summary",
    inputs=f"k v {GATES} cu_seqlens",
    options=OPTIONS,
    results={
        "transition": (_new_transition, "k v cu_seqlens"),
        "offset": (new_state, "k v cu_seqlens state_layout"),
    },
    autocast="k v",
)


def _gradients(
    inputs: Tensors, options: Options, incoming: Tensors, needed: Flags, choice: BackwardChoice
) -> Results:
    """Both results are final states of the delta rule, whose queries play no part."""
    k, v, g, beta, erase, write, *others = inputs
    assert k is not None
    assert v is not None
    for_transition, for_offset = incoming

    def through_rule(
        values: Tensor, write: Tensor | None, start: Tensor | None, gradient: Tensor, needed: Flags
    ) -> Results:
        rule_inputs = (k, k, values, g, beta, erase, write, *others, None, None, None, start)
        wanted = (False, *needed, False, False, False, False)
        return BACKWARD.gradients(
            rule_inputs, (None, *options, 0), (None, gradient), wanted, choice
        )[1 : 1 + len(inputs)]

    gradients: Results = [None] * len(inputs)
    if for_offset is not None:
        gradients = through_rule(v, write, None, for_offset, needed)
    if for_transition is not None:
        # It starts from the identity and is written zeros, on which v and write have no bearing.
        key_dim = k.shape[3]
        zeros = v.new_zeros((*v.shape[:3], key_dim))
        identity = torch.eye(key_dim, dtype=for_transition.dtype, device=k.device)
        start = identity.expand_as(for_transition).contiguous()
        write = None if write is None else write.new_zeros(v.shape[:3])
        needed = without(needed, *map(_OPERATION.inputs.index, ("v", "write")))
        for index, term in enumerate(through_rule(zeros, write, start, for_transition, needed)):
            if term is not None:
                known = gradients[index]
                gradients[index] = term if known is None else known + term
    return gradients


_OPERATION.backward = _gradients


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
    qk_eps: float | None = None,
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
    backward_kernel: str | None = None,
) -> tuple[Tensor, Tensor]:
    """What each sequence does to the delta rule's state, whichever state it starts from.

        final_state = transition @ initial_state + offset

    With `state_layout="vk"` all of these are transposed, so the product is
    `initial_state @ transition`. The arguments are those of `delta_rule`. `value_decay` and a
    `beta` per value channel are refused: each value channel would need a transition of its own.
    The gradients come from two backward passes of `delta_rule`.

    Returns:
        The transition, [N, Hv, K, K], and the offset, [N, Hv, K, V] or [N, Hv, V, K], in float32
        (float64 for float64 inputs). An empty sequence has the identity and zeros.
    """
    inputs = (k, v, g, beta, erase, write, value_decay, A_log, dt_bias, cu_seqlens)
    options = (normalize_qk, qk_eps, decay_form, lower_bound, gate_form, state_layout, head_order)
    given = (None, None, error_flag)
    transition, offset, _ = _OPERATION.call(
        inputs, options, (True, True), given, kernel, backward_kernel
    )
    assert transition is not None
    assert offset is not None
    return transition, offset
