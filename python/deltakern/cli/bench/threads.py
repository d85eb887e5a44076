"""Pins the CPU contenders' threads."""

import os
import sys

# Read on import: once OpenMP has pinned the main thread, it shows one core only.
CORES = (
    sorted(os.sched_getaffinity(0))
    if hasattr(os, "sched_getaffinity")
    else list(range(os.cpu_count() or 1))
)


def pin_threads() -> bool:
    """Asks OpenMP to pin, which it hears only before torch loads. Returns whether it will."""
    if "torch" not in sys.modules:
        os.environ.setdefault("OMP_PROC_BIND", "true")
    return threads_pinned()


def threads_pinned() -> bool:
    """Whether OpenMP has been asked to pin."""
    return os.environ.get("OMP_PROC_BIND", "false").lower() != "false"
