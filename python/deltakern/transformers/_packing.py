"""Finds the boundaries of packed sequences, in whichever form a model was given them."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Keywords = dict[str, Any]

# A name of our own, since attention layers get the same keywords and act on `cu_seq_lens_q`.
_FOUND = "deltakern_cu_seqlens"


def can_read(tensor: Tensor) -> bool:
    """Whether the host may look at values, which neither compiler nor CUDA graph allows."""
    if torch.compiler.is_compiling():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def given_boundaries(kwargs: Keywords, tokens: Tensor) -> Tensor | None:
    """`cu_seqlens` for the rows of `tokens` laid end to end, if they part more than the rows."""
    for name in ("cu_seqlens", "cu_seq_lens_q", _FOUND):
        boundaries: Tensor | None = kwargs.get(name)
        if boundaries is not None:
            return boundaries.to(tokens.device) if len(boundaries) > len(tokens) + 1 else None
    return None


def restarts_of(seq_idx: Tensor) -> Tensor:
    """[B, T]: whether a token begins a sequence other than its row's first."""
    return torch.diff(seq_idx, prepend=seq_idx[:, :1]) != 0


def boundaries_of(seq_idx: Tensor) -> Tensor:
    """`cu_seqlens` for the rows laid end to end. It waits for the device."""
    starts = restarts_of(seq_idx)
    starts[:, 0] = True
    return torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten().int()


def ids_of(boundaries: Tensor, rows: int, length: int) -> Tensor:
    """`seq_idx`, [rows, length]."""
    places = torch.arange(rows * length, device=boundaries.device, dtype=boundaries.dtype)
    return torch.bucketize(places, boundaries[1:], out_int32=True, right=True).view(rows, length)


def _ids_of_positions(arguments: Keywords, tokens: Tensor) -> Tensor | None:
    positions, mask = arguments.get("position_ids"), arguments.get("attention_mask")
    # Three rows are an image's axes, which repeat their values. A fourth, the first, counts tokens.
    if positions is None or (positions.ndim == 3 and len(positions) == 3):
        return None
    positions = positions[0] if positions.ndim == 3 else positions
    length = tokens.shape[1]
    restarts = (torch.diff(positions.to(tokens.device)) <= 0).expand(len(tokens), length - 1)
    if isinstance(mask, Tensor) and mask.ndim == 2:
        real = mask[:, -length:].to(tokens.device, torch.bool)
        restarts = restarts & real[:, 1:] & real[:, :-1]  # The positions of padding mean nothing.
    elif mask is not None and any(
        arguments.get(name) is not None for name in ("cache", "cache_params", "past_key_values")
    ):
        return None  # `generate` has expanded its mask, so padding cannot be told from packing.
    return torch.nn.functional.pad(restarts, (1, 0)).cumsum(1, dtype=torch.int32)


def _missing_forms(arguments: Keywords) -> Keywords:
    """Layers see no `position_ids`, and some see only `seq_idx`."""
    tokens = arguments.get("input_ids")
    tokens = arguments.get("inputs_embeds") if tokens is None else tokens
    if tokens is None or not (tokens.is_cuda or tokens.is_cpu) or tokens.shape[1] < 2:
        return {}
    seq_idx = arguments.get("seq_idx")
    if (boundaries := given_boundaries(arguments, tokens)) is not None:
        return {"seq_idx": ids_of(boundaries, *tokens.shape[:2])} if seq_idx is None else {}
    if seq_idx is None and (seq_idx := _ids_of_positions(arguments, tokens)) is None:
        return {}
    if not can_read(seq_idx):
        return {"seq_idx": seq_idx}
    boundaries = boundaries_of(seq_idx)
    if len(boundaries) > len(tokens) + 1:
        return {"seq_idx": seq_idx, _FOUND: boundaries}
    return {} if arguments.get("seq_idx") is None else {"seq_idx": None}


def sharing_boundaries(model_class: type[torch.nn.Module]) -> Callable[..., Any]:
    """A `__call__` for a text model that hands its layers the boundaries in both forms.

    Not `forward`: accelerate's hooks hold on to the one that a model had when it was loaded.
    """
    original = model_class.__call__
    names = tuple(inspect.signature(model_class.forward).parameters)[1:]

    def call(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        return original(self, *args, **{**kwargs, **_missing_forms(arguments)})

    return call
