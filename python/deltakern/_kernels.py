"""The kernel tables: what they hold, which row a call would take, and rows written in Python."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from deltakern import _native
from deltakern._errors import LaunchError, Planned


@dataclass(frozen=True)
class Kernel:
    op: str
    name: str
    backend: str
    unavailable: str | None  # Why this machine cannot run it, or why it was disabled.
    launches: int  # Counted while profiling is on.
    dispatch_ns: int  # Host time inside those calls.


@dataclass(frozen=True)
class Plan:
    op: str
    kernel: str
    workspace_bytes: int
    declined: dict[str, str]  # Why each kernel that ranks higher was passed over.


def kernels(op: str | None = None) -> list[Kernel]:
    """The kernels of one op or of all, each op's best first."""
    rows = [Kernel(*row) for row in _native.kernels()]
    ops = dict.fromkeys(row.op for row in rows)
    if op is not None and op not in ops:
        raise ValueError(f"op: expected one of {', '.join(ops)}, got {op!r}")
    return [row for row in rows if op in (None, row.op)]


def reset_counters() -> None:
    """Zeroes every kernel's `launches` and `dispatch_ns`."""
    _native.reset_counters()


def reset_fallbacks() -> None:
    """Enables the kernels that failed to launch, and lets each warning be given again."""
    _native.reset_fallbacks()


def explain(function: Callable[..., object], /, *args: object, **kwargs: object) -> Plan:
    """The kernel that `function(*args, **kwargs)` would run first. It stops before that kernel.

    `explain(loss.backward, retain_graph=True)` gives the first kernel of a backward pass.
    """
    # Only this thread's calls stop, and autograd has other threads for GPUs.
    torch = sys.modules.get("torch")
    was_explaining = _native.set_explaining(True)
    try:
        with torch.autograd.set_multithreading_enabled(False) if torch else nullcontext():
            function(*args, **kwargs)
    except Planned as planned:
        op, kernel, workspace_bytes, declined = planned.args
        lines = (line.partition(": ") for line in declined.splitlines())
        return Plan(op, kernel, workspace_bytes, {name: reason for name, _, reason in lines})
    finally:
        _native.set_explaining(was_explaining)
    raise ValueError(f"function: expected one that calls a deltakern op, got {function!r}")


def register_kernel(
    op: str,
    name: str,
    run: Callable[[dict[str, Any]], object],
    *,
    backend: str,
    supports: Callable[[dict[str, Any]], str | None] | None = None,
) -> None:
    """Puts a Python function at the top of the table of an op that `kernels` lists.

    Both functions get the validated arguments in a dict, under the names of `deltakern.torch`.
    `supports` returns None to accept the call, or the reason not to. `run` fills `out` and
    `final_state`, where they are not None, or the op's other results, such as `grad_q`. If it
    raises LaunchError, which promises that it wrote no state, it is disabled and the next kernel
    runs. Any other exception goes to the caller.
    """
    if not callable(run):
        raise TypeError(f"run: expected a function, got {run!r}")
    if supports is not None and not callable(supports):
        raise TypeError(f"supports: expected a function or None, got {supports!r}")

    def objection(arguments: dict[str, Any]) -> str | None:
        reason = None if supports is None else supports(arguments)
        if reason is not None and not isinstance(reason, str):
            raise TypeError(f"supports: expected it to return None or a reason, got {reason!r}")
        return reason

    def launch(arguments: dict[str, Any]) -> str | None:
        try:
            run(arguments)
        except LaunchError as error:
            return str(error)
        return None

    _native.register_kernel(op, name, backend, objection, launch)


def unregister_kernel(op: str, name: str) -> None:
    """Removes a kernel that `register_kernel` added."""
    _native.unregister_kernel(op, name)
