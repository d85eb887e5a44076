"""The cases of a delta-rule layer and its parts."""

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


@dataclass(frozen=True)
class ConvCase(Passes):
    """One causal convolution with silu and no bias, as the delta-rule models have it."""

    op: ClassVar[str] = "causal_conv"

    batch: int
    length: int
    channels: int
    dtype: str
    width: int = 4
    channel_last: bool = True
    resumes: bool = False  # Starts from a state of `width` columns and returns the next.

    @property
    def is_step(self) -> bool:
        """Whether this is one token of decode."""
        return self.resumes and self.length == 1

    @property
    def moved_bytes(self) -> int:
        """Every input read once and every output written once."""
        columns = self.batch * (self.length + self.width * self.resumes)
        column = self.channels * ELEMENT_BYTES[self.dtype]
        return self._bytes((columns + self.width) * column, columns * column)

    @property
    def flops(self) -> int:
        """The taps alone."""
        return self._flops(2 * self.batch * self.length * self.channels * self.width)

    def __str__(self) -> str:
        """A short description."""
        return self._described(
            f"conv {self.batch}x{self.length}, {self.channels} channels, width {self.width}",
            self.dtype,
            f"channel-{'last' if self.channel_last else 'first'}",
            resuming=self.resumes,
        )


@dataclass(frozen=True)
class NormCase(Passes):
    """One gated RMS norm with a weight and silu."""

    op: ClassVar[str] = "gated_norm"
    eps: ClassVar[float] = 1e-6

    tokens: int
    heads: int
    dtype: str
    size: int = 128

    @property
    def moved_bytes(self) -> int:
        """Every input read once and every output written once."""
        rows, row = self.tokens * self.heads, self.size * ELEMENT_BYTES[self.dtype]
        return self._bytes((2 * rows + 1) * row, rows * row)

    @property
    def flops(self) -> int:
        """The sum of squares and three scalings."""
        return self._flops(5 * self.tokens * self.heads * self.size)

    def __str__(self) -> str:
        """A short description."""
        shape = f"norm of {self.tokens} tokens, {self.heads} heads of {self.size}"
        return self._described(shape, self.dtype)


@dataclass(frozen=True)
class ProjectionCase(Passes):
    """One product with an N x K matrix. It never trains."""

    op: ClassVar[str] = "affine_matmul"
    group_size: ClassVar[int] = 64

    tokens: int
    rows: int
    depth: int
    dtype: str  # Of x, and of the weights or their scales.
    bits: int = 4  # 0: dense
    constant_weights: bool = False

    @property
    def weight_bytes(self) -> int:
        """With scales and biases."""
        element, weights = ELEMENT_BYTES[self.dtype], self.rows * self.depth
        if not self.bits:
            return weights * element
        return weights * self.bits // 8 + 2 * weights // self.group_size * element

    @property
    def moved_bytes(self) -> int:
        """Every input read once and every output written once."""
        token = (self.rows + self.depth) * ELEMENT_BYTES[self.dtype]
        return self.weight_bytes + self.tokens * token

    @property
    def flops(self) -> int:
        """The product alone."""
        return 2 * self.tokens * self.rows * self.depth

    def __str__(self) -> str:
        """A short description."""
        return self._described(
            f"{self.tokens} by {self.rows}x{self.depth}",
            f"{self.bits} bits" if self.bits else "dense",
            self.dtype,
            constant=self.constant_weights,
        )


@dataclass(frozen=True)
class LayerCase(Passes):
    """A GatedDeltaLayer around an unpacked GDN mixer without a journal. It never trains."""

    op: ClassVar[str] = "layer"

    mixer: MixerCase
    hidden_size: int
    bits: int = 4  # 0: dense

    @property
    def dtype(self) -> str:
        """Of x, and of the weights or their scales."""
        return self.mixer.dtype

    @property
    def projections(self) -> dict[str, ProjectionCase]:
        """By their modules' names."""
        mixer, hidden = self.mixer, self.hidden_size
        values = mixer.value_heads * mixer.value_size
        shapes = {
            "in_proj_qkv": (mixer.channels, hidden),
            "in_proj_z": (values, hidden),
            "in_proj_a": (mixer.value_heads, hidden),
            "in_proj_b": (mixer.value_heads, hidden),
            "out_proj": (hidden, values),
        }
        return {
            name: ProjectionCase(mixer.tokens, *shape, self.dtype, self.bits)
            for name, shape in shapes.items()
        }

    @property
    def moved_bytes(self) -> int:
        """Weights, states, x and y. The mixer's own inputs and output need not leave the cache."""
        weights = sum(part.weight_bytes for part in self.projections.values())
        between = sum(part.rows for part in self.projections.values()) - self.hidden_size
        between += self.projections["out_proj"].depth
        token = (2 * self.hidden_size - between) * ELEMENT_BYTES[self.dtype]
        return weights + self.mixer.moved_bytes + self.mixer.tokens * token

    @property
    def flops(self) -> int:
        """The products and the recurrence."""
        return self.mixer.flops + sum(part.flops for part in self.projections.values())

    def __str__(self) -> str:
        """A short description."""
        weights = f"{self.bits} bits" if self.bits else "dense"
        return f"layer of width {self.hidden_size}, {weights}, around the {self.mixer}"
