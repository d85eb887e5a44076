"""Parts of a large case that are small enough for the reference.

Sequences, heads, value columns, a convolution's channels and a norm's tokens are all independent,
so a slice of the inputs gives exactly that slice of the result. Some gradients are sums across the
slice's edge. They are the slice's own once the results beyond that edge have zero gradients.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from deltakern.cli.cases import (
    AttentionCase,
    Case,
    CentroidsCase,
    ConvCase,
    DeltaRuleCase,
    MixerCase,
    NormCase,
    ProjectionCase,
    SuperpositionCase,
)
from deltakern.cli.inputs import GRADIENT, Tensors


def _every(size: int, excess: float) -> slice:
    """About one in `excess` of `size`. An odd step meets every lane of a vector or a tile."""
    return slice(None, None, min(math.ceil(excess), size // 2) | 1)


def _only(x: Tensor, *index: slice) -> Tensor:
    kept = torch.zeros_like(x)
    kept[index] = x[index]
    return kept


def _tokens_of(case: DeltaRuleCase, x: Tensor, n: int) -> Tensor:
    start = [0, *itertools.accumulate(case.lengths)][n]
    return x[:, start : start + case.lengths[n]] if case.packed else x[n : n + 1]


class _RuleSlice:
    """Gives up sequences first, then heads, then value columns."""

    def __init__(self, case: DeltaRuleCase, budget: float) -> None:
        self._case = case
        self._sequences: Sequence[int] = range(len(case.lengths))
        self._heads = list(range(case.value_heads))

        def excess() -> float:
            # Moving a state costs a few dozen tokens.
            tokens = sum(case.lengths[n] + 32 for n in self._sequences)
            return tokens * len(self._heads) * case.value_size / budget

        if excess() > 1:
            longest = case.lengths.index(max(case.lengths))
            self._sequences = sorted({0, longest, len(case.lengths) - 1})
        if excess() > 1:
            self._heads = sorted({0, case.value_heads - 1})
        self._columns = _every(case.value_size, excess())
        self._group = case.value_heads // case.key_heads
        self._key_heads = sorted({head // self._group for head in self._heads})

    def isolate(self, inputs: Tensors) -> Tensors:
        """Gradients of q, k and the gates sum over columns, and the first two over a group."""
        others = set(range(self._case.value_heads)) - set(self._heads)
        siblings = [head for head in others if head // self._group in self._key_heads]
        isolated = dict(inputs)
        for name, head_axis in ((f"{GRADIENT}output", 2), (f"{GRADIENT}state", 1)):
            if name in inputs:
                isolated[name] = _only(inputs[name], *[slice(None)] * 3, self._columns)
                isolated[name].transpose(0, head_axis)[siblings] = 0
        return isolated

    def pick(self, tensors: Tensors) -> list[Tensors]:
        """Each chosen sequence on its own."""
        return [
            {name: self._part(name, x, n) for name, x in tensors.items() if name != "cu_seqlens"}
            for n in self._sequences
        ]

    def _part(self, name: str, x: Tensor, n: int) -> Tensor:
        name = name.removeprefix(GRADIENT)
        if name.endswith("state"):
            return x[n : n + 1, self._heads][..., self._columns]
        x = _tokens_of(self._case, x, n)
        x = x[:, :, self._key_heads if name in {"q", "k"} else self._heads]
        return x[..., self._columns] if name in {"v", "write", "output"} else x


class _MixerSlice(_RuleSlice):
    """Keeps every value column, as the norm joins them, and whole groups of heads."""

    def __init__(self, case: MixerCase, budget: float) -> None:
        super().__init__(case, budget)
        groups = torch.arange(case.value_heads).view(case.key_heads, -1)
        self._heads = groups[self._key_heads].flatten().tolist()
        keys = case.key_heads * case.key_size
        q, k, v = torch.arange(case.channels).tensor_split([keys, 2 * keys])
        parts = (x.view(case.key_heads, -1)[self._key_heads].flatten() for x in (q, k, v))
        self._channels = torch.cat([*parts])

    def _part(self, name: str, x: Tensor, n: int) -> Tensor:
        if name.endswith(("state", "history")):
            return x[n : n + 1][:, self._heads if name.endswith("state") else self._channels]
        if name in {"A_log", "dt_bias"}:
            return x[self._heads]
        if name.endswith("weight"):
            return x[self._channels] if name == "conv_weight" else x
        return _tokens_of(self._case, x, n)[:, :, self._channels if name == "qkv" else self._heads]


class _ConvSlice:
    def __init__(self, case: ConvCase, budget: float) -> None:
        self._channels = _every(case.channels, case.batch * case.length * case.channels / budget)

    def isolate(self, inputs: Tensors) -> Tensors:
        """No gradient sums over channels."""
        return inputs

    def pick(self, tensors: Tensors) -> list[Tensors]:
        axes = {"x": 2, "output": 2, "weight": 0, "initial_state": 1, "state": 1}
        return [
            {
                name: x[(*[slice(None)] * axes[name.removeprefix(GRADIENT)], self._channels)]
                for name, x in tensors.items()
            }
        ]


class _NormSlice:
    def __init__(self, case: NormCase, budget: float) -> None:
        self._tokens = _every(case.tokens, case.tokens * case.heads * case.size / budget)

    def isolate(self, inputs: Tensors) -> Tensors:
        """The weight's gradient sums over tokens."""
        return {
            name: _only(x, slice(None), self._tokens) if name.startswith(GRADIENT) else x
            for name, x in inputs.items()
        }

    def pick(self, tensors: Tensors) -> list[Tensors]:
        return [{name: x if x.ndim == 1 else x[:, self._tokens] for name, x in tensors.items()}]


