"""What `patch` puts in the models' files, with the signatures that they call.

Layers pass on every keyword of the model's `forward`, so these take any and read the boundaries of
packed sequences from among them.
"""

import importlib
from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor

from deltakern.torch import causal_conv1d, delta_rule, gated_rms_norm
from deltakern.torch._dense_rows import dense_rows
from deltakern.transformers import _packing

_FUSED_ACTIVATIONS = (None, "silu", "swish", "relu")


def rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    rows = query.shape[0]
    boundaries, seq_idx = _packing.given_boundaries(kwargs, query), kwargs.get("seq_idx")
    if boundaries is None and seq_idx is not None and query.shape[1] > 1:
        if _packing.can_read(seq_idx):
            boundaries = _packing.boundaries_of(seq_idx.to(query.device))
            boundaries = None if len(boundaries) == rows + 1 else boundaries
        else:  # The sequences cannot be counted, but a log decay of -inf also clears the state.
            restarts = _packing.restarts_of(seq_idx.to(g.device))[:, : g.shape[1], None]
            g = g.masked_fill(restarts if g.ndim == 3 else restarts[..., None], -inf)
    if boundaries is not None:
        if initial_state is not None:
            raise ValueError(
                "past_key_values: expected none with packed sequences, as a cache keeps the "
                "convolution's history for only one sequence in each row"
            )
        query, key, value, g, beta = (x.flatten(0, 1)[None] for x in (query, key, value, g, beta))
    if initial_state is not None and torch.is_grad_enabled():
        initial_state = initial_state.clone()  # The cache overwrites it before the backward pass.
    # Never in place: a cache that can roll back keeps the states that it passed in.
    o, state = delta_rule(
        dense_rows(query),
        dense_rows(key),
        dense_rows(value),
        dense_rows(g) if g.ndim == 4 else g,
        beta,
        normalize_qk=bool(use_qk_l2norm_in_kernel),
        cu_seqlens=boundaries,
        initial_state=initial_state,
        final_state=bool(output_final_state),
    )
    return o if boundaries is None else o.view(rows, -1, *o.shape[2:]), state


def chunked_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    return rule(query, key, value, g, beta, *args, **kwargs)


def _finish(y: Tensor, activation: str | None) -> Tensor:
    """[B, D, T] from [B, T, D], with the activation if the kernel did not have it."""
    if activation not in _FUSED_ACTIVATIONS:
        y = importlib.import_module("transformers.activations").ACT2FN[activation](y)
    return y.transpose(1, 2)


def convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Tensor:
    """The result's memory is channel-last, which is how the rule reads q, k and v out of it."""
    x = dense_rows(hidden_states.transpose(1, 2))
    rows, tokens, _ = x.shape
    # A cache puts its history, or zeros up to its size, before the tokens that boundaries count.
    seq_idx, boundaries = kwargs.get("seq_idx"), None
    if seq_idx is not None:
        seq_idx = seq_idx.to(x.device)
        if seq_idx.shape[1] < tokens:
            history = seq_idx[:, :1].expand(-1, tokens - seq_idx.shape[1])
            seq_idx = torch.cat([history, seq_idx], dim=1)
    elif (boundaries := _packing.given_boundaries(kwargs, x)) is not None:
        if tokens <= max(weight.shape[1], (weight.shape[1] - 1) * dilation) and rows == 1:
            boundaries = boundaries + (tokens - boundaries[-1])
        if rows > 1 or dilation > 1:
            seq_idx, boundaries = _packing.ids_of(boundaries, rows, tokens), None
    fused = activation if activation in _FUSED_ACTIVATIONS else None
    if dilation == 1:
        y, _ = causal_conv1d(
            x,
            weight,
            bias,
            activation=fused,
            cu_seqlens=boundaries,
            seq_idx=seq_idx,
            final_state=False,
        )
        return _finish(y, activation)
    # A dilated convolution is a plain one over each of the interleaved phases.
    y = torch.empty_like(x)
    for phase in range(dilation):
        y[:, phase::dilation], _ = causal_conv1d(
            x[:, phase::dilation],
            weight,
            bias,
            activation=fused,
            seq_idx=None if seq_idx is None else seq_idx[:, phase::dilation],
            final_state=False,
        )
    return _finish(y, activation)


def convolve_cached(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **kwargs: Any,
) -> Tensor:
    y, _ = causal_conv1d(
        hidden_states.transpose(1, 2),
        weight,
        bias,
        activation=activation if activation in _FUSED_ACTIVATIONS else None,
        initial_state=conv_state,
        final_state=conv_state,
    )
    return _finish(y, activation)


def gated_norm(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The `forward` of a model's gated norm."""

    def forward(self: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
        ours = hidden_states.is_cuda or hidden_states.is_cpu
        if not ours or self.activation not in ("silu", "swish", "sigmoid"):
            return original(self, hidden_states, gate)
        return gated_rms_norm(
            dense_rows(hidden_states),
            dense_rows(gate),
            self.weight,
            eps=self.variance_epsilon,
            activation=self.activation,
        )

    return forward
