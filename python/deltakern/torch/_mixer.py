"""The mixer: all that lies between a layer's projections."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, is_grad_enabled

from deltakern._mixer_checks import check_checkpoint_state, check_journal
from deltakern._spellings import MIXER_SPELLINGS
from deltakern.torch._causal_conv import causal_conv1d
from deltakern.torch._delta_rule import delta_rule
from deltakern.torch._dtensor import is_dtensor
from deltakern.torch._gated_norm import gated_rms_norm
from deltakern.torch._library import snapshot
from deltakern.torch._native_op import Options, Tensors, new_dense
from deltakern.torch._operation import Operation, any_requires_grad
from deltakern.torch._state import MixerState, offset_after


class _Mixer(Operation):
    spellings: Mapping[str, str] = MIXER_SPELLINGS

    def objection(self, inputs: Tensors, given: Tensors) -> str:
        return "mixer: a call with slots, a journal, checkpoints or a named kernel has no gradient"


_OPERATION = _Mixer(
    "mixer",
    inputs="qkv z a b conv_weight A_log dt_bias norm_weight conv_bias cu_seqlens fresh "
    "read_slots write_slots rejected token_slots checkpoint_positions checkpoint_slots",
    options="int key_heads, float? scale, float? qk_eps, str decay_form, float? lower_bound, "
    "str gate_form, str state_layout, str head_order, float? eps, str norm_gate, "
    "float? weight_shift, int first_valid_slot",
    results={
        "out": (new_dense, "z"),
        **dict.fromkeys(("recurrent", "history", "journal")),
        **dict.fromkeys(("checkpoint_recurrent", "checkpoint_history")),
    },
    autocast="qkv z",
)
_SERVING = _OPERATION.inputs.index("read_slots")  # The inputs from here on rule out a gradient.
_NEW_OUTPUT = (True, *[False] * 5)
_NOTHING_NEW = (False,) * 6


def gated_delta_mixer(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    norm_weight: Tensor | None,
    *,
    key_heads: int,
    eps: float = 1e-6,
    state: MixerState | None = None,
    cu_seqlens: Tensor | None = None,
    conv_bias: Tensor | None = None,
    scale: float | None = None,
    qk_eps: float | None = None,
    decay_form: Literal["log", "softplus", "bounded"] = "softplus",
    lower_bound: float | None = None,
    gate_form: Literal["activated", "sigmoid", "twice_sigmoid"] = "sigmoid",
    head_order: Literal["grouped", "tiled"] = "grouped",
    norm_gate: Literal["silu", "sigmoid"] = "silu",
    weight_shift: float = 0.0,
    read_slots: Tensor | None = None,
    write_slots: Tensor | None = None,
    fresh: Tensor | None = None,
    first_valid_slot: int = 0,
    rejected: Tensor | None = None,
    token_slots: Tensor | None = None,
    checkpoint_positions: Tensor | None = None,
    checkpoint_slots: Tensor | None = None,
    checkpoint_state: MixerState | None = None,
    out: Tensor | None = None,
    error_flag: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """A Gated DeltaNet or KDA layer between its projections, for prefill, decode and drafts alike.

        q | k | v = silu(causal_conv1d(qkv))
        o = delta_rule(q, k, v, a, b, normalize_qk=True)
        y = gated_rms_norm(o, z)

    A call that needs a gradient runs as those three, so decode under `torch.no_grad()`.

    Args:
        qkv: [B, T, C], with C = 2 Hk K + Hv V.
        z: [B, T, Hv, V], in the dtype of qkv.
        a, b: The rule's g and beta, raw by default: [B, T, Hv]. For KDA, a is [B, T, Hv, K].
        conv_weight, conv_bias: [C, W] and [C].
        A_log, dt_bias, scale, decay_form, lower_bound, gate_form, head_order: As in `delta_rule`.
        norm_weight, eps, weight_shift: As in `gated_rms_norm`.
        norm_gate: Its `activation`. The convolution's is always silu.
        key_heads: Hk.
        state: Advanced in place. None starts from zeros and stores nothing.
        qk_eps: As in `delta_rule`.
        cu_seqlens, read_slots, write_slots, fresh, first_valid_slot, error_flag: As in
            `delta_rule`, with the rows of `state` as slots.
        rejected: [N] counts of each slot's newest tokens to take back out of its journal.
        token_slots: [N, P]. A sequence of 1 to P tokens stores its states after token t in
            `token_slots[n, t]`, and not in its write slot.
        checkpoint_positions, checkpoint_slots: [N, P]. Sequence n also stores its states after
            that many of its tokens in that slot, up to the first slot below `first_valid_slot`.
        checkpoint_state: Where checkpoints go; it has no journal. None is `state`.
        out: Where to write y.
        kernel: Run this kernel or fail.

    Returns:
        y, with the shape and dtype of z.
    """
    recurrent = history = journal = checkpoint_recurrent = checkpoint_history = None
    layout = "kv"
    if state is not None:
        if not isinstance(state, MixerState):
            raise TypeError(f"mixer: state: expected a MixerState, got {type(state).__name__}")
        recurrent, history, journal = state.recurrent, state.history, state.journal
        layout = state.state_layout
        if journal is not None and isinstance(a, Tensor):
            check_journal(state, a.ndim, head_order)
        together = cu_seqlens is read_slots is write_slots is fresh is rejected is None
        offset = offset_after("mixer", state.offset, qkv if together else None)
    if checkpoint_state is not None:
        if not isinstance(checkpoint_state, MixerState):
            kind = type(checkpoint_state).__name__
            raise TypeError(f"mixer: checkpoint_state: expected a MixerState, got {kind}")
        check_checkpoint_state(checkpoint_state, layout)
        if checkpoint_state is not state:
            checkpoint_recurrent = checkpoint_state.recurrent
            checkpoint_history = checkpoint_state.history
    # fmt: off
    inputs: Tensors = (qkv, z, a, b, conv_weight, A_log, dt_bias, norm_weight, conv_bias,
                       cu_seqlens, fresh, read_slots, write_slots, rejected, token_slots,
                       checkpoint_positions, checkpoint_slots)
    options = (key_heads, scale, qk_eps, decay_form, lower_bound, gate_form, layout, head_order,
               eps, norm_gate, weight_shift, first_valid_slot)
    # fmt: on
    given = (out, recurrent, history, journal, checkpoint_recurrent, checkpoint_history, error_flag)
    new = _NEW_OUTPUT if out is None else _NOTHING_NEW
    if (
        is_grad_enabled()
        and any_requires_grad(inputs + given)
        and all(x is None for x in (*inputs[_SERVING:], journal, checkpoint_state, kernel))
    ):
        _OPERATION.check_kinds(inputs, given)
        inputs = _OPERATION.cast(inputs, given)
        _OPERATION.rehearse(inputs, options, new, given, (None, None, None))
        with torch.autocast("cuda" if qkv.is_cuda else "cpu", enabled=False):
            y: Tensor | None = _through_parts(inputs, options, given)
    else:
        y = _OPERATION.call(inputs, options, new, given, kernel)[0]
    if state is not None:
        state.offset = offset
    if checkpoint_slots is not None and (holder := checkpoint_state or state) is not None:
        holder.offset = None
    assert y is not None
    return y


def _through_parts(inputs: Tensors, options: Options, given: Tensors) -> Tensor:
    """Advances copies of the states, so that a part's failure leaves both as they were."""
    qkv, z, a, b, conv_weight, A_log, dt_bias, norm_weight, conv_bias, cu_seqlens, fresh = inputs[
        :_SERVING
    ]
    key_heads, scale, qk_eps, decay_form, lower_bound, gate_form, layout, head_order = options[:8]
    eps, norm_gate, weight_shift, _ = options[8:]
    out, *states, _, _, _, error_flag = given
    recurrent, history = (None if state is None else snapshot(state) for state in states)
    assert qkv is not None
    assert z is not None

    mixed, _ = causal_conv1d(
        qkv,
        conv_weight,
        conv_bias,
        activation="silu",
        cu_seqlens=cu_seqlens,
        fresh=fresh,
        initial_state=history,
        final_state=False if history is None else history,
        error_flag=error_flag,
    )
    values = z.shape[2] * z.shape[3]
    keys = (qkv.shape[2] - values) // 2
    q, k, v = mixed.split_with_sizes([keys, keys, values], dim=2)
    o, _ = delta_rule(
        q.unflatten(2, (key_heads, -1)),
        k.unflatten(2, (key_heads, -1)),
        v.unflatten(2, (z.shape[2], -1)),
        a,
        b,
        scale=scale,
        normalize_qk=True,
        qk_eps=qk_eps,
        decay_form=decay_form,
        A_log=A_log,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
        gate_form=gate_form,
        head_order=head_order,
        cu_seqlens=cu_seqlens,
        fresh=fresh,
        initial_state=recurrent,
        final_state=False if recurrent is None else recurrent,
        state_layout=layout,
        error_flag=error_flag,
    )
    if cu_seqlens is not None:
        z = _zero_gaps(z, cu_seqlens)
    y = gated_rms_norm(
        o, z, norm_weight, eps=eps, activation=norm_gate, weight_shift=weight_shift, out=out
    )
    for state, advanced in zip(states, (recurrent, history), strict=True):
        if state is not None and advanced is not None:
            state.copy_(advanced)
    return y


def _zero_gaps(z: Any, cu_seqlens: Any) -> Tensor:
    """The norm knows no sequences, and would spread a NaN from a token of none."""
    ends = cu_seqlens.to_local() if is_dtensor(cu_seqlens) else cu_seqlens
    token = torch.arange(z.shape[1], device=z.device).view(-1, 1, 1)
    used = (token >= ends[:1]) & (token < ends[-1:])
    if is_dtensor(z):
        used = type(z).from_local(used, z.device_mesh)
    return torch.where(used, z, 0)
