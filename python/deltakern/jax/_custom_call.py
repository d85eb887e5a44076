"""The library's ops as XLA custom calls. bindings/xla/handler.h describes their attributes."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from deltakern import _native
from deltakern._errors import REFUSALS, respell
from deltakern.jax._call import OLD, Arrays, Choice, Options, Outline, Outlines, outline

_TARGET = "deltakern"
_MOST_AXES = 6
_SCALARS: dict[type, Any] = {float: np.float64, int: np.int64}  # An int32 would name an array.

for _platform, _handler in _native.XLA_HANDLERS.items():
    jax.ffi.register_ffi_target(_TARGET, _handler, {"cuda": "CUDA"}.get(_platform, _platform))


@functools.cache
def why_unavailable(platform: str) -> str | None:
    if platform not in ("cpu", "cuda"):
        return "the library has kernels only for cpu and cuda"
    if platform not in _native.XLA_HANDLERS:
        return "deltakern was built without jaxlib"
    return next(
        (why for name, ok, _, why in _native.backends() if name == platform and not ok), None
    )


def settings(op: str, choice: Choice) -> dict[str, Any]:
    # A named kernel overrides the process's back end, as in every front end.
    chosen = {"backend": choice.backend} if choice.kernel is None else {"kernel": choice.kernel}
    return {"op": op, "invariant": choice.invariant, **chosen}


def rehearse(
    platform: str,
    inputs: Outlines,
    options: Options,
    results: Outlines,
    replaces: Mapping[str, str],
    spellings: Mapping[str, str],
) -> tuple[str, int, str]:
    """Raises what the call would, but for the values of its indices. `options` has `settings`.

    Returns the kernel, its workspace's bytes, and why the kernels above it declined.
    """
    aliases = {result: source for result, source in replaces.items() if source != OLD + result}
    arrays = {name: like for name, like in inputs.items() if not name.startswith(OLD)}
    arrays |= {name: like for name, like in results.items() if name not in aliases}
    device = -1 if platform == "cpu" else jax.local_devices(backend=platform)[0].local_hardware_id
    try:
        described = {name: _describe(options["op"], name, like) for name, like in arrays.items()}
        return _native.rehearse({**described, **options}, aliases, device)
    except REFUSALS as error:
        slots = "read_slots" if "read_slots" in inputs else "write_slots"
        respell(error, {**spellings, "slots:": f"{slots}:"})
        raise


def _describe(op: str, name: str, like: Outline) -> tuple[int, ...]:
    dtype = _native.DTYPES.get(str(like.dtype))
    if dtype is None:
        raise TypeError(
            f"{op}: {name}: expected one of {', '.join(_native.DTYPES)}, got {like.dtype}"
        )
    if len(like.shape) > _MOST_AXES:
        raise ValueError(f"{op}: {name}: expected fewer axes, got {len(like.shape)}")
    return (dtype, *like.shape)


def custom_call(
    platform: str,
    inputs: Arrays,
    options: Options,
    results: Outlines,
    replaces: Mapping[str, str],
    spellings: Mapping[str, str],
) -> Arrays:
    outlines = {name: outline(array) for name, array in inputs.items()}
    _, workspace, _ = rehearse(platform, outlines, options, results, replaces, spellings)
    buffers = dict(results)
    if platform == "cuda" and workspace:
        size = workspace + _native.WORKSPACE_ALIGNMENT
        buffers["workspace"] = Outline((size,), np.dtype(np.uint8))
    attributes = {name: _SCALARS.get(type(x), type(x))(x) for name, x in options.items()}
    for position, name in enumerate([*inputs, *buffers]):
        if not name.startswith(OLD):
            attributes[name] = np.int32(position)
    aliases = {
        list(inputs).index(source): list(buffers).index(result)
        for result, source in replaces.items()
    }
    shapes = [jax.ShapeDtypeStruct(*like) for like in buffers.values()]
    made = jax.ffi.ffi_call(_TARGET, shapes, input_output_aliases=aliases)(
        *inputs.values(), **attributes
    )
    return dict(zip(results, made, strict=False))
