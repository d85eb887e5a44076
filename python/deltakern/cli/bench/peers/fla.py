"""flash-linear-attention's Triton kernels."""

import dataclasses
import os
from functools import cache, partial

# FLA hands a call over to FlashQLA, FlashKDA or TileLang where those are installed. These are
# read at each call, so they hold even if transformers has imported FLA first.
os.environ.update(FLA_FLASH_QLA="0", FLA_FLASH_KDA="0", FLA_TILELANG="0")

from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.ops.gdn2 import chunk_gdn2, fused_recurrent_gdn2
from fla.ops.kda import chunk_kda, fused_recurrent_kda
from fla.ops.simple_gla import chunk_simple_gla

from deltakern.cli.cases import AttentionCase, Case, ConvCase, DeltaRuleCase, MixerCase, NormCase
from deltakern.cli.contender import Call, DeclinedError, output_alone
from deltakern.cli.inputs import Tensors, make_inputs
from deltakern.cli.mixer import split_heads

_PREFILL = {"gdn": chunk_gated_delta_rule, "kda": chunk_kda, "gdn2": chunk_gdn2}
_STEP = {
    "gdn": fused_recurrent_gated_delta_rule,
    "kda": fused_recurrent_kda,
    "gdn2": fused_recurrent_gdn2,
}
_NAMES = {"erase": "b", "write": "w"}


def bind(case: Case, inputs: Tensors) -> Call:
    """Binds the chunked form for prefill and the recurrent form for a step."""
    if isinstance(case, ConvCase):
        return _bind_conv(case, inputs)
    if isinstance(case, NormCase):
        tensors = (inputs["x"], inputs["z"], inputs["weight"], None)
        return Call(partial(rms_norm_gated, *tensors, eps=case.eps), output_alone)
    if isinstance(case, MixerCase):
        return _bind_mixer(case, inputs)
    if isinstance(case, AttentionCase):
        return _bind_attention(case, inputs)
    assert isinstance(case, DeltaRuleCase)
    if not case.is_step and not case.trains and inputs["q"].is_cuda:  # No training row is short.
        _autotune(dataclasses.replace(case, lengths=(8192,)))
    return _bind_rule(case, inputs)


@cache
def _autotune(case: DeltaRuleCase) -> None:
    """FLA keeps the tuning of its first call for every length, so that call must not be tiny."""
    _bind_rule(case, make_inputs(case, "cuda")).run()


def _bind_rule(case: DeltaRuleCase, inputs: Tensors) -> Call:
    return Call(
        partial(
            (_STEP if case.is_step else _PREFILL)[case.rule],
            **{_NAMES.get(name, name): x for name, x in inputs.items()},
            output_final_state=True,
            use_qk_l2norm_in_kernel=case.normalize,
        )
    )


def _bind_attention(case: AttentionCase, inputs: Tensors) -> Call:
    if case.form == "dragon":
        raise DeclinedError("it has no strict form")
    names = {"g": "g_gamma"} if case.form == "retention" else {}
    arguments = {names.get(name, name): x for name, x in inputs.items()}
    return Call(partial(chunk_simple_gla, **arguments, output_final_state=case.resumes))


def _bind_mixer(case: MixerCase, inputs: Tensors) -> Call:
    """Its convolution, its rule with the gates and the normalisation inside, and its norm."""
    if case.journal:
        raise DeclinedError("it has no journal")
    qkv, z, weight = inputs["qkv"], inputs["z"], inputs["conv_weight"]

    def run() -> Tensors:
        history = inputs["initial_history"]
        if case.is_step:
            mixed, history = causal_conv1d_update(qkv, history, weight=weight, activation="silu")
        else:
            mixed, history = causal_conv1d(
                qkv, weight, initial_state=history, output_final_state=True, activation="silu"
            )
        o, state = (_STEP if case.is_step else _PREFILL)[case.rule](
            *split_heads(case, mixed, z),
            g=inputs["a"],
            beta=inputs["b"],
            A_log=inputs["A_log"],
            dt_bias=inputs["dt_bias"],
            initial_state=inputs["initial_state"],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
        )
        y = rms_norm_gated(o, z, inputs["norm_weight"], None, eps=NormCase.eps)
        return {"output": y, "state": state, "history": history}

    return Call(run, dict)


def _bind_conv(case: ConvCase, inputs: Tensors) -> Call:
    x, weight = inputs["x"], inputs["weight"]
    if case.is_step:
        state = inputs["initial_state"]
        return Call(partial(causal_conv1d_update, x, state, weight=weight, activation="silu"))
    if not case.channel_last:
        raise DeclinedError("it writes channel-last outputs only")
    return Call(partial(causal_conv1d, x, weight, activation="silu"))
