"""Kernels for linear-recurrent attention.

This module chooses and reports what runs, and imports no framework. The operations are in
`deltakern.torch`, `deltakern.jax`, `deltakern.numpy`, `deltakern.webgpu`, `deltakern.compat` and
`deltakern.transformers`.
"""

from deltakern import _native, _wgpu_library
from deltakern._errors import FallbackError, FallbackWarning, LaunchError, UnsupportedError
from deltakern._kernels import (
    Kernel,
    Plan,
    explain,
    kernels,
    register_kernel,
    reset_counters,
    reset_fallbacks,
    unregister_kernel,
)
from deltakern._settings import (
    Backend,
    Status,
    get_invariant,
    get_num_threads,
    get_profiling,
    get_strict,
    set_invariant,
    set_num_threads,
    set_profiling,
    set_strict,
    status,
    use_backend,
)

_wgpu_library.announce()

__version__ = _native.version()

# The bits that a GPU kernel sets in a call's `error_flag`.
BAD_LENGTHS = _native.BAD_LENGTHS
BAD_SLOT = _native.BAD_SLOT

__all__ = [
    "BAD_LENGTHS",
    "BAD_SLOT",
    "Backend",
    "FallbackError",
    "FallbackWarning",
    "Kernel",
    "LaunchError",
    "Plan",
    "Status",
    "UnsupportedError",
    "__version__",
    "explain",
    "get_invariant",
    "get_num_threads",
    "get_profiling",
    "get_strict",
    "kernels",
    "register_kernel",
    "reset_counters",
    "reset_fallbacks",
    "set_invariant",
    "set_num_threads",
    "set_profiling",
    "set_strict",
    "status",
    "unregister_kernel",
    "use_backend",
]
