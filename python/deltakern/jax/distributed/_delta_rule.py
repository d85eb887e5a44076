"""The delta rule on a sequence that is split over devices.

deltakern/distributed/_delta_rule.py has the maths.
"""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

import deltakern.jax as local
from deltakern.jax._call import Arrays, wide_dtype
from deltakern.jax._delta_rule import RULE
from deltakern.jax.distributed._layout import Piece, starting_states
from deltakern.jax.distributed._plan import SequencePlan, begin
from deltakern.jax.distributed._scan import Summary, scan

_Options = tuple[tuple[str, Any], ...]


def delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None = None,
    beta: Array | None = None,
    *,
    plan: SequencePlan,
    erase: Array | None = None,
    write: Array | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    qk_eps: float | None = None,
    decay_form: Literal["log", "softplus", "bounded"] = "log",
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: float | None = None,
    gate_form: Literal["activated", "sigmoid", "twice_sigmoid"] = "activated",
    head_order: Literal["grouped", "tiled"] = "grouped",
    initial_state: Array | None = None,
    final_state: bool = True,
    state_layout: Literal["kv", "vk"] = "kv",
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> tuple[Array, Array | None]:
    """The delta rule on this device's tokens, as `deltakern.distributed.delta_rule`.

    Returns:
        o for this device's tokens, and the final state or None. That has zeros in the rows of
        sequences that end on other devices, so its `psum` is the whole.
    """
    layout = begin("delta_rule", plan, final_state)
    # fmt: off
    inputs: dict[str, Any] = RULE.arrays(
        "q k v", q=q, k=k, v=v, g=g, beta=beta, erase=erase, write=write, A_log=A_log,
        dt_bias=dt_bias,
    )
    options: dict[str, Any] = {
        "scale": scale, "normalize_qk": normalize_qk, "qk_eps": qk_eps,
        "decay_form": decay_form, "lower_bound": lower_bound, "gate_form": gate_form,
        "head_order": head_order, "kernel": kernel,
    }
    # fmt: on
    boundaries, head, tail = layout.fit("delta_rule", inputs["q"])
    run = functools.partial(local.delta_rule, **inputs, **options, cu_seqlens=boundaries)
    _, outline = jax.eval_shape(lambda: run(initial_state=initial_state, state_layout=state_layout))
    states = starting_states(initial_state, outline)
    states = (states.mT if state_layout == "vk" else states).astype(outline.dtype)

    constants = jax.lax.stop_gradient(inputs)
    arguments = {name: x for name, x in (constants | options).items() if name not in ("q", "scale")}
    own = local.delta_rule_summary(**arguments, cu_seqlens=tail.tokens)
    own = _begin_with(jax.lax.stop_gradient(tail.take(states)), own, tail.before == 0)
    incoming = scan(layout.axis_name, _compose, own, tail.before > 0, head.before)

    states = head.put(states, incoming, head.before > 0)
    results = run(initial_state=states, backward_kernel=backward_kernel)
    o, final = _return_gradients(
        layout.axis_name, (*options.items(),), results, constants, head, tail
    )
    final = final.mT if state_layout == "vk" else final
    return layout.finish(o, final if final_state else None)


def _compose(later: Summary, earlier: Summary) -> Summary:
    product = functools.partial(jnp.matmul, later[0], precision="highest")
    return product(earlier[0]), product(earlier[1]) + later[1]


def _begin_with(state: Array, summary: Summary, begins: Array) -> Summary:
    _, reached = _compose(summary, (summary[0], state))
    return summary[0], jnp.where(begins, reached, summary[1])


def _summarise_backwards(
    inputs: Arrays, options: _Options, grad_o: Array, boundaries: Array | None
) -> Summary:
    k, write = inputs["k"], inputs.get("write")
    batch, length, heads, _ = grad_o.shape
    size = k.shape[3]
    identity = jnp.broadcast_to(jnp.eye(size, dtype=wide_dtype(k)), (batch, heads, size, size))
    arguments: dict[str, Any] = inputs | dict(options)
    arguments["v"] = jnp.zeros((batch, length, heads, size), k.dtype)
    if write is not None and write.ndim == 4 and write.shape[3] != size:
        arguments["write"] = jnp.zeros(arguments["v"].shape, write.dtype)
    reads, transition = local.delta_rule(**arguments, cu_seqlens=boundaries, initial_state=identity)
    assert transition is not None
    if boundaries is not None:
        position = jnp.arange(length)[:, None, None]
        grad_o = jnp.where((boundaries[0] <= position) & (position < boundaries[1]), grad_o, 0)
    asked = jnp.einsum(
        "bthk,bthv->bhkv", reads, grad_o, precision="highest", preferred_element_type=identity.dtype
    )
    return transition.mT, asked


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _return_gradients(_axis_name: str, _options: _Options, results: Any, *_: Any) -> Any:
    """Changes nothing going forward. Going back, it fetches the gradient of the outgoing state."""
    return results


def _keep(_axis_name: str, _options: _Options, results: Any, *kept: Any) -> Any:
    return results, kept


def _fetch(
    axis_name: str, options: _Options, kept: tuple[Arrays, Piece, Piece], gradients: Any
) -> Any:
    (inputs, head, tail), (grad_o, grad_final) = kept, gradients
    own = _summarise_backwards(inputs, options, grad_o, head.tokens)
    own = _begin_with(head.take(grad_final), own, head.after == 0)
    incoming = scan(axis_name, _compose, own, head.after > 0, tail.after, reverse=True)
    return (grad_o, tail.put(grad_final, incoming, tail.after > 0)), None, None, None


_return_gradients.defvjp(_keep, _fetch)
