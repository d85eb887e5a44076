"""The mixer: all that lies between a layer's projections."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from deltakern._errors import UnsupportedError
from deltakern._mixer_checks import check_checkpoint_state, check_journal
from deltakern._spellings import MIXER_SPELLINGS
from deltakern.jax._call import OLD, PLAIN, Arrays, Call, Choice, Options, Outlines, outline
from deltakern.jax._causal_conv import CONV
from deltakern.jax._delta_rule import RULE
from deltakern.jax._gated_norm import NORM
from deltakern.jax._operation import Operation, Target
from deltakern.jax._plain.sequences import Sequences, keep
from deltakern.jax._state import MixerState, pools, with_pools

_DRAFTS = ("old_journal", "token_slots", "checkpoint_slots")
_ROWS = ("cu_seqlens", "read_slots", "write_slots", "fresh")
_RULE_OPTIONS = ("scale", "decay_form", "lower_bound", "gate_form", "state_layout", "head_order")
_NORM_OPTIONS = {"eps": "eps", "activation": "norm_gate", "weight_shift": "weight_shift"}


def _through_parts(arrays: Arrays, options: Options, choice: Choice) -> Arrays:
    qkv, z = arrays["qkv"], arrays["z"]
    recurrent, history = arrays.get("old_recurrent"), arrays.get("old_history")
    rows = {name: arrays.get(name) for name in _ROWS}
    slots = {"first_valid_slot": options["first_valid_slot"]}
    weights = {"weight": arrays["conv_weight"], "bias": arrays.get("conv_bias")}
    conv = CONV.apply(
        {"x": qkv, **weights, **rows, "initial_state": history},
        {"activation": "silu", **slots},
        {"out": outline(qkv), "final_state": history},
        choice,
    )
    keys = (qkv.shape[2] - z.shape[2] * z.shape[3]) // 2
    q, k, v = jnp.split(conv["out"], [keys, 2 * keys], axis=2)
    heads = (*z.shape[:2], options["key_heads"], keys // options["key_heads"])
    tokens = {"q": q.reshape(heads), "k": k.reshape(heads), "v": v.reshape(z.shape)}
    gates = {"g": arrays["a"], "beta": arrays["b"]}
    decay = {name: arrays.get(name) for name in ("A_log", "dt_bias")}
    forms = {name: options.get(name) for name in _RULE_OPTIONS}
    rule = RULE.apply(
        {**tokens, **gates, **decay, **rows, "initial_state": recurrent},
        {"normalize_qk": True, "qk_eps": options.get("qk_eps"), **forms, **slots},
        {"out": outline(z), "final_state": recurrent, "error_flag": arrays.get("old_error_flag")},
        choice,
    )
    given = {name: x for name, x in rows.items() if x is not None}
    if given:  # The norm knows no sequences, and would spread a NaN from a token of none.
        z = keep(Sequences(z, given, options).of_tokens()[2], z)
    norm = NORM.apply(
        {"x": rule["out"], "z": z, "weight": arrays.get("norm_weight")},
        {name: options.get(source) for name, source in _NORM_OPTIONS.items()},
        {"out": outline(z)},
        choice,
    )
    if recurrent is None:
        return rule | norm
    return rule | norm | {"recurrent": rule["final_state"], "history": conv["final_state"]}


def _plain(arrays: Arrays, options: Options, _: Outlines) -> Arrays:
    for name in _DRAFTS:
        if name in arrays:
            raise UnsupportedError(f"mixer: the plain JAX form has no {name.removeprefix(OLD)}")
    return _through_parts(arrays, options, Choice(PLAIN, None, "auto", False))


class _Mixer(Operation):
    def objection(self, call: Call) -> str | None:
        serving = any(name in call.inputs for name in (*_DRAFTS, "read_slots", "write_slots"))
        if serving or call.choice.kernel not in (None, PLAIN):
            return "a call with slots, a journal, checkpoints or a named kernel has no gradient"
        return None

    def parts(self, call: Call) -> Callable[[Arrays], list[Array]]:
        def compute(arrays: Arrays) -> list[Array]:
            results = _through_parts(arrays, call.options, call.choice)
            return [results[name] for name, _ in call.results]

        return compute


_MIXER = _Mixer(
    "mixer",
    _plain,
    weights="conv_weight conv_bias A_log dt_bias norm_weight",
    spellings=MIXER_SPELLINGS,
)


def gated_delta_mixer(
    qkv: Array,
    z: Array,
    a: Array,
    b: Array,
    conv_weight: Array,
    A_log: Array | None,
    dt_bias: Array | None,
    norm_weight: Array | None,
    *,
    key_heads: int,
    eps: float = 1e-6,
    state: MixerState | None = None,
    cu_seqlens: Array | None = None,
    conv_bias: Array | None = None,
    scale: float | None = None,
    qk_eps: float | None = None,
    decay_form: Literal["log", "softplus", "bounded"] = "softplus",
    lower_bound: float | None = None,
    gate_form: Literal["activated", "sigmoid", "twice_sigmoid"] = "sigmoid",
    head_order: Literal["grouped", "tiled"] = "grouped",
    norm_gate: Literal["silu", "sigmoid"] = "silu",
    weight_shift: float = 0.0,
    read_slots: Array | None = None,
    write_slots: Array | None = None,
    fresh: Array | None = None,
    first_valid_slot: int = 0,
    rejected: Array | None = None,
    token_slots: Array | None = None,
    checkpoint_positions: Array | None = None,
    checkpoint_slots: Array | None = None,
    checkpoint_state: MixerState | None = None,
    out: Array | None = None,
    error_flag: jax.Ref | None = None,
    kernel: str | None = None,
) -> tuple[Any, ...]:
    """A Gated DeltaNet or KDA layer between its projections, as in `deltakern.torch`.

    qkv is [B, T, C] and z is [B, T, Hv, V]. A call that is differentiated runs as the convolution,
    the rule and the norm. Under `jit`, a state that is donated is advanced in place.

    Returns:
        y, with the shape and dtype of z, and the new state or None. Then the new
        `checkpoint_state`, if one was given.
    """
    # fmt: off
    inputs = _MIXER.arrays(
        "qkv z a b conv_weight", qkv=qkv, z=z, a=a, b=b, conv_weight=conv_weight, A_log=A_log,
        dt_bias=dt_bias, norm_weight=norm_weight, conv_bias=conv_bias, cu_seqlens=cu_seqlens,
        read_slots=read_slots, write_slots=write_slots, fresh=fresh, rejected=rejected,
        token_slots=token_slots, checkpoint_positions=checkpoint_positions,
        checkpoint_slots=checkpoint_slots,
    )
    options = {
        "key_heads": key_heads, "scale": scale, "qk_eps": qk_eps, "decay_form": decay_form,
        "lower_bound": lower_bound, "gate_form": gate_form, "state_layout": "kv",
        "head_order": head_order, "eps": eps, "norm_gate": norm_gate,
        "weight_shift": weight_shift, "first_valid_slot": first_valid_slot,
    }
    # fmt: on
    targets: dict[str, Target] = {"out": _MIXER.output(out, outline(inputs["z"]))}
    if state is not None:
        targets |= pools(_MIXER, state)
        options["state_layout"] = state.state_layout
        if state.journal is not None:
            check_journal(state, inputs["a"].ndim, head_order)
    if checkpoint_state is not None:
        elsewhere = pools(_MIXER, checkpoint_state, "checkpoint_")
        check_checkpoint_state(checkpoint_state, str(options["state_layout"]))
        targets |= {} if checkpoint_state is state else elsewhere

    results = _MIXER.call(inputs, options, targets, kernel, None, error_flag)
    advanced = None if state is None else with_pools(state, results)
    if checkpoint_state is None:
        return results["out"], advanced
    prefix = "" if checkpoint_state is state else "checkpoint_"
    return results["out"], advanced, with_pools(checkpoint_state, results, prefix)
