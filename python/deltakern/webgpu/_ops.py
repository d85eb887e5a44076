"""Runs any op on resident arrays."""

from operator import attrgetter

from deltakern import _native
from deltakern._signatures import bind
from deltakern.webgpu._array import Array, zeros

# An adapter runs its calls in order, so they can all use one workspace.
_workspaces: dict[int, Array] = {}


def _workspace(like: Array, size: int) -> Array:
    kept = _workspaces.get(like.adapter)
    if kept is None or kept.nbytes < size:
        kept = _workspaces[like.adapter] = zeros([size // 4 + 1], adapter=like.adapter)
    return kept


_FRAMEWORK = _native.Framework(None, attrgetter("_view"), lambda _device: 0, _workspace, "")


def run(op: str, /, **given: object) -> None:
    """Gathers one call for the GPU. Its results go into the arrays that are given for them."""
    values = bind(op, given)
    for name, value in given.items():
        if hasattr(value, "__dlpack__"):
            raise TypeError(f"{op}: {name}: expected a webgpu.Array, got {type(value).__name__}")
    try:
        _native.OPS[op](_FRAMEWORK, values, "webgpu")
    except RuntimeError:
        _workspaces.clear()  # They may have gone with a lost device.
        raise
