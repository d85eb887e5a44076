"""The gated delta rule and its segment summary."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from deltakern.jax._call import Arrays, Options, Outline, Outlines, Runner, outline, wide_dtype
from deltakern.jax._operation import Operation, count_sequences
from deltakern.jax._plain import delta_rule as plain

RULE = Operation(
    "delta_rule",
    plain.delta_rule,
    weights="A_log dt_bias",
    advances={"final_state": "initial_state"},
    required_gradients="q k v",
)


def _new_state(inputs: Arrays, state_layout: str, *, square: bool = False) -> Outline | None:
    k, v = inputs["k"], inputs["v"]
    if k.ndim != 4 or v.ndim != 4:
        return None
    matrix = (k.shape[3], k.shape[3] if square else v.shape[3])
    matrix = matrix[::-1] if state_layout == "vk" else matrix
    return Outline((count_sequences(k, inputs), v.shape[2], *matrix), wide_dtype(k))


def delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None = None,
    beta: Array | None = None,
    *,
    erase: Array | None = None,
    write: Array | None = None,
    value_decay: Array | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    qk_eps: float | None = None,
    decay_form: Literal["log", "softplus", "bounded"] = "log",
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: float | None = None,
    gate_form: Literal["activated", "sigmoid", "twice_sigmoid"] = "activated",
    head_order: Literal["grouped", "tiled"] = "grouped",
    cu_seqlens: Array | None = None,
    initial_state: Array | None = None,
    final_state: Array | bool = True,
    state_layout: Literal["kv", "vk"] = "kv",
    read_slots: Array | None = None,
    write_slots: Array | None = None,
    fresh: Array | None = None,
    first_valid_slot: int = 0,
    out: Array | None = None,
    error_flag: jax.Ref | None = None,
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> tuple[Array, Array | None]:
    """The gated delta rule (GDN, KDA, GDN-2), as `deltakern.torch.delta_rule`.

    q and k are [B, T, Hk, K], and v is [B, T, Hv, V]. An array as `final_state` is returned with
    the new rows put in; under `jit`, that happens in place if it is donated.

    Returns:
        o, [B, T, Hv, V] in the dtype of q, and the final state or None.
    """
    # fmt: off
    inputs = RULE.arrays(
        "q k v", q=q, k=k, v=v, g=g, beta=beta, erase=erase, write=write, value_decay=value_decay,
        A_log=A_log, dt_bias=dt_bias, cu_seqlens=cu_seqlens, initial_state=initial_state,
        read_slots=read_slots, write_slots=write_slots, fresh=fresh,
    )
    options = {
        "scale": scale, "normalize_qk": normalize_qk, "qk_eps": qk_eps,
        "decay_form": decay_form, "lower_bound": lower_bound, "gate_form": gate_form,
        "state_layout": state_layout, "head_order": head_order,
        "first_valid_slot": first_valid_slot,
    }
    # fmt: on
    state = RULE.final_state(final_state, inputs, _new_state(inputs, state_layout))
    targets = {"out": RULE.output(out, outline(inputs["v"])), "final_state": state}
    results = RULE.call(inputs, options, targets, kernel, backward_kernel, error_flag)
    return results["out"], results.get("final_state")


class _Summary(Operation):
    def gradients(self, run: Runner, arrays: Arrays, options: Options, wanted: Outlines) -> Arrays:
        """Both results are final states of the delta rule, whose queries play no part."""
        inputs = {name: x for name, x in arrays.items() if not name.startswith("grad_")}
        k, v = inputs["k"], inputs["v"]

        def through_rule(changes: Arrays, wanted: Outlines) -> Arrays:
            given = {"q": k, **inputs, **changes}
            given["grad_out"] = jnp.zeros_like(given["v"])
            made = RULE.gradients(run, given, {**options, "first_valid_slot": 0}, wanted)
            return {name: made[name] for name in wanted}

        gradients = {name: jnp.zeros(*like) for name, like in wanted.items()}
        if "grad_offset" in arrays:
            gradients = through_rule({"grad_final_state": arrays["grad_offset"]}, wanted)
        # The transition starts from the identity and is written zeros, whatever v and write are.
        wanted = {name: x for name, x in wanted.items() if name not in ("grad_v", "grad_write")}
        if wanted and (incoming := arrays.get("grad_transition")) is not None:
            identity = jnp.eye(k.shape[3], dtype=incoming.dtype)
            changes = {
                "v": jnp.zeros((*v.shape[:3], k.shape[3]), v.dtype),
                "initial_state": jnp.broadcast_to(identity, incoming.shape),
                "grad_final_state": incoming,
            }
            if "write" in inputs:
                changes["write"] = jnp.zeros(v.shape[:3], inputs["write"].dtype)
            for name, term in through_rule(changes, wanted).items():
                gradients[name] += term
        return gradients


_SUMMARY = _Summary("delta_rule_summary", plain.summary, weights="A_log dt_bias")


def delta_rule_summary(
    k: Array,
    v: Array,
    g: Array | None = None,
    beta: Array | None = None,
    *,
    erase: Array | None = None,
    write: Array | None = None,
    value_decay: None = None,
    normalize_qk: bool = False,
    qk_eps: float | None = None,
    decay_form: Literal["log", "softplus", "bounded"] = "log",
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: float | None = None,
    gate_form: Literal["activated", "sigmoid", "twice_sigmoid"] = "activated",
    head_order: Literal["grouped", "tiled"] = "grouped",
    cu_seqlens: Array | None = None,
    state_layout: Literal["kv", "vk"] = "kv",
    error_flag: jax.Ref | None = None,
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> tuple[Array, Array]:
    """What each sequence does to the state, as `deltakern.torch.delta_rule_summary`.

        final_state = transition @ initial_state + offset

    Returns:
        The transition, [N, Hv, K, K], and the offset, [N, Hv, K, V], in float32 or float64. With
        `state_layout="vk"` both are transposed.
    """
    # fmt: off
    inputs = _SUMMARY.arrays(
        "k v", k=k, v=v, g=g, beta=beta, erase=erase, write=write, value_decay=value_decay,
        A_log=A_log, dt_bias=dt_bias, cu_seqlens=cu_seqlens,
    )
    options = {
        "normalize_qk": normalize_qk, "qk_eps": qk_eps, "decay_form": decay_form,
        "lower_bound": lower_bound, "gate_form": gate_form, "state_layout": state_layout,
        "head_order": head_order,
    }
    # fmt: on
    targets = {
        "transition": _new_state(inputs, state_layout, square=True),
        "offset": _new_state(inputs, state_layout),
    }
    results = _SUMMARY.call(inputs, options, targets, kernel, backward_kernel, error_flag)
    return results["transition"], results["offset"]
