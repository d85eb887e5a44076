"""Runs the linear-attention layers of transformers' models on deltakern.

Each model's file binds its kernels as module globals and looks them up at every call, so
replacing them reaches models that are built already.
"""

import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

from deltakern.transformers import _replacements

__all__ = ["MODELS", "patch", "unpatch"]

Function = Callable[..., Any]

_CONV: dict[str, Function] = {
    "causal_conv1d_fn": _replacements.convolve,
    "causal_conv1d_update": _replacements.convolve_cached,
}
_GDN: dict[str, Function] = _CONV | {
    "torch_chunk_gated_delta_rule": _replacements.chunked_rule,
    "torch_recurrent_gated_delta_rule": _replacements.rule,
}
_KDA: dict[str, Function] = _CONV | {
    "chunk_kimi_delta_attention": _replacements.chunked_rule,
    "recurrent_kimi_delta_attention": _replacements.rule,
}
_GLOBALS = {
    "qwen3_5": _GDN,
    "qwen3_5_moe": _GDN,
    "qwen3_next": _GDN,
    "olmo_hybrid": _GDN,
    "qwen4_exp": _GDN,
    "kimi_linear": _KDA,
    "mamba2": _CONV,
    "lfm2": _CONV,
}

MODELS = tuple(_GLOBALS)

_originals: dict[str, dict[str, Function]] = {}


def _chosen(models: tuple[str, ...]) -> tuple[str, ...]:
    for model in models:
        if model not in MODELS:
            raise ValueError(f"models: expected names among {', '.join(MODELS)}, got {model!r}")
    return models or MODELS


def _load(model: str) -> ModuleType:
    return importlib.import_module(f"transformers.models.{model}.modeling_{model}")


def _on_our_devices(ours: Function, theirs: Function) -> Function:
    def replacement(first: Any, *args: Any, **kwargs: Any) -> Any:
        return (ours if first.is_cuda or first.is_cpu else theirs)(first, *args, **kwargs)

    return replacement


def patch(*models: str) -> tuple[str, ...]:
    """Replaces the kernels of these `MODELS`, or of all that transformers has.

    Returns the names of the models that are patched now. Patching twice changes nothing.
    """
    modules = {
        model: _load(model)
        for model in _chosen(models)
        if models or importlib.util.find_spec(f"transformers.models.{model}") is not None
    }
    for model, module in modules.items():
        for name in _GLOBALS[model]:
            if not hasattr(module, name):
                version = importlib.import_module("transformers").__version__
                raise RuntimeError(
                    f"cannot patch {model}: transformers {version} has no {name} in "
                    f"{module.__name__}. deltakern is tested with 5.17 and 5.27."
                )
    for model, module in modules.items():
        if model not in _originals:
            _originals[model] = {name: getattr(module, name) for name in _GLOBALS[model]}
            for name, ours in _GLOBALS[model].items():
                setattr(module, name, _on_our_devices(ours, _originals[model][name]))
    return tuple(model for model in MODELS if model in _originals)


def unpatch(*models: str) -> None:
    """Gives these `MODELS`, or all, their own kernels back."""
    for model in _chosen(models):
        for name, original in _originals.pop(model, {}).items():
            setattr(_load(model), name, original)
