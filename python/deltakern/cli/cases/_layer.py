"""The cases of a whole layer, and of its parts beside the delta rule."""

from dataclasses import dataclass
from typing import ClassVar

from deltakern.cli.cases._delta import MixerCase
from deltakern.cli.cases._passes import ELEMENT_BYTES, Passes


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
