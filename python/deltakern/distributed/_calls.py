"""What the ops do before any rank waits for another's data."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from deltakern.distributed._layout import Layout
from deltakern.distributed._plan import SequencePlan
from deltakern.torch._dtensor import is_dtensor

Arguments = Mapping[str, Any]
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def uncompiled(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`torch.compiler.disable`, without importing the compiler for those who never use it."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if torch.compiler.is_compiling():
            result: _Result = torch.compiler.disable(function)(*args, **kwargs)
            return result
        return function(*args, **kwargs)

    return call


def begin(
    op: str,
    plan: SequencePlan,
    tokens: Arguments,
    others: Arguments,
    rehearse: Callable[[Layout], object],
) -> Layout:
    """Checks a call. `tokens` are its [B, T, ...] arguments, and `rehearse` raises as it would."""
    if not isinstance(plan, SequencePlan):
        raise TypeError(f"{op}: plan: expected a SequencePlan, got {type(plan).__name__}")
    layout = plan._layout
    first_name, first = next(iter(tokens.items()))

    def inspect() -> dict[str, object]:
        _check_against_plan(op, layout, first_name, first, others)
        with torch.no_grad():
            rehearse(layout)
        device = first.device.type
        return {
            "plan": layout.fingerprint,
            "device": device,
            "autocast": torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            **{name: _describe(value, per_token=True) for name, value in tokens.items()},
            **{name: _describe(value, per_token=False) for name, value in others.items()},
        }

    if plan._check:
        layout.transport.agree(op, inspect)
    else:
        inspect()
    layout.transport.connect(first.device)
    return layout


def _check_against_plan(
    op: str, layout: Layout, name: str, first: object, others: Arguments
) -> None:
    if not isinstance(first, Tensor) or is_dtensor(first):
        raise TypeError(f"{op}: {name}: expected this rank's tensor, got {type(first).__name__}")
    if first.ndim < 2 or first.shape[1] != layout.tokens:
        raise ValueError(
            f"{op}: {name}: expected the plan's {layout.tokens} tokens, "
            f"got shape {list(first.shape)}"
        )
    if not layout.transport.carries(first.device):
        raise ValueError(
            f"{op}: {name}: expected a device that the group serves, got {first.device}"
        )
    if not isinstance(final := others["final_state"], bool):
        raise TypeError(f"{op}: final_state: expected True or False, got {type(final).__name__}")
    if (state := others["initial_state"]) is None:
        return
    if not isinstance(state, Tensor):
        raise TypeError(f"{op}: initial_state: expected a tensor, got {type(state).__name__}")
    if state.shape[:1] != (count := layout.count(len(first)),):
        raise ValueError(
            f"{op}: initial_state: expected a row for each of the {count} sequences of all ranks, "
            f"got shape {list(state.shape)}"
        )


def _describe(value: object, *, per_token: bool) -> object:
    if not isinstance(value, Tensor):
        return value
    sizes = ("T" if per_token and axis == 1 else str(n) for axis, n in enumerate(value.shape))
    gradient = " that needs a gradient" if value.requires_grad and torch.is_grad_enabled() else ""
    return f"{value.dtype} [{', '.join(sizes)}]{gradient}"
