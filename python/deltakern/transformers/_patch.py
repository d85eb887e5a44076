"""Which functions of which models are replaced, and putting them back.

Each model's file binds its kernels as module globals and looks them up at every call, so
replacing them, and the methods of its classes, reaches models that are built already.
"""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

from deltakern.transformers import _layer, _packing, _replacements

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


class _Family(NamedTuple):
    kernels: dict[str, Function]
    text_model: str  # The class that runs the layers.
    norm: str | None = None  # Mamba-2 gates before it normalises, which is another op.
    layer: str | None = None  # A class whose projections are laid out as the mixer takes them.


def _like_qwen3_5(prefix: str, text_model: str) -> _Family:
    return _Family(_GDN, text_model, f"{prefix}RMSNormGated", f"{prefix}GatedDeltaNet")


_FAMILIES = {
    "qwen3_5": _like_qwen3_5("Qwen3_5", "Qwen3_5TextModel"),
    "qwen3_5_moe": _like_qwen3_5("Qwen3_5Moe", "Qwen3_5MoeTextModel"),
    "qwen3_next": _Family(_GDN, "Qwen3NextModel", "Qwen3NextRMSNormGated"),
    "olmo_hybrid": _Family(_GDN, "OlmoHybridModel", "OlmoHybridRMSNormGated"),
    "qwen4": _like_qwen3_5("Qwen4Text", "Qwen4TextModel"),
    "qwen4_moe": _like_qwen3_5("Qwen4MoeText", "Qwen4MoeTextModel"),
    "qwen4_exp": _like_qwen3_5("Qwen4ExpText", "Qwen4ExpTextModel"),
    "kimi_linear": _Family(_KDA, "KimiLinearModel", "KimiLinearRMSNormGated"),
    "mamba2": _Family(_CONV, "Mamba2Model"),
    "lfm2": _Family(_CONV, "Lfm2Model"),
    "lfm3": _Family(_CONV, "Lfm3Model"),
}

MODELS = tuple(_FAMILIES)

# A module or class, and the name of a function in it.
_Place = tuple[Any, str]

# None where a class had only inherited the method.
_originals: dict[str, dict[_Place, Function | None]] = {}


def _chosen(models: tuple[str, ...]) -> tuple[str, ...]:
    for model in models:
        if model not in MODELS:
            raise ValueError(f"models: expected names among {', '.join(MODELS)}, got {model!r}")
    return models or MODELS


def _exists(model: str) -> bool:
    return importlib.util.find_spec(f"transformers.models.{model}") is not None


def _lacking(model: str, what: str) -> RuntimeError:
    version = importlib.import_module("transformers").__version__
    return RuntimeError(
        f"cannot patch {model}: transformers {version} has no {what}. "
        "deltakern is tested with 5.17 and 5.27."
    )


def _on_our_devices(ours: Function, theirs: Function) -> Function:
    def replacement(first: Any, *args: Any, **kwargs: Any) -> Any:
        return (ours if first.is_cuda or first.is_cpu else theirs)(first, *args, **kwargs)

    return replacement


def _replacements_for(model: str) -> dict[_Place, Function]:
    if not _exists(model):
        raise _lacking(model, "such model")
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")

    def find(name: str) -> Any:
        if not hasattr(module, name):
            raise _lacking(model, f"{name} in {module.__name__}")
        return getattr(module, name)

    kernels, text_model, norm, layer = _FAMILIES[model]
    found: dict[_Place, Function] = {
        (module, name): _on_our_devices(ours, find(name)) for name, ours in kernels.items()
    }
    found[find(text_model), "__call__"] = _packing.sharing_boundaries(find(text_model))
    if norm is not None:
        found[find(norm), "forward"] = _replacements.gated_norm(find(norm).forward)
        if layer is not None:
            found[find(layer), "forward"] = _layer.fused(find(layer).forward, find(norm))
    return found


def patch(*models: str) -> tuple[str, ...]:
    """Replaces the kernels of these `MODELS`, or of all that transformers has.

    Returns the names of the models that are patched now. Patching twice changes nothing.
    """
    pending = {
        model: _replacements_for(model)
        for model in _chosen(models)
        if model not in _originals and (models or _exists(model))
    }
    for model, replacements in pending.items():
        _originals[model] = {(owner, name): vars(owner).get(name) for owner, name in replacements}
        for (owner, name), ours in replacements.items():
            setattr(owner, name, ours)
    return tuple(model for model in MODELS if model in _originals)


def unpatch(*models: str) -> None:
    """Gives these `MODELS`, or all, their own kernels back."""
    for model in _chosen(models):
        for (owner, name), original in _originals.pop(model, {}).items():
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