class _Whole:
    """Keeps everything, as a layer must: its projections join all of its channels."""

    def isolate(self, inputs: Tensors) -> Tensors:
        """No gradient sums across the slice's edge."""
        return inputs

    def pick(self, tensors: Tensors) -> list[Tensors]:
        return [tensors]


class _ProjectionSlice(_Whole):
    def __init__(self, case: ProjectionCase, budget: float) -> None:
        # An output costs about as much as one of the rule's for every 256 columns.
        excess = math.sqrt(case.tokens * case.rows * max(case.depth / 256, 1) / budget)
        self._tokens, self._rows = _every(case.tokens, excess), _every(case.rows, excess)

    def pick(self, tensors: Tensors) -> list[Tensors]:
        indices = {"x": (self._tokens,), "output": (self._tokens, self._rows)}
        return [{name: x[indices.get(name, (self._rows,))] for name, x in tensors.items()}]


class _AttentionSlice(_Whole):
    """Gives up rows first, then heads, then value columns. Packed sequences stay together."""

    def __init__(self, case: AttentionCase, budget: float) -> None:
        self._shares_value = case.form == "dragon"
        rows, tokens = len(case.lengths), case.lengths[0]
        if case.packed:
            rows, tokens = 1, sum(case.lengths)
        # An output costs about as much as one of the rule's for every 32 key channels.
        excess = rows * tokens * case.heads * case.value_size * case.key_size / 32 / budget
        self._rows = slice(rows - 1, None) if excess > 1 and rows > 1 else slice(None)
        excess /= rows
        self._heads = slice(None, None, max(case.heads - 1, 1) if excess > 1 else 1)
        excess *= len(range(case.heads)[self._heads]) / case.heads
        self._columns = _every(case.value_size, excess)

    def isolate(self, inputs: Tensors) -> Tensors:
        """A decay's gradient sums over rows, a shared v's over heads, and most over columns."""
        names = {f"{GRADIENT}output", f"{GRADIENT}state"}
        return {n: _only(x, *self._index(n, x)) if n in names else x for n, x in inputs.items()}

    def pick(self, tensors: Tensors) -> list[Tensors]:
        return [{name: x[self._index(name, x)] for name, x in tensors.items()}]

    def _index(self, name: str, x: Tensor) -> tuple[slice, ...]:
        name, whole = name.removeprefix(GRADIENT), slice(None)
        if x.ndim == 1:
            return (whole if name == "cu_seqlens" else self._heads,)
        if name.endswith("state"):
            return self._rows, self._heads, whole, self._columns
        heads = whole if name == "v" and self._shares_value else self._heads
        return (self._rows, whole, heads, self._columns)[: 4 if name in {"v", "output"} else 3]


class _CentroidsSlice(_Whole):
    def __init__(self, case: CentroidsCase, budget: float) -> None:
        self._rows = slice(None, None, max(case.batch - 1, 1))
        self._channels = _every(case.size, min(case.batch, 2) * case.length * case.size / budget)

    def pick(self, tensors: Tensors) -> list[Tensors]:
        return [{name: x[self._rows, :, self._channels] for name, x in tensors.items()}]


class _SuperpositionSlice(_Whole):
    def __init__(self, case: SuperpositionCase, budget: float) -> None:
        outputs = case.batch * case.heads * case.length * case.size
        self._tokens = _every(case.length, outputs / budget)

    def pick(self, tensors: Tensors) -> list[Tensors]:
        return [{name: x[..., self._tokens, :] for name, x in tensors.items()}]


def choose_slice(case: Case, budget: float) -> _RuleSlice | _ConvSlice | _NormSlice | _Whole:
    """A slice with about `budget` outputs."""
    if isinstance(case, AttentionCase):
        return _AttentionSlice(case, budget)
    if isinstance(case, CentroidsCase):
        return _CentroidsSlice(case, budget)
    if isinstance(case, SuperpositionCase):
        return _SuperpositionSlice(case, budget)
    if isinstance(case, ConvCase):
        return _ConvSlice(case, budget)
    if isinstance(case, ProjectionCase):
        return _ProjectionSlice(case, budget)
    if isinstance(case, MixerCase):
        return _MixerSlice(case, budget)
    if isinstance(case, NormCase):
        return _NormSlice(case, budget)
    return _RuleSlice(case, budget) if isinstance(case, DeltaRuleCase) else _Whole()
