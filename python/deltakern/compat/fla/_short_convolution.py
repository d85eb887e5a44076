"""FLA's module around the convolution."""

from typing import Any

import torch
from torch import Tensor, nn

from deltakern.compat._checks import refuse_keywords, require
from deltakern.compat.fla._conv import causal_conv1d, causal_conv1d_update


class ShortConvolution(nn.Conv1d):
    """A depthwise causal convolution of [B, T, D]. It loads the state dict of FLA's."""

    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str | None = "triton",
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.pop("use_fast_conv1d", None)
        refuse_keywords("ShortConvolution", kwargs)
        if activation not in (None, "silu", "swish", "relu"):
            raise ValueError(
                f"ShortConvolution: activation: expected silu, swish, relu or None, "
                f"got {activation!r}"
            )
        sizes = (hidden_size, hidden_size, kernel_size)
        super().__init__(
            *sizes, 1, kernel_size - 1, groups=hidden_size, bias=bias, device=device, dtype=dtype
        )
        self.hidden_size, self.activation, self.backend = hidden_size, activation, backend

    @property
    def state_size(self) -> int:
        """The elements of one sequence's cache."""
        return self.hidden_size * self.kernel_size[0]

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        chunk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns y and the next cache or None. As in FLA, decode advances `cache` in place."""
        require("ShortConvolution", "x", x)
        if mask is not None:
            if cu_seqlens is not None:
                raise ValueError("ShortConvolution: mask: expected none beside cu_seqlens")
            x = x * mask.unsqueeze(-1).to(x.dtype)
        if cache is not None and not torch.is_grad_enabled() and _is_step(x, cu_seqlens):
            return self.step(x, residual, cache, output_final_state, cu_seqlens)
        return causal_conv1d(
            x,
            self.weight.squeeze(1),
            self.bias,
            residual,
            cache,
            output_final_state,
            self.activation,
            cu_seqlens=cu_seqlens,
            **kwargs,
        )

    def step(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: Tensor | None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """One token of each sequence: x is [N, 1, D], or [1, N, D] when packed."""
        require("ShortConvolution", "x", x, "B, T, D")
        if cache is None:
            cache = x.new_zeros(x.shape[0] * x.shape[1], x.shape[2], self.kernel_size[0])
        weight = self.weight.squeeze(1)
        y, cache = causal_conv1d_update(x, cache, residual, weight, self.bias, self.activation)
        return y, cache if output_final_state else None


def _is_step(x: Tensor, cu_seqlens: Tensor | None) -> bool:
    if x.ndim != 3:
        return False
    if cu_seqlens is None:
        return x.shape[1] == 1
    # As many tokens as sequences may still leave a sequence empty. Asking waits for the device.
    return x.shape[1] == len(cu_seqlens) - 1 and bool((cu_seqlens.diff() == 1).all())
