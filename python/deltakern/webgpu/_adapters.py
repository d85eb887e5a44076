"""Lists and chooses adapters, and submits their work."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from deltakern import _native
from deltakern._settings import Request

_KINDS = ("discrete", "integrated", "other", "software")


@dataclass(frozen=True)
class Adapter:
    """dk_webgpu_adapter_info. The last three count from when the adapter was opened."""

    name: str
    api: str
    kind: str
    subgroups: bool
    f16: bool
    buffer_bytes: int
    binding_bytes: int
    bindings: int
    pipelines: int
    dispatches: int
    submissions: int


_choice = Request[str](
    lambda name: (
        _native.webgpu_reset_adapter() if name is None else _native.webgpu_set_adapter(name)
    )
)


def adapters() -> list[Adapter]:
    """In the order of their indices. Raises RuntimeError, with the reason, if there is none."""
    rows = _native.webgpu_adapters()
    return [Adapter(name, api, _KINDS[kind], *rest) for name, api, kind, *rest in rows]


def adapter() -> int:
    """The index of the adapter that takes new arrays and layers, and host tensors."""
    return _native.webgpu_get_adapter()


def use_adapter(choice: int | str | None) -> AbstractContextManager[object]:
    """Chooses by index, part of a name, or "auto". None: DELTAKERN_WEBGPU_ADAPTER decides."""
    return _choice.set(None if choice is None else str(choice))


def flush() -> None:
    """Submits the chosen adapter's gathered calls now."""
    _native.webgpu_flush(adapter(), False)


def synchronize() -> None:
    """Waits until the chosen adapter has run every call."""
    _native.webgpu_flush(adapter(), True)
