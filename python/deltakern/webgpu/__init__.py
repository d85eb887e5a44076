"""The operations on arrays that stay on a WebGPU adapter. It needs NumPy, and no framework."""

from deltakern import _extras

_extras.require(__name__, "webgpu", "numpy")

from deltakern._signatures import arguments
from deltakern.webgpu._adapters import (
    Adapter,
    adapter,
    adapters,
    flush,
    synchronize,
    use_adapter,
)
from deltakern.webgpu._array import Array, array, zeros
from deltakern.webgpu._layer import GatedDeltaLayer, State
from deltakern.webgpu._ops import run

__all__ = [
    "Adapter",
    "Array",
    "GatedDeltaLayer",
    "State",
    "adapter",
    "adapters",
    "arguments",
    "array",
    "flush",
    "run",
    "synchronize",
    "use_adapter",
    "zeros",
]
