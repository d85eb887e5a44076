"""Decayed linear attention."""

from typing import Any

import jax
from jax import Array

from deltakern.jax._call import Outline, wide_dtype
from deltakern.jax._operation import Operation, count_sequences
from deltakern.jax._plain import linear_attention as plain


def _operation(weights: str) -> Operation:
    return Operation(
        "linear_attention",
        plain.linear_attention,
        weights=weights,
        advances={"final_state": "initial_state"},
        required_gradients="q k v",
    )


# A g of [H] has no batch axis.
_PER_HEAD, _PER_TOKEN = _operation("g decay"), _operation("decay")


def linear_attention(
    q: Array,
    k: Array | None,
    v: Array,
    g: Array | None = None,
    *,
    decay: Array | None = None,
    scale: float | None = None,
    strict: bool = False,
    decay_last: bool = False,
    cu_seqlens: Array | None = None,
    initial_state: Array | None = None,
    final_state: Array | bool = True,
    history: Array | bool = False,
    out: Array | None = None,
    error_flag: jax.Ref | None = None,
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> tuple[Any, ...]:
    """Decayed linear attention, as `deltakern.torch.linear_attention`.

    q and k are [B, T, H, K], and v is [B, T, H or 1, V]. None as k makes q the key too.

    Returns:
        o, [B, T, H, V] in the dtype of q; the final state or None; and the history, if asked for.
    """
    operation = _PER_HEAD if getattr(g, "ndim", 0) == 1 else _PER_TOKEN
    inputs = operation.arrays(
        "q v", q=q, k=k, v=v, g=g, decay=decay, cu_seqlens=cu_seqlens, initial_state=initial_state
    )
    q, v = inputs["q"], inputs["v"]
    o = state = states = None
    if q.ndim == v.ndim == 4:
        o = Outline((*q.shape[:3], v.shape[3]), q.dtype)
        state = Outline((count_sequences(q, inputs), *q.shape[2:], v.shape[3]), wide_dtype(q))
        states = Outline((*q.shape, v.shape[3]), wide_dtype(q))
    targets = {
        "out": operation.output(out, o),
        "final_state": operation.target("final_state", final_state, state),
        "history": operation.target("history", history, states),
    }
    options = {"scale": scale, "strict": strict, "decay_last": decay_last}
    results = operation.call(inputs, options, targets, kernel, backward_kernel, error_flag)
    pair = (results["out"], results.get("final_state"))
    return (*pair, results["history"]) if "history" in results else pair
