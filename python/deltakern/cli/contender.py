"""What `check` and `bench` need of an implementation, ours or another library's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from deltakern.cli.inputs import Tensors


class DeclinedError(Exception):
    """This implementation does not cover the case. The message says why."""


def output_and_state(result: Any) -> Tensors:
    """Reads the usual result: (output, state or None)."""
    output, state = result
    return {"output": output} if state is None else {"output": output, "state": state}


def output_alone(result: Any) -> Tensors:
    """Reads a result that is one tensor."""
    return {"output": result}


@dataclass(frozen=True)
class Call:
    """An implementation bound to one set of inputs, whose state it may advance.

    Only `run` is timed. Converting the inputs to a library's layout happens before it, and `read`
    converts what `run` returned to deltakern's layout after it.
    """

    run: Callable[[], Any]
    read: Callable[[Any], Tensors] = output_and_state
    kernel: str = ""
    workspace_bytes: int | None = None
    # Brings the state to where a long run has it, before timing. It takes the number of the copy.
    prepare: Callable[[int], None] | None = None
