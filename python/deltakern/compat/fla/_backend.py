"""Offers deltakern to FLA's own functions and layers, through `fla.backends`."""

import importlib
import os
from collections.abc import Callable
from typing import Any

import torch

import deltakern
from deltakern.compat.fla import _conv, _hooks, _rules

Function = Callable[..., Any]
Verdict = tuple[bool, str | None]

# Each of ours has the name of the function that it stands in for.
_ENTRY_POINTS: dict[str, tuple[Function, ...]] = {
    "fla.ops.gated_delta_rule.chunk": (_rules.chunk_gated_delta_rule,),
    "fla.ops.kda.chunk": (_rules.chunk_kda,),
    "fla.ops.kda.fused_recurrent": (_hooks.fused_recurrent_kda_fwd,),
    "fla.ops.gdn2.fused_recurrent": (_hooks.fused_recurrent_gdn2_fwd,),
    "fla.modules.causal_conv1d.ops": (
        _hooks.causal_conv1d_fwd,
        _hooks.causal_conv1d_bwd,
        _conv.causal_conv1d_update,
    ),
    "fla.modules.norm.fused_norm_gate": (_hooks.layer_norm_gated_fwd, _hooks.layer_norm_gated_bwd),
}

_FEW_TOKENS = 64  # Past these, FLA's chunks beat a kernel that goes token by token.

_enabled = False


def _verifier(ours: Function) -> Callable[..., Verdict]:
    def verify(*args: Any, **kwargs: Any) -> Verdict:
        if ours is _hooks.layer_norm_gated_bwd:
            # It follows its forward half, even if the back end was turned off between the two.
            return kwargs.get("rstd") is None, "FLA ran the forward pass"
        if not _enabled:
            return False, "unregistered"
        try:
            with torch.no_grad():
                plan = deltakern.explain(ours, *args, **kwargs)
        except (TypeError, ValueError, RuntimeError) as error:
            return False, str(error)
        if plan.kernel == "cuda_recurrent" and ours.__name__.startswith("chunk_"):
            q = args[0] if args else kwargs["q"]
            return q.shape[1] <= _FEW_TOKENS, f"no chunked kernel takes it: {plan.declined}"
        return True, None

    return verify


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"register_backend: needs {module}.{name} of fla-core 0.6.2: {error}"
        ) from error


def register_backend() -> None:
    """Makes FLA hand its delta rules, convolution and gated RMS norm to deltakern.

    FLA keeps the calls that deltakern declines, and logs why. Calling this twice changes nothing.
    """
    global _enabled
    if os.environ.get("FLA_DISABLE_BACKEND_DISPATCH") == "1":
        raise RuntimeError("register_backend: FLA_DISABLE_BACKEND_DISPATCH=1 turns back ends off")
    register, base = _find("fla.backends", "register"), _find("fla.backends", "BaseBackend")
    pairs = [
        (_find(module, ours.__name__), ours)
        for module, functions in _ENTRY_POINTS.items()
        for ours in functions
    ]
    backend = type("DeltakernBackend", (base,), {"backend_type": "deltakern", "priority": 0})
    for theirs, ours in pairs:
        register(theirs, backend=backend, verifier=_verifier(ours))(ours)
    _enabled = True


def unregister_backend() -> None:
    """Gives FLA its calls back. It cannot forget a back end, so ours declines them all."""
    global _enabled
    _enabled = False
