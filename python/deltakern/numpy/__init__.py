"""The operations on NumPy arrays, on the CPU. It needs no framework."""

from deltakern import _extras

_extras.require(__name__, "numpy", "numpy")

from deltakern._signatures import arguments
from deltakern.numpy._ops import run

__all__ = ["arguments", "run"]
