"""The cases of the delta rule and of the mixer around it."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from deltakern.cli.cases._passes import ELEMENT_BYTES, Passes

Rule = Literal["gdn", "kda", "gdn2"]


@dataclass(frozen=True)
class DeltaRuleCase(Passes):
    """One call of the delta rule. It always returns an fp32 final state."""

    op: ClassVar[str] = "delta_rule"

    rule: Rule
    lengths: tuple[int, ...]  # Equal, unless packed.
    key_heads: int
    value_heads: int
    dtype: str
    key_size: int = 128
    value_size: int = 128
    normalize: bool = False  # In the kernel. Otherwise q and k arrive normalised.
    packed: bool = False
    resumes: bool = False  # Starts from a state, which a contender may advance in place.

    @property
    def tokens(self) -> int:
        """Tokens of all sequences together."""
        return sum(self.lengths)

    @property
    def is_step(self) -> bool:
        """Whether this is one token of decode."""
        return self.resumes and max(self.lengths) == 1

    @property
    def moved_bytes(self) -> int:
        """Every input read once and every output written once."""
        element = ELEMENT_BYTES[self.dtype]
        key, value = self.key_size, self.value_size
        gates = {
            "gdn": 4 + element,
            "kda": (key + 1) * element,
            "gdn2": (2 * key + value) * element,
        }[self.rule]
        keys = 2 * self.tokens * self.key_heads * key * element
        values = self.tokens * self.value_heads * value * element
        state = 4 * len(self.lengths) * self.value_heads * key * value
        inputs = keys + values + self.tokens * self.value_heads * gates
        if self.resumes:
            return self._bytes(inputs + state, values + state)
        return self._bytes(inputs, values) + state  # This state has no gradient.

    @property
    def flops(self) -> int:
        """Two reads of the state and one update, a multiply-add an element each."""
        return self._flops(6 * self.tokens * self.value_heads * self.key_size * self.value_size)

    def __str__(self) -> str:
        """A short description."""
        lengths = self.lengths
        if len(set(lengths)) == 1:
            shape = f"{len(lengths)}x{lengths[0]}"
        elif len(lengths) <= 4:
            shape = "+".join(map(str, lengths))
        else:
            shape = f"{len(lengths)} sequences of {min(lengths)} to {max(lengths)}"
        return self._described(
            f"{self.rule} {shape}",
            f"{self.key_heads}/{self.value_heads} heads of {self.key_size}x{self.value_size}",
            self.dtype,
            packed=self.packed,
            normalising=self.normalize,
            resuming=self.resumes,
        )


@dataclass(frozen=True)
class SummaryCase(DeltaRuleCase):
    """The segment summary of such a call. It does not resume."""

    op: ClassVar[str] = "delta_rule_summary"


@dataclass(frozen=True)
class MixerCase(DeltaRuleCase):
    """The mixer around such a call, of GDN or KDA. It advances both states, and never trains."""

    op: ClassVar[str] = "mixer"
    width: ClassVar[int] = 4  # Of the convolution and of its history.

    normalize: bool = True
    resumes: bool = True
    journal: int = 0  # Its length.

    @property
    def channels(self) -> int:
        """Of q, k and v together."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def period(self) -> int:
        """The states are written once in this many calls."""
        return max(self.journal // max(self.lengths), 1)

    @property
    def moved_bytes(self) -> int:
        """Every input read once and every output written once, but for the journal."""
        element, heads = ELEMENT_BYTES[self.dtype], self.value_heads
        decays = heads * (self.key_size if self.rule == "kda" else 1)
        token = (self.channels + 2 * heads * self.value_size + decays + heads) * element
        taps = self.channels * self.width * element
        weights = taps + self.value_size * element + 4 * (heads + decays)
        states = len(self.lengths) * (4 * heads * self.key_size * self.value_size + taps)
        return self.tokens * token + weights + states + states // self.period

    def __str__(self) -> str:
        """A short description."""
        rule = super().__str__().removesuffix(", normalising, resuming")
        return f"mixer of {rule}" + f", journal of {self.journal}" * bool(self.journal)


@dataclass(frozen=True)
class CommitCase(MixerCase):
    """The commit of the journal that such a call leaves."""

    op: ClassVar[str] = "mixer_commit"
