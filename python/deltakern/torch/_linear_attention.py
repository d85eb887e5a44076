"""Decayed linear attention."""

import math
from typing import Literal, overload

import torch
from torch import Tensor

from deltakern.torch._backward import Backward
from deltakern.torch._memory import new_or_refuse
from deltakern.torch._native_op import count_sequences, wide_dtype, with_huge_pages
from deltakern.torch._operation import Operation


def _new_per_token(q: Tensor, item: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """[B, T, H, *item], with the heads outside the tokens in memory if q has them so."""
    batch, tokens, heads, _ = q.shape
    size = math.prod(item)
    outer = (size, tokens * size) if q.stride(2) > q.stride(1) else (heads * size, size)
    strides = (tokens * heads * size, *outer, *item[1:], 1)
    return with_huge_pages(q.new_empty_strided((batch, tokens, heads, *item), strides, dtype=dtype))


def _new_output(q: Tensor | None, v: Tensor | None) -> Tensor | None:
    if q is None or v is None or q.ndim != 4 or v.ndim != 4:
        return None
    return _new_per_token(q, (v.shape[3],), q.dtype)


def _new_state(q: Tensor | None, v: Tensor | None, cu_seqlens: Tensor | None) -> Tensor | None:
    if q is None or v is None or q.ndim != 4 or v.ndim != 4:
        return None
    shape = (count_sequences(q, cu_seqlens), *q.shape[2:], v.shape[3])
    return with_huge_pages(q.new_empty(shape, dtype=wide_dtype(q)))


def _new_history(q: Tensor | None, v: Tensor | None) -> Tensor | None:
    if q is None or v is None or q.ndim != 4 or v.ndim != 4:
        return None
    state, dtype = (q.shape[3], v.shape[3]), wide_dtype(q)
    size = q.numel() * v.shape[3] * dtype.itemsize
    return new_or_refuse(
        "linear_attention: history", size, q, lambda: _new_per_token(q, state, dtype)
    )


_OPERATION = Operation(
    "linear_attention",
    inputs="q k v g decay cu_seqlens initial_state",
    options="float? scale, bool strict, bool decay_last",
    results={
        "out": (_new_output, "q v"),
        "final_state": (_new_state, "q v cu_seqlens"),
        "history": (_new_history, "q v"),
    },
    advances={"initial_state": "final_state"},
    autocast="q k v",
)
_OPERATION.backward = Backward(
    _OPERATION, "q k v g decay initial_state", required="q k v", in_own_order="q k v"
).gradients


@overload
def linear_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor,
    g: Tensor | None = ...,
    *,
    decay: Tensor | None = ...,
    scale: float | None = ...,
    strict: bool = ...,
    decay_last: bool = ...,
    cu_seqlens: Tensor | None = ...,
    initial_state: Tensor | None = ...,
    final_state: Tensor | bool = ...,
    history: Literal[False] = ...,
    out: Tensor | None = ...,
    error_flag: Tensor | None = ...,
    kernel: str | None = ...,
    backward_kernel: str | None = ...,
) -> tuple[Tensor, Tensor | None]: ...


@overload
def linear_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor,
    g: Tensor | None = ...,
    *,
    decay: Tensor | None = ...,
    scale: float | None = ...,
    strict: bool = ...,
    decay_last: bool = ...,
    cu_seqlens: Tensor | None = ...,
    initial_state: Tensor | None = ...,
    final_state: Tensor | bool = ...,
    history: Tensor | Literal[True],
    out: Tensor | None = ...,
    error_flag: Tensor | None = ...,
    kernel: str | None = ...,
    backward_kernel: str | None = ...,
) -> tuple[Tensor, Tensor | None, Tensor]: ...


def linear_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor,
    g: Tensor | None = None,
    *,
    decay: Tensor | None = None,
    scale: float | None = None,
    strict: bool = False,
    decay_last: bool = False,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    final_state: Tensor | bool = True,
    history: Tensor | bool = False,
    out: Tensor | None = None,
    error_flag: Tensor | None = None,
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> tuple[Tensor, Tensor | None] | tuple[Tensor, Tensor | None, Tensor]:
    """Decayed linear attention: the delta rule without erasing, for prefill and decode alike.

    Per token and head, with a state S of K x V, in this order by default:

        decay   S = gamma * S
        write   S = S + k v^T
        read    o = scale * S^T q

    Args:
        q: [B, T, H, K].
        k: Like q. None makes q the key too, which is faster than passing it twice.
        v: [B, T, H, V], or [B, T, 1, V] for all heads.
        g: ln(gamma), [H] or [B, T, H]. -inf clears the state.
        decay: gamma itself, [H], in place of g. It may be 0. Without either, gamma is 1.
        scale: None is K ** -0.5.
        strict: Read before the write, so that a token does not see itself.
        decay_last: Decay after the write and the read.
        cu_seqlens: [N + 1] boundaries of sequences packed into B = 1. Without it, N = B.
        initial_state: [N, H, K, V]. None is 0.
        final_state: True makes a new float32 one (float64 for float64 inputs), and False none,
            which saves most of the work where K far exceeds T. A tensor is written to; pass
            `initial_state` to advance it in place.
        history: Asks for the state that each token finds, [B, T, H, K, V]: True makes it as the
            final state is made, and a tensor is written to.
        out: Where to write o. A new o has its tokens and heads in the memory order of q.
        error_flag, kernel, backward_kernel: As in `delta_rule`.

    Returns:
        o, [B, T, H, V] in the dtype of q; the final state or None; and the history, if asked for.

    Raises:
        MemoryError: A new history would not fit. The message has its size.
    """
    inputs = (q, k, v, g, decay, cu_seqlens, initial_state)
    new = (out is None, final_state is True, history is True)
    given = (
        out,
        None if isinstance(final_state, bool) else final_state,
        None if isinstance(history, bool) else history,
        error_flag,
    )
    out, state, states, _ = _OPERATION.call(
        inputs, (scale, strict, decay_last), new, given, kernel, backward_kernel
    )
    assert out is not None
    return (out, state) if states is None else (out, state, states)
