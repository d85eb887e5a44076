"""Runs any op on NumPy arrays."""

import functools
from types import SimpleNamespace

import numpy as np

from deltakern import _native
from deltakern._signatures import arguments, bind


def _to_capsule(array: object) -> object:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"a {type(array).__name__} is not a NumPy array")
    if array.flags.writeable:
        return array.__dlpack__()
    # NumPy exports no read-only array in this version of DLPack. `run` lets only inputs get here.
    layout = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=array)).__dlpack__()


def _allocate(_like: object, size: int) -> object:
    return np.empty(size, np.uint8)


_FRAMEWORK = _native.Framework(None, _to_capsule, lambda _device: 0, _allocate, "")


@functools.cache
def results_of(op: str) -> list[str]:
    """The arguments that the op may write. They come last, before `kernel`."""
    names = list(arguments(op))
    openers = {"out", "transition", "recurrent", *(f"grad_{name}" for name in names)}
    return names[min(names.index(name) for name in openers.intersection(names)) : -1]


def run(op: str, /, **given: object) -> None:
    """Runs one call. Its results go into the arrays that are given for them."""
    values = bind(op, given)
    for name, value in given.items():
        if isinstance(value, np.ndarray) and not hasattr(value, "mask"):
            if not (value.flags.aligned and value.dtype.isnative):
                raise ValueError(f"{op}: {name}: expected an aligned array in native byte order")
            if not value.flags.writeable and name in results_of(op):
                raise ValueError(f"{op}: {name}: expected a writeable array")
        elif isinstance(value, list | tuple) or hasattr(value, "__dlpack__"):
            raise TypeError(f"{op}: {name}: expected a NumPy array, got {type(value).__name__}")
    _native.OPS[op](_FRAMEWORK, values, None)
