"""The backward pass of an op whose gradients come from the extension's `<name>_backward`."""

import torch
from torch import Tensor

from deltakern.torch._native_op import (
    Flags,
    Maker,
    Options,
    Results,
    Tensors,
    count_sequences,
    new_dense,
    new_in_same_order,
)
from deltakern.torch._operation import BackwardChoice, Operation

_ALIGNMENT = 16  # Bytes. The tuned kernels read rows in vectors of this size.


class Backward(Operation):
    """Takes the forward's inputs, `grad_<result>` for each of its results, and its options."""

    def __init__(
        self,
        forward: Operation,
        gradients: str,
        *,
        required: str = "",
        in_order: str = "",
        in_own_order: str = "",
    ) -> None:
        """`gradients` lists the inputs that have one, and `required` those that are always written.

        Those of `in_order` get the memory order of the first input, and those of `in_own_order`
        that of their own. The others are contiguous.
        """
        names = gradients.split()
        results: dict[str, Maker] = {f"grad_{name}": (new_dense, name) for name in names}
        results |= {f"grad_{name}": (new_in_same_order, names[0]) for name in in_order.split()}
        results |= {f"grad_{name}": (new_in_same_order, name) for name in in_own_order.split()}
        if "initial_state" in names:
            results["grad_initial_state"] = (_new_rows, f"initial_state {names[0]} cu_seqlens")
        incoming = [f"grad_{name}" for name in forward.outputs[:-1]]
        inputs = " ".join([*forward.inputs, *incoming])
        name = f"{forward.name}_backward"
        super().__init__(name, inputs, forward.option_schema, results, writes_in_place=False)
        self._forward = forward
        self._sources = tuple(forward.inputs.index(name) for name in names)
        self._required = frozenset(forward.inputs.index(name) for name in required.split())
        self._state = forward.inputs.index("initial_state") if "initial_state" in names else None
        self._nothing = (None,) * len(self.outputs)
        self._first_result = [index == 0 for index in range(len(incoming))]

    def gradients(
        self,
        inputs: Tensors,
        options: Options,
        incoming: Tensors,
        needed: Flags,
        choice: BackwardChoice,
    ) -> Results:
        kernel, backend = choice
        new = [
            needed[source] or (source in self._required and inputs[source] is not None)
            for source in self._sources
        ]
        made = self.call(inputs + incoming, options, new, self._nothing, kernel, None, backend)
        gradients: Results = [None] * len(inputs)
        for source, gradient in zip(self._sources, made, strict=False):
            if needed[source]:
                gradients[source] = gradient
        if self._state is not None and (rows := gradients[self._state]) is not None:
            gradients[self._state] = self._into_pool(rows, inputs)
        return gradients

    def objection(self, inputs: Tensors, given: Tensors) -> str:
        return f"{self._forward.name}: a second derivative is not supported"

    def run(
        self,
        inputs: Tensors,
        options: Options,
        new: Flags,
        given: Tensors,
        kernel: str | None,
        backend: str | None,
    ) -> Results:
        count = len(self._forward.inputs)
        saved, (first, *others) = inputs[:count], inputs[count:]
        first = self._as_first_result(first, saved + options)
        others = [None if other is None else _as_dense(other) for other in others]
        return super().run((*saved, first, *others), options, new, given, kernel, backend)

    def _as_first_result(self, gradient: Tensor | None, arguments: Options) -> Tensor | None:
        """A gradient that lies as the result does. A copy costs far less than a general kernel."""
        none = (None,) * len(self._first_result)
        result = self._forward.make_results(arguments, self._first_result, none)[0]
        if result is None:
            return gradient
        if gradient is None:
            return result.zero_()
        if gradient.shape != result.shape or _lies_like(gradient, result):
            return gradient
        return result.copy_(gradient)

    def _into_pool(self, rows: Tensor, inputs: Tensors) -> Tensor:
        """The library gives a row per sequence: zeros for padding, but not for a fresh start."""
        if (fresh := self.find("fresh", inputs)) is not None:
            rows = rows.masked_fill(fresh.bool().view(-1, *[1] * (rows.ndim - 1)), 0)
        slots = self.find("read_slots", inputs)
        if slots is None and (slots := self.find("write_slots", inputs)) is None:
            return rows
        pool = torch.zeros_like(self.find("initial_state", inputs))
        return pool.index_put((slots.long().clamp(0, pool.shape[0] - 1),), rows, accumulate=True)


def without(needed: Flags, *positions: int) -> Flags:
    return [need and position not in positions for position, need in enumerate(needed)]


def _new_rows(state: Tensor, tokens: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    return state.new_empty((count_sequences(tokens, cu_seqlens), *state.shape[1:]))


def _starts_aligned(tensor: Tensor) -> bool:
    # Autograd's tensors of known zeros have no memory.
    address = tensor.data_ptr()
    return address != 0 and address % _ALIGNMENT == 0


def _as_dense(gradient: Tensor) -> Tensor:
    if gradient.is_contiguous() and _starts_aligned(gradient):
        return gradient
    return gradient.new_empty(gradient.shape).copy_(gradient)


def _lies_like(gradient: Tensor, result: Tensor) -> bool:
    """Whether it is dense along the same axis, with rows that are aligned, as a slice's may be."""
    if not _starts_aligned(gradient):
        return False
    if gradient.stride() == result.stride():
        return True
    step = _ALIGNMENT // gradient.element_size()
    return all(
        size == 1 or stride == dense or (dense != 1 and stride != 0 and stride % step == 0)
        for size, stride, dense in zip(
            result.shape, gradient.stride(), result.stride(), strict=True
        )
    )
