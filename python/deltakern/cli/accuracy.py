"""Compares a result with the float64 reference, whole or on a slice."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch

from deltakern.cli import ours
from deltakern.cli.cases import Case, ConvCase, DeltaRuleCase, SummaryCase
from deltakern.cli.inputs import Tensors

LIMITS = {"float32": 1e-5, "bfloat16": 5e-3, "float16": 1e-3}

# Picks, from a whole result, the part that one call of the reference computed.
_Picker = Callable[[Tensors], Tensors]


class Reference:
    """The right result for one set of inputs.

    Sequences, heads, value columns and convolution channels are all independent, so a slice of the
    inputs gives exactly that slice of the result. `budget` is about how many outputs to compute.
    """

    def __init__(self, case: Case, inputs: Tensors, budget: float = math.inf) -> None:
        """Runs the reference. Call it before anything advances the state in `inputs`."""
        if isinstance(case, ConvCase):
            parts = [_conv_part(case, inputs, budget)]
        else:
            sequences, heads, columns = _choose_slice(case, budget)
            parts = [_rule_part(case, inputs, n, heads, columns) for n in sequences]
        self._case = case
        self._pickers = [picker for picker, _ in parts]
        self._expected = [_widened(ours.run_reference(case, part)) for _, part in parts]

    def error(self, result: Tensors) -> float:
        """The larger of the output's and the state's ‖result - reference‖ / ‖reference‖."""
        if not all(bound.isfinite() for x in result.values() for bound in x.aminmax()):
            return math.inf
        picked = [_widened(picker(result)) for picker in self._pickers]
        errors = []
        for name in self._expected[0]:
            got = torch.cat([part[name] for part in picked], dim=1)
            expected = torch.cat([part[name] for part in self._expected], dim=1)
            if isinstance(self._case, ConvCase) and name == "state":
                expected = expected[..., -got.shape[-1] :]  # Some libraries keep a column fewer.
            errors.append(float((got - expected).norm() / expected.norm()))
        return max(errors)


class SummaryReference:
    """The right transition ("output") and offset ("state") for one set of inputs."""

    def __init__(self, case: SummaryCase, inputs: Tensors) -> None:
        """Runs the reference."""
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
    return {name: x.cpu().double() for name, x in tensors.items()}


def _every(size: int, excess: float) -> slice:
    """About one in `excess` of `size`. An odd step meets every lane of a vector or a tile."""
    return slice(None, None, min(math.ceil(excess), size // 2) | 1)


def _choose_slice(case: DeltaRuleCase, budget: float) -> tuple[Sequence[int], list[int], slice]:
    """Gives up sequences first, then heads, then value columns."""
    lengths = case.lengths
    sequences: Sequence[int] = range(len(lengths))
    heads = list(range(case.value_heads))

    def excess() -> float:
        tokens = sum(lengths[n] + 32 for n in sequences)  # Moving a state costs a few dozen tokens.
        return tokens * len(heads) * case.value_size / budget

    if excess() > 1:
        sequences = sorted({0, lengths.index(max(lengths)), len(lengths) - 1})
    if excess() > 1:
        heads = sorted({heads[0], heads[-1]})
    return sequences, heads, _every(case.value_size, excess())


def _rule_part(
    case: DeltaRuleCase, inputs: Tensors, n: int, heads: list[int], columns: slice
) -> tuple[_Picker, Tensors]:
    start = [0, *itertools.accumulate(case.lengths)][n]
    key_heads = [head // (case.value_heads // case.key_heads) for head in heads]

    def tokens(x: torch.Tensor) -> torch.Tensor:
        return x[:, start : start + case.lengths[n]] if case.packed else x[n : n + 1]

    def state(x: torch.Tensor) -> torch.Tensor:
        return x[n : n + 1, heads][..., columns]

    def values(x: torch.Tensor) -> torch.Tensor:
        return tokens(x)[:, :, heads][..., columns]

    def picker(result: Tensors) -> Tensors:
        return {"output": values(result["output"]), "state": state(result["state"])}

    part = {}
    for name, x in inputs.items():
        if name in {"q", "k"}:
            part[name] = tokens(x)[:, :, key_heads]
        elif name in {"v", "write"}:
            part[name] = values(x)
        elif name == "initial_state":
            part[name] = state(x)
        elif name != "cu_seqlens":
            part[name] = tokens(x)[:, :, heads]
    return picker, _widened(part)


def _conv_part(case: ConvCase, inputs: Tensors, budget: float) -> tuple[_Picker, Tensors]:
    channels = _every(case.channels, case.batch * case.length * case.channels / budget)

    def picker(tensors: Tensors) -> Tensors:
        axes = {"x": 2, "output": 2, "weight": 0, "initial_state": 1, "state": 1}
        return {name: x[(*[slice(None)] * axes[name], channels)] for name, x in tensors.items()}

    return picker, _widened(picker(inputs))
