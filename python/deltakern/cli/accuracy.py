"""Compares a result with the float64 reference, whole or on a slice."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from deltakern.cli import ours
from deltakern.cli.cases import Case, ConvCase, LayerCase, SummaryCase, TopkCase
from deltakern.cli.inputs import GRADIENT, Tensors
from deltakern.cli.slices import choose_slice
from deltakern.torch import block_topk

_LIMITS = {"float32": 1e-5, "bfloat16": 5e-3, "float16": 1e-3}
_GRADIENT_LIMITS = {"float32": 1e-4, "bfloat16": 1e-2, "float16": 4e-3}


def limit_of(case: Case) -> float:
    """The largest error that passes."""
    if isinstance(case, LayerCase) and case.dtype != "float32":  # It rounds between three ops.
        return 3 * _LIMITS[case.dtype]
    if isinstance(case, TopkCase):  # Scores are compared in float32, whatever the inputs.
        return _LIMITS["float32"]
    return (_GRADIENT_LIMITS if case.trains else _LIMITS)[case.dtype]


class Reference:
    """The right result for one set of inputs, on a slice of about `budget` outputs."""

    def __init__(self, case: Case, inputs: Tensors, budget: float = math.inf) -> None:
        """Runs the reference. Call it before anything advances the state in `inputs`."""
        self._case = case
        self._slice = choose_slice(case, budget)
        self.inputs = self._slice.isolate(inputs)  # What `error` expects the result of.
        parts = [_widened(part) for part in self._slice.pick(self.inputs)]
        self._expected = [ours.run_reference(case, part) for part in parts]
        self._least_norms = {}
        if f"{GRADIENT}decay" in self._expected[0]:
            spread = _spread_of_decay_gradient(case, parts[0], self._expected[0])
            self._least_norms[f"{GRADIENT}decay"] = spread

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
            norm = expected.norm().clamp(min=self._least_norms.get(name, 0))
            errors.append(float((got - expected).norm() / norm))
        return max(errors)


def _spread_of_decay_gradient(case: Case, inputs: Tensors, results: Tensors) -> float:
    """Its root-mean-square norm over random signs of the incoming gradients.

    It is one sum a head, and so few sums can all be small by chance.
    """
    step = 1e-7
    arguments = {name: x for name, x in inputs.items() if not name.startswith(GRADIENT)}
    arguments["decay"] = inputs["decay"] + step
    moved = ours.run_reference(replace(case, trains=False), arguments)
    terms = ((x - results[name]) / step * inputs[GRADIENT + name] for name, x in moved.items())
    return math.hypot(*(float(term.norm()) for term in terms))


class TopkReference:
    """The scores of all blocks for some of the queries: about `budget` of them in each row."""

    def __init__(self, case: TopkCase, inputs: Tensors, budget: float = math.inf) -> None:
        """Runs the reference."""
        self.inputs = inputs
        count = int(min(max(budget / case.blocks, 2), case.length))
        self._tokens = torch.linspace(0, case.length - 1, count, dtype=torch.float64).round().long()
        rows = _widened({"q": inputs["q"][:, self._tokens], "centroids": inputs["centroids"]})
        tables = [
            block_topk(  # Each query is a row of its own, at its position.
                q[:, None],
                centroids.expand(count, -1, -1),
                block_size=case.block_size,
                distance_penalty=case.distance_penalty,
                offsets=self._tokens,
                scores=True,
                kernel=ours.REFERENCE,
            )[1][:, 0]
            for q, centroids in zip(rows["q"], rows["centroids"], strict=True)
        ]
        # An index of -1 finds the last column.
        self._scores = torch.nn.functional.pad(torch.stack(tables), (0, 1), value=-math.inf)
        self._best = self._scores.topk(min(case.top_k, case.blocks)).values

    def error(self, result: Tensors) -> float:
        """The largest relative error of any query's chosen blocks' true scores, in their order.

        So two blocks may change places only if their scores agree to rounding.
        """
        least, most = result["output"].aminmax()
        columns = self._scores.shape[2]
        if least < -1 or most >= columns - 1:
            return math.inf
        indices = result["output"][:, self._tokens].cpu()
        ordered = indices.sort().values
        found, eligible = self._scores.gather(2, indices % columns), self._best.isfinite()
        repeats = (ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)
        if repeats.any() or not torch.equal(found.isfinite(), eligible):
            return math.inf
        found, best = found.where(eligible, 0), self._best.where(eligible, 0)
        return float(((found - best).norm(dim=2) / best.norm(dim=2)).max())


class SummaryReference:
    """The right transition ("output") and offset ("state") for one set of inputs."""

    def __init__(self, case: SummaryCase, inputs: Tensors) -> None:
        """Runs the reference."""
        self.inputs = inputs
        self._expected = ours.run_reference(case, _widened(inputs))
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


AnyReference = Reference | SummaryReference | TopkReference


def make_reference(case: Case, inputs: Tensors, budget: float = math.inf) -> AnyReference:
    """The judge of such a case. Call it before anything advances the state in `inputs`."""
    if isinstance(case, SummaryCase):
        return SummaryReference(case, inputs)
    if isinstance(case, TopkCase):
        return TopkReference(case, inputs, budget)
    return Reference(case, inputs, budget)


def _widened(tensors: Tensors) -> Tensors:
    """Quantised codes too, which float64 holds exactly."""
    return {
        name: x.cpu() if name == "cu_seqlens" else x.detach().cpu().double()
        for name, x in tensors.items()
    }


def _joined(parts: Sequence[Tensors], name: str) -> torch.Tensor:
    return torch.cat([torch.atleast_2d(part[name]).flatten(0, -2) for part in parts])
