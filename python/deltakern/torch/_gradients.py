"""Keeps results in the autograd graph, so that asking for their gradient fails and is not lost."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor


def refuse_gradient(op: str) -> NoReturn:
    raise NotImplementedError(
        f"{op}: deltakern has no backward pass, so it cannot give this gradient. "
        "Detach the inputs, or train with another implementation."
    )


class _Written(torch.autograd.Function):
    """Records that `result` was computed in place from `sources`."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, op: str, *sources: Tensor) -> Tensor:
        ctx.op = op
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        refuse_gradient(ctx.op)


# torch.compile traces a backward pass with its forward, so there the refusal is an op of its own
# that fails only when it runs.
def _save_sources(ctx: Any, inputs: tuple[Tensor, list[Tensor], str], output: Tensor) -> None:
    _, sources, ctx.op = inputs
    ctx.sources = [(source.shape, source.dtype) for source in sources]


def _trace_refusal(ctx: Any, gradient: Tensor) -> tuple[Tensor, list[Tensor], None]:
    refusal = torch.ops.deltakern.refuse_gradient(gradient, ctx.op)
    for_sources = [refusal.to(dtype).expand(shape) for shape, dtype in ctx.sources]
    return refusal.expand_as(gradient), for_sources, None


def _attach(result: Tensor, sources: list[Tensor], op: str) -> Tensor:
    return result.clone()


_ANY_DEVICE = "CompositeExplicitAutograd"
torch.library.define("deltakern::attach", "(Tensor result, Tensor[] sources, str op) -> Tensor")
torch.library.impl("deltakern::attach", _ANY_DEVICE, _attach)
torch.library.register_fake("deltakern::attach", _attach)
torch.library.register_autograd("deltakern::attach", _trace_refusal, setup_context=_save_sources)
torch.library.define("deltakern::refuse_gradient", "(Tensor gradient, str op) -> Tensor")
torch.library.impl("deltakern::refuse_gradient", _ANY_DEVICE, lambda _, op: refuse_gradient(op))
torch.library.register_fake("deltakern::refuse_gradient", lambda like, _: like.new_empty(()))


def attach(op: str, result: Tensor, sources: Sequence[Tensor]) -> None:
    """Makes `result`, which a kernel has just written, depend on `sources`."""
    if torch.compiler.is_compiling():
        result.copy_(torch.ops.deltakern.attach(result, list(sources), op))
    else:
        _Written.apply(result, op, *sources)  # type: ignore[no-untyped-call, unused-ignore]
