"""The gated delta rule."""

from typing import Literal

from torch import Tensor

from deltakern._errors import refuse_new_pool
from deltakern.torch._backward import Backward
from deltakern.torch._native_op import count_sequences, new_dense, wide_dtype
from deltakern.torch._operation import Operation


def new_state(
    k: Tensor | None, v: Tensor | None, cu_seqlens: Tensor | None, state_layout: str
) -> Tensor | None:
    if k is None or v is None or k.ndim != 4 or v.ndim != 4:
        return None
    _, _, heads, value_dim = v.shape
    matrix = (value_dim, k.shape[3]) if state_layout == "vk" else (k.shape[3], value_dim)
    return k.new_empty((count_sequences(k, cu_seqlens), heads, *matrix), dtype=wide_dtype(k))


GATES = "g beta erase write value_decay A_log dt_bias"
OPTIONS = (
    "bool normalize_qk, float? qk_eps, str decay_form, float? lower_bound, "
    "str gate_form, str state_layout, str head_order"
)
_OPERATION = Operation(
    "delta_rule",
    inputs=f"q k v {GATES} cu_seqlens read_slots write_slots fresh initial_state",
    options=f"float? scale, {OPTIONS}, int first_valid_slot",
    results={"out": (new_dense, "v"), "final_state": (new_state, "q v cu_seqlens state_layout")},
    advances={"initial_state": "final_state"},
    autocast="q k v",
)
BACKWARD = Backward(_OPERATION, f"q k v {GATES} initial_state", required="q k v")
_OPERATION.backward = BACKWARD.gradients


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    erase: Tensor | None = None,
    write: Tensor | None = None,
    value_decay: Tensor | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    qk_eps: float | None = None,
    decay_form: Literal["log", "softplus", "bounded"] = "log",
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    gate_form: Literal["activated", "sigmoid", "twice_sigmoid"] = "activated",
    head_order: Literal["grouped", "tiled"] = "grouped",
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    final_state: Tensor | bool = True,
    state_layout: Literal["kv", "vk"] = "kv",
    read_slots: Tensor | None = None,
    write_slots: Tensor | None = None,
    fresh: Tensor | None = None,
    first_valid_slot: int = 0,
    out: Tensor | None = None,
    error_flag: Tensor | None = None,
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule (GDN, KDA, GDN-2), for prefill and decode alike.

    Per token and value head, with a state S of K x V:

        S = Diag(exp g) S Diag(exp value_decay)
        u = beta * (write * v - S^T (erase * k))
        S = S + k u^T
        o = scale * S^T q

    Args:
        q, k: [B, T, Hk, K].
        v: [B, T, Hv, V], where Hk divides Hv.
        g: The log decay, [B, T, Hv] or [B, T, Hv, K]. None is 0.
        beta: [B, T, Hv] or [B, T, Hv, V]. None is 1. Not with `erase` or `write`.
        erase, write: [B, T, Hv], or [B, T, Hv, K] and [B, T, Hv, V]. None is 1.
        value_decay: A log decay per value channel, [B, T, Hv, V].
        scale: None is K ** -0.5.
        normalize_qk: Divide q and k by sqrt(sum of squares + `qk_eps`); None is 1e-6.
        decay_form: With x = g + dt_bias, "softplus" takes -exp(A_log) * softplus(x) as the log
            decay, and "bounded" takes lower_bound * sigmoid(exp(A_log) * x).
        A_log, dt_bias: [Hv]. `dt_bias` may be [Hv, K] if g is per channel. None is 0.
        gate_form: "sigmoid" activates beta, erase and write. "twice_sigmoid" also doubles beta
            and erase.
        head_order: Value heads use key heads 0, 0, 1, 1 ("grouped") or 0, 1, 0, 1 ("tiled").
        cu_seqlens: [N + 1] boundaries of sequences packed into B = 1. Without it, N = B.
        initial_state: [N or slots, Hv, K, V], or [..., V, K] with `state_layout="vk"`. None is 0.
        final_state: True makes a new float32 one (float64 for float64 inputs), and False none. A
            tensor is written to; pass `initial_state` to advance it in place.
        read_slots, write_slots: [N] rows of the states; each defaults to the other. A read slot
            below `first_valid_slot` marks padding, and such a write slot stores nothing.
        fresh: [N] flags of the sequences that start from zeros.
        out: Where to write o.
        error_flag: One int32 in which a GPU sets `deltakern.BAD_LENGTHS` or `deltakern.BAD_SLOT`.
        kernel: Run this kernel or fail. The backward pass stays on its back end.
        backward_kernel: Run this kernel in the backward pass, or fail there.

    Returns:
        o, [B, T, Hv, V] in the dtype of q, and the final state or None.
    """
    # fmt: off
    inputs = (q, k, v, g, beta, erase, write, value_decay, A_log, dt_bias,
              cu_seqlens, read_slots, write_slots, fresh, initial_state)
    options = (scale, normalize_qk, qk_eps, decay_form, lower_bound,
               gate_form, state_layout, head_order, first_valid_slot)
    # fmt: on
    if final_state is True and (read_slots is not None or write_slots is not None):
        refuse_new_pool(_OPERATION.name)
    new = (out is None, final_state is True)
    given = (out, None if isinstance(final_state, bool) else final_state, error_flag)
    out, state, _ = _OPERATION.call(inputs, options, new, given, kernel, backward_kernel)
    assert out is not None
    return out, state
