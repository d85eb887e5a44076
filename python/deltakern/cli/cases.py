"""The problems that `check` and `bench` pose, as plain data."""

from dataclasses import dataclass
from typing import ClassVar, Literal

Rule = Literal["gdn", "kda", "gdn2"]

ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}

# The log decay is -strength * softplus(normal).
DECAYS = {"mild": 0.1, "zero": 0.0, "strong": 10.0}


@dataclass(frozen=True)
class DeltaRuleCase:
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
        token = 2 * element * (self.key_heads * key + self.value_heads * value)
        state = 4 * len(self.lengths) * self.value_heads * key * value
        return self.tokens * (token + self.value_heads * gates) + state * (2 if self.resumes else 1)

    @property
    def flops(self) -> int:
        """Two reads of the state and one update, a multiply-add an element each."""
        return 6 * self.tokens * self.value_heads * self.key_size * self.value_size

    def __str__(self) -> str:
        """A short description."""
        lengths = self.lengths
        if len(set(lengths)) == 1:
            shape = f"{len(lengths)}x{lengths[0]}"
        elif len(lengths) <= 4:
            shape = "+".join(map(str, lengths))
        else:
            shape = f"{len(lengths)} sequences of {min(lengths)} to {max(lengths)}"
        flags = {"packed": self.packed, "normalising": self.normalize, "resuming": self.resumes}
        return ", ".join(
            [
                f"{self.rule} {shape}",
                f"{self.key_heads}/{self.value_heads} heads of {self.key_size}x{self.value_size}",
                self.dtype,
                *(name for name, on in flags.items() if on),
            ]
        )


@dataclass(frozen=True)
class SummaryCase(DeltaRuleCase):
    """The segment summary of such a call. It does not resume."""

    op: ClassVar[str] = "delta_rule_summary"


@dataclass(frozen=True)
class ConvCase:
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
        columns = 2 * self.batch * (self.length + self.width * self.resumes) + self.width
        return columns * self.channels * ELEMENT_BYTES[self.dtype]

    @property
    def flops(self) -> int:
        """The taps alone."""
        return 2 * self.batch * self.length * self.channels * self.width

    def __str__(self) -> str:
        """A short description."""
        return (
            f"conv {self.batch}x{self.length}, {self.channels} channels, width {self.width}, "
            f"{self.dtype}, channel-{'last' if self.channel_last else 'first'}"
            + ", resuming"
            * self.resumes
        )


Case = DeltaRuleCase | ConvCase
