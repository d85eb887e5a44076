"""Which devices both deltakern and torch can use."""

import contextlib

import deltakern
from deltakern import _native
from deltakern.cli.errors import UsageError


def built() -> list[str]:
    """The devices that deltakern can use, the fastest last. It does not import torch."""
    return ["cpu", "cuda"] if deltakern.status().backends["cuda"].available else ["cpu"]


def usable() -> list[str]:
    """Those of `built` that torch can use too."""
    import torch

    return [device for device in built() if device == "cpu" or torch.cuda.is_available()]


def start_webgpu() -> None:
    """Looks for adapters, so that the status shows them or why there are none."""
    with contextlib.suppress(RuntimeError):
        _native.webgpu_adapters()


def why_no_webgpu() -> str | None:
    """Why host tensors have no WebGPU adapter to run on, if they have none."""
    try:
        _native.webgpu_get_adapter()
    except (RuntimeError, ValueError) as error:
        return str(error).partition(": ")[2]
    return None


def choose(requested: str | None) -> str:
    """The requested device, or else the fastest."""
    if requested is None:
        return usable()[-1]
    if requested not in built():
        reason = deltakern.status().backends[requested].reason
        raise UsageError(f"{requested} is unavailable: {reason}")
    if requested not in usable():
        raise UsageError(f"{requested} is unavailable: this build of torch cannot use it")
    return requested
