"""The ops' arguments by name, for the front ends that follow the C ABI."""

from collections.abc import Mapping

from deltakern import _native

_DEFAULTS = _native.signatures()


def arguments(op: str) -> dict[str, object]:
    """The op's arguments in order, with their defaults, which are those of the C ABI."""
    if op not in _DEFAULTS:
        raise ValueError(f"op: expected one of {', '.join(_DEFAULTS)}, got {op!r}")
    return dict(_DEFAULTS[op])


def bind(op: str, given: Mapping[str, object]) -> tuple[object, ...]:
    """The values of all the op's arguments, in order."""
    values = arguments(op)
    for name in given:
        if name not in values:
            raise TypeError(f"{op}: expected an argument among {', '.join(values)}, got {name!r}")
    return tuple({**values, **given}.values())
