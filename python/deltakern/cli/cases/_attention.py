"""The cases of linear attention and the block index."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from deltakern.cli.cases._passes import ELEMENT_BYTES, Passes


@dataclass(frozen=True)
class AttentionCase(Passes):
    """One call of linear attention, in one of three forms.

    "gla" has a log decay per token, and "retention" a constant one per head. "dragon" is the Dragon
    Hatchling's: q is the key, all heads share v and lie outside the tokens, the decay is a plain
    multiplier per head, and a token reads, writes and then decays.
    """

    op: ClassVar[str] = "linear_attention"

    form: Literal["gla", "retention", "dragon"]
    lengths: tuple[int, ...]  # Equal, unless packed.
    heads: int
    dtype: str
    key_size: int = 128
    value_size: int = 128
    packed: bool = False
    resumes: bool = False  # Starts from a state and returns the next. Otherwise it has neither.

    @property
    def constants(self) -> tuple[str, ...]:
        """The floating inputs that get no gradient."""
        return ("g",) if self.form == "retention" else ()

    @property
    def moved_bytes(self) -> int:
        """Every input read once and every output written once, but for a decay per head."""
        tokens, element = sum(self.lengths), ELEMENT_BYTES[self.dtype]
        keys, values = (tokens * self.heads * n * element for n in (self.key_size, self.value_size))
        state = 4 * self.resumes * len(self.lengths) * self.heads * self.key_size * self.value_size
        inputs = {
            "gla": 2 * keys + values + 4 * tokens * self.heads,
            "retention": 2 * keys + values,
            "dragon": keys + values // self.heads,
        }[self.form]
        return self._bytes(inputs + state, values + state)

    @property
    def flops(self) -> int:
        """The fewer of the recurrence's and, without a state, the causal T x T form's."""
        recurrent = 4 * sum(self.lengths) * self.key_size * self.value_size
        masked = sum(n * n for n in self.lengths) * (self.key_size + self.value_size)
        return self._flops(self.heads * (recurrent if self.resumes else min(recurrent, masked)))

    def __str__(self) -> str:
        """A short description."""
        lengths = self.lengths
        shape = "+".join(map(str, lengths)) if self.packed else f"{len(lengths)}x{lengths[0]}"
        return self._described(
            f"{self.form} {shape}",
            f"{self.heads} heads of {self.key_size}x{self.value_size}",
            self.dtype,
            packed=self.packed,
            resuming=self.resumes,
        )


@dataclass(frozen=True)
class _BlocksCase(Passes):
    batch: int
    length: int
    dtype: str
    size: int = 64
    block_size: int = 64

    @property
    def blocks(self) -> int:
        """Of one row."""
        return -(-self.length // self.block_size)

    def _rows_bytes(self, rows: int) -> int:
        return self.batch * rows * self.size * ELEMENT_BYTES[self.dtype]

    def _title(self, what: str) -> str:
        shape = f"{self.batch}x{self.length}x{self.size}"
        return self._described(f"{what} of {shape}, blocks of {self.block_size}", self.dtype)


@dataclass(frozen=True)
class CentroidsCase(_BlocksCase):
    """The centroids of whole sequences, with no state."""

    op: ClassVar[str] = "block_centroids"

    @property
    def moved_bytes(self) -> int:
        """Every input read once and every output written once."""
        return self._bytes(self._rows_bytes(self.length), self._rows_bytes(self.blocks))

    @property
    def flops(self) -> int:
        """A sum and a maximum."""
        return self._flops(2 * self.batch * self.length * self.size)

    def __str__(self) -> str:
        """A short description."""
        return self._title("centroids")


@dataclass(frozen=True)
class TopkCase(_BlocksCase):
    """The choice of blocks for whole sequences, with no scores returned. It never trains."""

    op: ClassVar[str] = "block_topk"
    distance_penalty: ClassVar[float] = 0.5

    top_k: int = 32

    @property
    def moved_bytes(self) -> int:
        """Every input read once and every output written once."""
        indices = 8 * self.batch * self.length * min(self.top_k, self.blocks)
        return self._rows_bytes(self.length + self.blocks) + indices

    @property
    def flops(self) -> int:
        """The products with the eligible half of the centroids."""
        return self.batch * self.length * self.blocks * self.size

    def __str__(self) -> str:
        """A short description."""
        return self._title(f"top {self.top_k}")


@dataclass(frozen=True)
class SuperpositionCase(Passes):
    """Three streams, mixed by logits that all heads share."""

    op: ClassVar[str] = "superposition"

    batch: int
    heads: int
    length: int
    dtype: str
    size: int = 128

    @property
    def moved_bytes(self) -> int:
        """Every input read once and every output written once."""
        column = self.batch * self.length * ELEMENT_BYTES[self.dtype]
        stream = self.heads * self.size * column
        return self._bytes(3 * (stream + column), stream)

    @property
    def flops(self) -> int:
        """Three multiply-adds an output."""
        return self._flops(6 * self.batch * self.heads * self.length * self.size)

    def __str__(self) -> str:
        """A short description."""
        shape = f"{self.batch}x{self.heads}x{self.length}x{self.size}"
        return self._described(f"superposition of {shape}", self.dtype)
