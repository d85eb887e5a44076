"""Turns any implementation's forward call into a forward and a backward pass."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from deltakern.cli.cases import Case
from deltakern.cli.contender import Call
from deltakern.cli.inputs import GRADIENT, Tensors

Binder = Callable[[Case, Tensors], Call]


class Step:
    """Of `inputs`, those named "grad_output" and "grad_state" are the results' gradients."""

    def __init__(self, bind: Binder, case: Case, inputs: Tensors) -> None:
        """`bind` gets the other inputs, as leaves that require their gradients."""
        self._given = {
            name.removeprefix(GRADIENT): x
            for name, x in inputs.items()
            if name.startswith(GRADIENT)
        }
        arguments = {name: x.detach() for name, x in inputs.items() if GRADIENT not in name}
        self._leaves = {
            name: x.requires_grad_()
            for name, x in arguments.items()
            if x.is_floating_point() and name not in case.constants
        }
        with torch.enable_grad():
            self._call = bind(case, arguments)

    def forward(self) -> list[Tensor]:
        """The results that have a gradient."""
        with torch.enable_grad():
            results = self._call.read(self._call.run())
        return [results[name] for name in self._given]

    def backward(self, results: list[Tensor]) -> Tensors:
        """The results and every input's gradient, none of which keeps the graph alive."""
        found = torch.autograd.grad(results, [*self._leaves.values()], [*self._given.values()])
        names = [*self._given, *(GRADIENT + name for name in self._leaves)]
        return dict(zip(names, [*(x.detach() for x in results), *found], strict=True))

    def as_call(self) -> Call:
        """Both passes as one call."""
        return replace(self._call, run=lambda: self.backward(self.forward()), read=dict)


def bind_passes(bind: Binder, case: Case, inputs: Tensors) -> Call:
    """What `bind` gives, followed by the backward pass if the case trains."""
    return Step(bind, case, inputs).as_call() if case.trains else bind(case, inputs)
