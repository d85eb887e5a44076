"""The ops' arguments by name, for the front ends that follow the C ABI."""

from collections.abc import Mapping

from deltakern import _native

_DEFAULTS = _native.signatures()
# The C ABI has no such arguments. Torch's and JAX's functions make results by them, or find the
# device.
_INTERNAL = {
    "gated_norm": "sum_dtype",
    "gated_norm_backward": "sum_dtype",
    "mixer_commit": "state",
    "block_centroids_backward": "grad_final_state",
    "block_topk": "top_k",
}


def arguments(op: str) -> dict[str, object]:
    """The op's arguments in order, with their defaults, which are those of the C ABI."""
    if op not in _DEFAULTS:
        raise ValueError(f"op: expected one of {', '.join(_DEFAULTS)}, got {op!r}")
    return {name: value for name, value in _DEFAULTS[op].items() if name != _INTERNAL.get(op)}


def bind(op: str, given: Mapping[str, object]) -> tuple[object, ...]:
    """The values that the extension takes for the op, in order."""
    names = arguments(op)
    for name in given:
        if name not in names:
            raise TypeError(f"{op}: expected an argument among {', '.join(names)}, got {name!r}")
    values = {**_DEFAULTS[op], **given}
    if op == "mixer_commit":
        values["state"] = values["recurrent"]
    return tuple(values.values())
