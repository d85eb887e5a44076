"""Refuses a result that cannot fit. Linux would grant it, and kill the process as it is written."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

_SURELY_FITS = 1 << 26  # Bytes. Asking the system would outcost a small call.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def new_or_refuse(subject: str, size: int, like: Tensor, make: Callable[[], Tensor]) -> Tensor:
    """What `make` allocates, which takes `size` bytes on the device of `like`."""
    has_memory = type(like) in (Tensor, torch.nn.Parameter) and not like.is_meta
    if is_dynamo_compiling() or not has_memory:
        return make()
    if size <= _SURELY_FITS or size <= (_host_room() if like.is_cpu else sys.maxsize):
        # The host's allocator has no exception of its own.
        with contextlib.suppress(RuntimeError if like.is_cpu else torch.OutOfMemoryError):
            return make()
    raise MemoryError(
        f"{subject}: expected a size that fits in the free memory of {like.device}, "
        f"got {size / 2**30:,.1f} GiB ({size} bytes)"
    )


def _host_room() -> int:
    limits = [sys.maxsize]
    with contextlib.suppress(OSError, KeyError):
        lines = Path("/proc/meminfo").read_text(encoding="ascii").splitlines()
        kibibytes = {name: int(value) for name, value, *_ in map(str.split, lines)}
        limits.append(1024 * (kibibytes["MemAvailable:"] + kibibytes["SwapFree:"]))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
            limits.append(int(Path(path).read_text(encoding="ascii")))
    return min(limits)
