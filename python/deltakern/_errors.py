"""Exceptions and warnings. The extension looks some of them up here by name."""

import re
import sys
import warnings
from collections.abc import Mapping
from types import FrameType

# What a refused call raises.
REFUSALS = (ValueError, TypeError, RuntimeError)


class UnsupportedError(RuntimeError):
    """A valid call that the requested kernel or back end cannot take."""


class LaunchError(RuntimeError):
    """A kernel could not start. No state has been advanced."""


class FallbackError(RuntimeError):
    """Strict mode forbade a much slower kernel."""


class FallbackWarning(RuntimeWarning):
    """A call ran on a much slower kernel than it might have."""


class Planned(BaseException):
    """Ends a call under `explain`, with (op, kernel, workspace bytes, declined) as its `args`."""


def refuse_new_pool(op: str) -> None:
    raise ValueError(
        f"{op}: final_state: expected the pool to write or False beside slots, got True"
    )


def warn_fallback(message: str) -> None:
    """Warns at the nearest caller outside this package and autograd."""
    level = 1
    frame: FrameType | None = sys._getframe()
    inside = ("deltakern.", "torch.autograd.")
    while frame is not None and frame.f_globals.get("__name__", "").startswith(inside):
        frame = frame.f_back
        level += 1
    warnings.warn(message, FallbackWarning, stacklevel=level)


def respell(error: BaseException, names: Mapping[str, str]) -> None:
    """Replaces the names in an error's message with those that the caller knows."""
    if len(error.args) != 1 or not isinstance(error.args[0], str):
        return
    # A quoted word is a value, not a name.
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    message = re.sub(rf"(?<![\w.'])({pattern})(?![\w'])", lambda m: names[m[1]], error.args[0])
    error.args = (message,)
