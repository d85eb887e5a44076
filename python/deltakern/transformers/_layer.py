"""Runs a whole Gated DeltaNet layer of Qwen3.5's form through the mixer, for inference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deltakern.torch import MixerState, gated_delta_mixer
from deltakern.transformers import _packing


def fused(original: Callable[..., Tensor], norm_class: Any) -> Callable[..., Tensor]:
    """The `forward` of such a layer. What the mixer cannot stand in for goes to `original`."""

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        given = {**dict(zip(("cache", "attention_mask"), args, strict=False)), **kwargs}
        cache = given.get("cache", given.get("cache_params"))
        if (
            torch.is_grad_enabled()
            or not (hidden_states.is_cuda or hidden_states.is_cpu)
            or given.get("seq_idx") is not None
            or _packing.given_boundaries(given, hidden_states) is not None
            or not _is_plain(self, norm_class)
            or not (cache is None or _is_plain_cache(cache, self.layer_idx))
        ):
            return original(self, hidden_states, *args, **kwargs)
        if (mask := given.get("attention_mask")) is not None:
            hidden_states = (hidden_states * mask.unsqueeze(2)).to(hidden_states.dtype)
        output: Tensor = self.out_proj(_mix(self, hidden_states, cache).flatten(2))
        return output

    return forward


def _is_plain(layer: Any, norm_class: Any) -> bool:
    """The mixer reads the weights of the convolution and the norm, and calls neither module."""
    norm = layer.norm
    return (
        type(norm) is norm_class
        and not (norm._forward_hooks or norm._forward_pre_hooks)
        and not (hasattr(norm, "_hf_hook") or hasattr(layer.conv1d, "_hf_hook"))
        and layer.activation in ("silu", "swish")
        and norm.activation in ("silu", "swish", "sigmoid")
    )


def _is_plain_cache(cache: Any, index: int) -> bool:
    """Whether it holds only the newest states, and wants no more than to have them advanced."""
    layers = getattr(cache, "layers", ())
    return (
        index < len(layers)
        and type(layers[index]).__name__ == "LinearAttentionLayer"
        and not layers[index].record_past
        and not getattr(cache, "offloading", False)
    )


def _mix(layer: Any, hidden: Tensor, cache: Any) -> Tensor:
    batch, tokens, _ = hidden.shape
    qkv = layer.in_proj_qkv(hidden)
    entry = None if cache is None else cache.layers[layer.layer_idx]
    resumes = entry is not None and entry.has_previous_state[0]
    state = None
    if entry is not None and resumes:
        state = MixerState(entry.recurrent_states[0], entry.conv_states[0], offset=None)
    elif entry is not None:
        shape = (batch, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)
        recurrent = qkv.new_zeros(shape, dtype=torch.promote_types(qkv.dtype, torch.float32))
        history = qkv.new_zeros(batch, qkv.shape[2], layer.conv_kernel_size)
        state = MixerState(recurrent, history, offset=None)
    conv, norm = layer.conv1d, layer.norm
    y = gated_delta_mixer(
        qkv,
        layer.in_proj_z(hidden).unflatten(2, (-1, layer.head_v_dim)),
        layer.in_proj_a(hidden),
        layer.in_proj_b(hidden),
        conv.weight.squeeze(1),
        layer.A_log,
        layer.dt_bias,
        norm.weight,
        key_heads=layer.num_k_heads,
        eps=norm.variance_epsilon,
        state=state,
        conv_bias=conv.bias,
        norm_gate="sigmoid" if norm.activation == "sigmoid" else "silu",
    )
    if resumes:
        if (count := getattr(entry, "cumulative_length_linear", None)) is not None:
            count.add_(tokens)
    elif state is not None:  # The cache makes its own tensors, and counts the tokens.
        cache.update_conv_state(qkv.mT, layer.layer_idx, conv_kernel_size=layer.conv_kernel_size)
        cache.update_recurrent_state(state.recurrent, layer.layer_idx)
    return y
