"""Process-wide settings. Each setter acts at once; in a `with` it is undone at the end."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Generic, TypeVar

from deltakern import _native

Value = TypeVar("Value")


@dataclass(frozen=True)
class Backend:
    name: str
    available: bool
    active: bool  # Available, and allowed by the request.
    reason: str  # Why it is unavailable, or what it runs on.


@dataclass(frozen=True)
class Status:
    requested: str
    backends: dict[str, Backend]
    unavailable_kernels: dict[str, str]  # "op.kernel": why it cannot run here, or was disabled.


class Request(Generic[Value]):
    """Remembers what was asked for, as the library only tells what came of it."""

    def __init__(self, apply: Callable[[Value | None], None]) -> None:
        self._apply = apply
        self._value: Value | None = None

    def _store(self, value: Value | None) -> None:
        self._apply(value)
        self._value = value

    def set(self, value: Value | None) -> AbstractContextManager[object]:
        return _change(self._store, self._value, value)


def _change(
    apply: Callable[[Value], None], old: Value, new: Value
) -> AbstractContextManager[object]:
    apply(new)
    undo = ExitStack()
    undo.callback(apply, old)
    return undo


def _check_type(name: str, value: object, kind: type, *, optional: bool = False) -> None:
    if not isinstance(value, kind) and not (optional and value is None):
        expected = kind.__name__ + (" or None" if optional else "")
        raise TypeError(f"{name}: expected {expected}, got {value!r}")


_backend = Request[str](
    lambda name: _native.reset_backend() if name is None else _native.set_backend(name)
)
_strict = Request[bool](lambda strict: _native.set_strict(-1 if strict is None else int(strict)))
_threads = Request[int](lambda threads: _native.set_num_threads(threads or 0))


def status() -> Status:
    """The requested back end, and what each one can do on this machine."""
    return Status(
        _native.get_backend(),
        {row[0]: Backend(*row) for row in _native.backends()},
        {f"{op}.{name}": why for op, name, _, why, *_ in _native.kernels() if why is not None},
    )


def use_backend(name: str | None) -> AbstractContextManager[object]:
    """Requests "auto", "reference", "cpu", "cuda" or "webgpu". None: DELTAKERN_BACKEND decides."""
    _check_type("name", name, str, optional=True)
    return _backend.set(name)


def set_strict(strict: bool | None) -> AbstractContextManager[object]:
    """Raises FallbackError in place of each FallbackWarning. None: DELTAKERN_STRICT decides."""
    _check_type("strict", strict, bool, optional=True)
    return _strict.set(strict)


def get_strict() -> bool:
    return _native.get_strict()


def set_invariant(invariant: bool) -> AbstractContextManager[object]:
    """Makes a sequence's bits independent of the rest of its batch and of where calls are split."""
    _check_type("invariant", invariant, bool)
    return _change(_native.set_invariant, get_invariant(), invariant)


def get_invariant() -> bool:
    return _native.get_invariant()


def set_profiling(enabled: bool) -> AbstractContextManager[object]:
    """Turns on NVTX ranges and the counters that `kernels` reports."""
    _check_type("enabled", enabled, bool)
    return _change(_native.set_profiling, get_profiling(), enabled)


def get_profiling() -> bool:
    return _native.get_profiling()


def set_num_threads(threads: int | None) -> AbstractContextManager[object]:
    """Runs CPU kernels on this many threads of deltakern's own. None: on the framework's."""
    _check_type("threads", threads, int, optional=True)
    return _threads.set(threads)


def get_num_threads() -> int:
    """The size of deltakern's own pool."""
    return _native.get_num_threads()
