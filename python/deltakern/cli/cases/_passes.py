"""What the cases of all ops share."""

from dataclasses import dataclass, field
from typing import ClassVar

ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}

# The log decay is -strength * softplus(normal).
DECAYS = {"mild": 0.1, "zero": 0.0, "strong": 10.0}


@dataclass(frozen=True)
class Passes:
    """A forward pass, and perhaps its backward pass."""

    op: ClassVar[str]

    trains: bool = field(default=False, kw_only=True)  # A backward pass follows the forward.

    @property
    def judged_op(self) -> str:
        """The op whose kernels are asked for by name."""
        return f"{self.op}_backward" if self.trains else self.op

    @property
    def constants(self) -> tuple[str, ...]:
        """The floating inputs that get no gradient."""
        return ()

    def _bytes(self, inputs: int, outputs: int) -> int:
        """A backward pass reads the inputs and the outputs' gradients, and writes the inputs'."""
        return 3 * inputs + 2 * outputs if self.trains else inputs + outputs

    def _flops(self, forward: int) -> int:
        """Each product has two gradients."""
        return 3 * forward if self.trains else forward

    def _described(self, *parts: str, **flags: bool) -> str:
        flags["training"] = self.trains
        return ", ".join([*parts, *(name for name, on in flags.items() if on)])
