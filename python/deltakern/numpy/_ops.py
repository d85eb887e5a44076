"""Runs any op on NumPy arrays."""

import numpy as np

from deltakern import _native
from deltakern._signatures import bind


def _to_capsule(array: object) -> object:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"a {type(array).__name__} is not a NumPy array")
    return array.__dlpack__()


def _allocate(_like: object, size: int) -> object:
    return np.empty(size, np.uint8)


_FRAMEWORK = _native.Framework(None, _to_capsule, lambda _device: 0, _allocate, "")


def run(op: str, /, **given: object) -> None:
    """Runs one call. Its results go into the arrays that are given for them."""
    values = bind(op, given)
    for name, value in given.items():
        if isinstance(value, np.ndarray):
            # Any argument may be a result, for all that is known here.
            if not (value.flags.writeable and value.flags.aligned and value.dtype.isnative):
                raise ValueError(
                    f"{op}: {name}: expected a writeable, aligned array in native byte order"
                )
        elif isinstance(value, list | tuple) or hasattr(value, "__dlpack__"):
            raise TypeError(f"{op}: {name}: expected a NumPy array, got {type(value).__name__}")
    _native.OPS[op](_FRAMEWORK, values, None)
