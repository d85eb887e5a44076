"""The causal convolution on a sequence that is split over ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import deltakern.torch as local
from deltakern._kernels import explain
from deltakern.distributed._calls import begin, uncompiled
from deltakern.distributed._layout import Layout, Piece
from deltakern.distributed._plan import SequencePlan
from deltakern.torch._causal_conv import _OPERATION
from deltakern.torch._native_op import Tensors, wide_dtype


@uncompiled
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    plan: SequencePlan,
    activation: str | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    final_state: bool = True,
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`deltakern.torch.causal_conv1d` on this rank's tokens of the batch that `plan` describes.

    States are as in `delta_rule`. The gradients of `weight` and `bias` are this rank's share.

    Returns:
        y for this rank's tokens, and the final state or None.
    """
    options: dict[str, Any] = {"weight": weight, "bias": bias, "activation": activation}
    options |= {"final_state": final_state, "kernel": kernel, "backward_kernel": backward_kernel}

    def run(layout: Layout, x: Tensor, states: Tensor | None) -> tuple[Tensor, Tensor | None]:
        boundaries = layout.local_boundaries(x.device)
        return local.causal_conv1d(
            x, **options, residual=residual, cu_seqlens=boundaries, initial_state=states
        )

    def rehearse(layout: Layout) -> None:
        if weight is None:
            raise TypeError("causal_conv: weight: expected a tensor, got None")
        explain(run, layout, x, layout.select(initial_state))

    tokens = {"x": x, "residual": residual}
    layout = begin(
        "causal_conv", plan, tokens, options | {"initial_state": initial_state}, rehearse
    )

    cast, *_ = _OPERATION.cast((x, weight, bias, residual), (None,))
    assert cast is not None
    states = layout.select(initial_state)
    dtype = cast.dtype if states is None else states.dtype
    shape = (x.shape[2], weight.shape[1] - 1 if states is None else states.shape[2])
    if (layout.head is not None or layout.tail is not None) and shape[1]:
        # Wide, so that neither a halo nor its gradient is rounded on the way.
        wide = torch.promote_types(dtype, wide_dtype(cast))
        if states is None:
            states = x.new_zeros((len(layout.rows(len(x))), *shape), dtype=wide)
        cast, states = _Halo.apply(cast, states.to(wide), layout)
    y, final = run(layout, cast, states)
    return y, None if final is None else layout.spread(final.to(dtype))


def _newest(tail: Piece, columns: int) -> slice:
    """The tokens of `tail` that are in the outgoing halo."""
    return slice(max(tail.tokens.start, tail.tokens.stop - columns), tail.tokens.stop)


def _is_relay(tail: Piece | None, columns: int) -> bool:
    """Whether the outgoing halo holds some of the incoming one, as this rank's piece is short."""
    return tail is not None and bool(tail.before) and tail.tokens.stop - tail.tokens.start < columns


class _Halo(torch.autograd.Function):
    """Puts the inputs that precede this rank's in the state of their sequence.

    x passes through, so that the halo's gradient is added to its own in place.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, states: Tensor, layout: Layout) -> Tensors:
        ctx.layout = layout
        head, tail, columns = layout.head, layout.tail, states.shape[2]
        states = states.clone(memory_format=torch.contiguous_format)
        send = None
        receive = None if head is None else (states[head.rows], head.before[0])
        if _is_relay(tail, columns):
            layout.transport.exchange(None, receive)
            receive = None
        if tail is not None:
            history = torch.cat([states[tail.rows], x[:, _newest(tail, columns)].mT], dim=2)
            send = (history[..., -columns:], tail.after[0])
        layout.transport.exchange(send, receive)
        return x.detach(), states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_x: Tensor, grad_states: Tensor) -> Tensors:
        layout: Layout = ctx.layout
        head, tail, columns = layout.head, layout.tail, grad_states.shape[2]
        send = None if head is None else (grad_states[head.rows], head.before[0])
        if tail is not None:
            relay = _is_relay(tail, columns)
            grad_halo = grad_states.new_empty(grad_states[tail.rows].shape)
            layout.transport.exchange(None if relay else send, (grad_halo, tail.after[0]))
            send = send if relay else None
            newest = _newest(tail, columns)
            count = newest.stop - newest.start
            grad_x[:, newest] += grad_halo[..., columns - count :].mT
            grad_states[tail.rows, :, count:] += grad_halo[..., : columns - count]
        layout.transport.exchange(send, None)
        if head is not None:
            grad_states[head.rows] = 0
        return grad_x, grad_states, None
