"""An operation in torch's dispatcher, for torch.compile, export, meta tensors and subclasses.

`deltakern::<name>` changes no argument and has a gradient: it runs on copies of the given outputs,
and returns those of its outputs that exist. `deltakern::<name>_` writes in place and has none.
Their flags are lists of integers, as torch.jit.trace takes no lists of booleans.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from deltakern.torch._autograd import Call, Choice, differentiate, remember
from deltakern.torch._native_op import Flags, Options, Results, Tensors
from deltakern.torch._refusals import ANY_DEVICE

if TYPE_CHECKING:
    from deltakern.torch._operation import Operation


def copies(given: Tensors) -> Tensors:
    return tuple(None if tensor is None else tensor.detach().clone() for tensor in given)


def snapshot(tensor: Tensor) -> Tensor:
    """A copy that stays one. Inductor drops a `clone`, and saves the tensor that is overwritten."""
    if not torch.compiler.is_compiling():
        return tensor.clone()
    copy: Tensor = torch.ops.deltakern.snapshot(tensor)
    return copy


_SNAPSHOT = "deltakern::snapshot"
torch.library.define(_SNAPSHOT, "(Tensor tensor) -> Tensor")
torch.library.impl(_SNAPSHOT, ANY_DEVICE, lambda tensor: tensor.clone())
torch.library.register_fake(_SNAPSHOT, lambda tensor: tensor.clone())
torch.library.register_autograd(_SNAPSHOT, lambda _, gradient: gradient)


def _exist(new: Flags, given: Tensors) -> list[bool]:
    return [
        bool(made) or tensor is not None for made, tensor in zip((*new, False), given, strict=True)
    ]


def _spread(values: list[Tensor], exist: Flags) -> Results:
    return [values[sum(exist[:index])] if there else None for index, there in enumerate(exist)]


class Library:
    def __init__(self, operation: "Operation", writes_in_place: bool) -> None:
        self._operation = operation
        inputs = [f"Tensor? {name}" for name in operation.inputs]
        head = ", ".join(filter(None, [*inputs, operation.option_schema]))

        name = f"deltakern::{operation.name}"
        given = ", ".join(f"Tensor? {output}" for output in operation.outputs)
        choice = "str? kernel, str? backward_kernel, str? backend"
        torch.library.define(name, f"({head}, {given}, int[] new, {choice}) -> Tensor[]")
        torch.library.impl(name, ANY_DEVICE, self._run_on_copies)
        torch.library.register_fake(name, self._outline)
        torch.library.register_autograd(name, self._differentiate, setup_context=self._remember)
        self._pure = getattr(torch.ops.deltakern, operation.name).default
        if not writes_in_place:
            return

        written = ", ".join(f"Tensor(a{i}!)? {out}" for i, out in enumerate(operation.outputs))
        torch.library.define(f"{name}_", f"({head}, {written}, int[] advanced, str? kernel) -> ()")
        torch.library.impl(f"{name}_", ANY_DEVICE, self._run_in_place)
        torch.library.register_fake(f"{name}_", lambda *arguments: self._check_devices(arguments))
        self._in_place = getattr(torch.ops.deltakern, f"{operation.name}_").default

    def call_on_copies(
        self, inputs: Tensors, options: Options, new: Flags, given: Tensors, choice: Choice
    ) -> Results:
        given = tuple(None if tensor is None else tensor.detach() for tensor in given)
        values = self._pure(*inputs, *options, *given, [int(made) for made in new], *choice)
        return _spread(values, _exist(new, given))

    def call_in_place(
        self, inputs: Tensors, options: Options, outputs: Results, kernel: str | None
    ) -> None:
        # Passed twice, a tensor that is advanced in place would be copied by the compiler.
        passed = list(inputs)
        advanced = []
        for source, target in self._operation.advances:
            same = inputs[source] is not None and inputs[source] is outputs[target]
            advanced.append(int(same))
            if same:
                passed[source] = None
        self._in_place(*passed, *options, *outputs, advanced, kernel)

    def _split(self, arguments: tuple[Any, ...]) -> tuple[Tensors, Options, Tensors, Any]:
        """Inputs, options, outputs and the rest."""
        options = len(self._operation.inputs)
        outputs = options + len(self._operation.options)
        rest = outputs + len(self._operation.outputs)
        parts = arguments[:options], arguments[options:outputs], arguments[outputs:rest]
        return *parts, arguments[rest:]

    def _run_in_place(self, *arguments: Any) -> None:
        passed, options, outputs, (advanced, kernel) = self._split(arguments)
        inputs = list(passed)
        for (source, target), same in zip(self._operation.advances, advanced, strict=True):
            if same:
                inputs[source] = outputs[target]
        self._operation.run(tuple(inputs), options, [False] * len(outputs), outputs, kernel, None)

    def _run_on_copies(self, *arguments: Any) -> list[Tensor]:
        inputs, options, given, (new, kernel, _, backend) = self._split(arguments)
        outputs = self._operation.run(inputs, options, new, copies(given), kernel, backend)
        return [tensor for tensor in outputs if tensor is not None]

    def _check_devices(self, arguments: tuple[Any, ...]) -> None:
        operation = self._operation
        names = operation.inputs + operation.options + operation.outputs
        found = [(n, t) for n, t in zip(names, arguments, strict=False) if isinstance(t, Tensor)]
        for name, tensor in found:
            if tensor.device != found[0][1].device:
                raise RuntimeError(
                    f"{operation.name}: {name}: expected the device of {found[0][0]}, "
                    f"{found[0][1].device}, got {tensor.device}"
                )

    def _outline(self, *arguments: Any) -> list[Tensor]:
        self._check_devices(arguments)
        operation = self._operation
        inputs, options, given, (new, *_) = self._split(arguments)
        outputs = operation.make_results(inputs + options, new, copies(given))
        for name, made, tensor in zip(operation.outputs, new, outputs, strict=False):
            if made and tensor is None:
                raise ValueError(
                    f"{operation.name}: {name}: expected inputs that give its shape, "
                    "got one that is missing or has the wrong rank"
                )
        return [tensor for tensor in outputs if tensor is not None]

    def _remember(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        tensors, options, given, (new, *choice) = self._split(inputs)
        call: Call = (self._operation, options, new, given, (choice[0], choice[1], choice[2]))
        remember(ctx, call, tensors)
        ctx.exist = _exist(new, given)

    def _differentiate(self, ctx: Any, incoming: list[Tensor]) -> Tensors:
        count = len(self._operation.inputs)
        needed = ctx.needs_input_grad
        for_results = tuple(_spread(incoming, ctx.exist)[:-1])
        gradients = differentiate(ctx, ctx.saved_tensors, for_results, needed[:count])
        return *gradients, *[None] * (len(needed) - count)
