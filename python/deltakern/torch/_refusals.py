"""Keeps results that have no gradient in the autograd graph, so that asking for one fails."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

# What a gradient would look like. None: it is not asked for.
Outline = tuple[torch.Size, torch.dtype] | None


def refuse_tangents(op: str) -> NoReturn:
    raise NotImplementedError(f"{op}: forward-mode differentiation is not supported")


def outline(tensors: Sequence[Tensor | None]) -> list[Outline]:
    return [(t.shape, t.dtype) if t is not None and t.requires_grad else None for t in tensors]


def refuse_gradients(
    message: str, incoming: Tensor, outlines: Sequence[Outline]
) -> list[Tensor | None]:
    """Raises, or under torch.compile gives gradients that do.

    There a backward pass is traced with its forward, which must work all the same.
    """
    if type(incoming) is Tensor:
        _refuse(incoming, message)
    refusal = torch.ops.deltakern.refuse_gradient(incoming, message)
    return [None if like is None else refusal.to(like[1]).expand(like[0]) for like in outlines]


def attach_refusal(message: str, result: Tensor, sources: Sequence[Tensor]) -> None:
    """Makes `result`, which a kernel has just written, depend on `sources`."""
    if torch.compiler.is_compiling():
        result.copy_(torch.ops.deltakern.attach(result, list(sources), message))
    else:
        _Written.apply(result, message, *sources)  # type: ignore[no-untyped-call, unused-ignore]


def _refuse(gradient: Tensor, message: str) -> NoReturn:
    raise NotImplementedError(message)


class _Written(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, message: str, *sources: Tensor) -> Tensor:
        ctx.message = message
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        _refuse(gradients[0], ctx.message)


def _attach(result: Tensor, sources: list[Tensor], message: str) -> Tensor:
    return result.clone()


def _outline_sources(ctx: Any, inputs: tuple[Tensor, list[Tensor], str], output: Tensor) -> None:
    result, sources, ctx.message = inputs
    ctx.outlines = outline([result, *sources])


def _trace_refusal(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, list[Tensor | None], None]:
    for_result, *for_sources = refuse_gradients(ctx.message, gradient, ctx.outlines)
    return for_result, for_sources, None


ANY_DEVICE = "CompositeExplicitAutograd"
_ATTACH, _REFUSE = "deltakern::attach", "deltakern::refuse_gradient"
torch.library.define(_ATTACH, "(Tensor result, Tensor[] sources, str message) -> Tensor")
torch.library.impl(_ATTACH, ANY_DEVICE, _attach)
torch.library.register_fake(_ATTACH, _attach)
torch.library.register_autograd(_ATTACH, _trace_refusal, setup_context=_outline_sources)
torch.library.define(_REFUSE, "(Tensor gradient, str message) -> Tensor")
torch.library.impl(_REFUSE, ANY_DEVICE, _refuse)
torch.library.register_fake(_REFUSE, lambda like, _: like.new_empty(()))
