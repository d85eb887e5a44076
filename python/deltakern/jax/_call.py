"""A call as JAX's transformations see it: all that is static, with its arrays by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax import Array

if TYPE_CHECKING:
    from deltakern.jax._operation import Operation

PLAIN = "plain"  # The `kernel` that asks for the form written in JAX.
OLD = "old_"  # Before a result's name: the input whose memory it takes, if that has no other role.
GRAD = "grad_"


class Outline(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


Arrays = dict[str, Array]
Options = Mapping[str, Any]
Outlines = Mapping[str, Outline]
# Runs an op of the library on arrays and options, and returns the results that are outlined.
Runner = Callable[[str, Arrays, Options, Outlines], Arrays]


def outline(array: Any) -> Outline:
    return Outline(tuple(array.shape), array.dtype)


def wide_dtype(array: Array) -> np.dtype[Any]:
    return np.dtype(np.float64 if array.dtype == np.float64 else np.float32)


class Choice(NamedTuple):
    """What picks the kernel. The process's settings count as they were when it was traced."""

    kernel: str | None
    backward_kernel: str | None
    backend: str
    invariant: bool


@dataclass(frozen=True)
class Call:
    """A backward call also has `grad_<result>` inputs, and its results are `grad_<input>`."""

    operation: "Operation"
    inputs: tuple[str, ...]
    # With each value's type, as True and 1 are equal but only one of them may be valid.
    typed_options: tuple[tuple[str, Any, type], ...]
    results: tuple[tuple[str, Outline], ...]
    replaces: tuple[tuple[str, str], ...]  # A result, and the input whose memory it takes.
    choice: Choice
    backward: bool = False

    @property
    def options(self) -> Options:
        return {name: value for name, value, _ in self.typed_options}

    def named(self, values: Any) -> dict[str, Any]:
        return dict(zip(self.inputs, values, strict=True))

    def __repr__(self) -> str:
        return self.operation.name + ("_backward" if self.backward else "")
