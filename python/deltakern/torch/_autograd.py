"""What autograd keeps of a call and asks of its backward pass, in eager mode and in torch.func."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch._C._functorch import unwrap_if_dead
from torch.utils._pytree import tree_flatten, tree_unflatten

from deltakern import _native
from deltakern._kernels import kernels
from deltakern.torch._native_op import Flags, Options, Results, Tensors
from deltakern.torch._refusals import outline, refuse_gradients, refuse_tangents

if TYPE_CHECKING:
    from deltakern.torch._operation import Operation

# kernel, backward_kernel and the back end.
Choice = tuple[str | None, str | None, str | None]
# All of a call but its inputs: the operation, options, new, given and the choice.
Call = tuple["Operation", Options, Flags, Tensors, Choice]


def remember(ctx: Any, call: Call, inputs: Tensors, backend: str | None = None) -> None:
    """Saves the inputs alone. `backend` is the one to hold the backward pass to."""
    operation, options, _, given, (kernel, backward_kernel, _) = call
    ctx.set_materialize_grads(False)
    objection = operation.objection(inputs, given)
    ctx.call = (operation, options, kernel, backward_kernel, backend, objection)
    if objection is None:
        ctx.save_for_backward(*inputs)
    else:
        ctx.outlines = outline(inputs)


def differentiate(ctx: Any, inputs: Tensors, incoming: Tensors, needed: Flags) -> Results:
    """The gradients of the saved inputs, given one or None for each result."""
    operation, options, kernel, backward_kernel, backend, objection = ctx.call
    present = [gradient for gradient in incoming if gradient is not None]
    if not present:
        return [None] * len(needed)
    if objection is not None:
        return refuse_gradients(objection, present[0], ctx.outlines)
    if backward_kernel is not None:
        backend = None
    elif kernel is not None:
        backend = next((row.backend for row in kernels(operation.name) if row.name == kernel), None)
    gradients: Results = operation.backward(
        inputs, options, incoming, needed, (backward_kernel, backend)
    )
    return gradients


def _requested_backend() -> str | None:
    """A request outlives its `with` block, which the backward pass seldom runs in."""
    backend = _native.get_backend()
    return None if backend == "auto" else backend


class _Eager(torch.autograd.Function):
    """For plain tensors, straight to the extension."""

    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Tensor | None) -> Tensors:
        operation, options, new, given, (kernel, _, backend) = call
        outputs = operation.run(inputs, options, new, given, kernel, backend)
        remember(ctx, call, inputs, _requested_backend())
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Tensors:
        needed = ctx.needs_input_grad[1:]
        return None, *differentiate(ctx, ctx.saved_tensors, incoming[:-1], needed)


# Function.apply only adds what torch.func needs and a loop over the arguments in Python.
apply_eager: Callable[..., Tensors] = super(torch.autograd.Function, _Eager).apply  # type: ignore[misc, unused-ignore]


class Transformed(torch.autograd.Function):
    """For torch.func, which takes neither `_Eager` nor a formula from torch.library."""

    @staticmethod
    def forward(call: Call, *inputs: Tensor | None) -> Tensors:
        operation, options, new, given, choice = call
        return tuple(operation.library.call_on_copies(inputs, options, new, given, choice))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        remember(ctx, inputs[0], tuple(inputs[1:]), _requested_backend())

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Tensors:
        # The function that `vjp` returns runs after its transform has ended.
        inputs = tuple(None if t is None else unwrap_if_dead(t) for t in ctx.saved_tensors)
        return None, *differentiate(ctx, inputs, incoming[:-1], ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        refuse_tangents(ctx.call[0].name)

    @staticmethod
    def vmap(info: Any, axes: Any, *arguments: Any) -> tuple[Tensors, tuple[int | None, ...]]:
        """One call for each item."""
        values, structure = tree_flatten(arguments)
        mapped = list(zip(values, tree_flatten(axes)[0], strict=True))
        calls = []
        for item in range(info.batch_size):
            picked = [value if axis is None else value.select(axis, item) for value, axis in mapped]
            calls.append(Transformed.apply(*tree_unflatten(picked, structure)))
        stacks = tuple(None if r[0] is None else torch.stack(r) for r in zip(*calls, strict=True))
        return stacks, tuple(None if stack is None else 0 for stack in stacks)
