"""Compares a result with the float64 reference, whole or on a slice."""

import math
from collections.abc import Sequence

import torch

from deltakern.cli import ours
from deltakern.cli.cases import Case, ConvCase, LayerCase, SummaryCase
from deltakern.cli.inputs import Tensors
from deltakern.cli.slices import choose_slice

_LIMITS = {"float32": 1e-5, "bfloat16": 5e-3, "float16": 1e-3}
_GRADIENT_LIMITS = {"float32": 1e-4, "bfloat16": 1e-2, "float16": 4e-3}


def limit_of(case: Case) -> float:
    """The largest error that passes."""
    if isinstance(case, LayerCase) and case.dtype != "float32":  # It rounds between three ops.
        return 3 * _LIMITS[case.dtype]
    return (_GRADIENT_LIMITS if case.trains else _LIMITS)[case.dtype]


class Reference:
    """The right result for one set of inputs, on a slice of about `budget` outputs."""

    def __init__(self, case: Case, inputs: Tensors, budget: float = math.inf) -> None:
        """Runs the reference. Call it before anything advances the state in `inputs`."""
        self._case = case
        self._slice = choose_slice(case, budget)
        self.inputs = self._slice.isolate(inputs)  # What `error` expects the result of.
        parts = map(_widened, self._slice.pick(self.inputs))
        self._expected = [ours.run_reference(case, part) for part in parts]

    def error(self, result: Tensors) -> float:
        """The largest ‖result - reference‖ / ‖reference‖ of output, state and each gradient."""
        if not all(bound.isfinite() for x in result.values() for bound in x.aminmax()):
            return math.inf
        picked = [_widened(part) for part in self._slice.pick(result)]
        errors = []
        for name in self._expected[0]:
            got, expected = (_joined(parts, name) for parts in (picked, self._expected))
            if isinstance(self._case, ConvCase) and name == "state":
                expected = expected[..., -got.shape[-1] :]  # Some libraries keep a column fewer.
            errors.append(float((got - expected).norm() / expected.norm()))
        return max(errors)


class SummaryReference:
    """The right transition ("output") and offset ("state") for one set of inputs."""

    def __init__(self, case: SummaryCase, inputs: Tensors) -> None:
        """Runs the reference."""
        self.inputs = inputs
        wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
        self._expected = ours.run_reference(case, wide)
        rounding = 2**-11 if case.dtype == "float16" else 2**-24
        # The offset of an empty sequence is zero, and must be met exactly.
        self._least_norms = {
            "output": rounding * math.sqrt(case.value_heads * case.key_size),
            "state": math.ulp(0),
        }

    def error(self, result: Tensors) -> float:
        """The largest relative error of any sequence's transition or offset.

        A transition that has decayed below the rounding of the identity may underflow, so its
        error is relative to that rounding.
        """
        errors = []
        for name, found in _widened(result).items():
            for got, expected in zip(found, self._expected[name], strict=True):
                norm = max(float(expected.norm()), self._least_norms[name])
                errors.append(float((got - expected).norm()) / norm)
        return math.inf if any(map(math.isnan, errors)) else max(errors)


def _widened(tensors: Tensors) -> Tensors:
    return {name: x.detach().cpu().double() for name, x in tensors.items()}


def _joined(parts: Sequence[Tensors], name: str) -> torch.Tensor:
    return torch.cat([torch.atleast_2d(part[name]).flatten(0, -2) for part in parts])
