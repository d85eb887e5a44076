"""A quantised projection as a module."""

import torch
from torch import Tensor, nn

from deltakern.torch._affine_matmul import affine_matmul


class AffineLinear(nn.Module):
    """`nn.Linear` without a bias, with weights in MLX's affine format and under MLX's names.

    It has no gradient. `weight`, `scales` and `biases` are buffers that start as zeros, and
    `affine_matmul` describes them and the options. `weight` is int32, as torch cannot pickle
    uint32; `load_state_dict` takes either.
    """

    weight: Tensor
    scales: Tensor
    biases: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bits: int = 4,
        group_size: int = 64,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if bits not in (2, 3, 4, 5, 6, 8):
            raise ValueError(f"bits: expected 2, 3, 4, 5, 6 or 8, got {bits!r}")
        if group_size not in (32, 64, 128) or in_features % group_size:
            raise ValueError(
                f"group_size: expected 32, 64 or 128 that divides {in_features} columns, "
                f"got {group_size!r}"
            )
        self.in_features, self.out_features = in_features, out_features
        self.bits, self.group_size = bits, group_size
        shape = (out_features, in_features * bits // 32)
        self.register_buffer("weight", torch.zeros(shape, dtype=torch.int32, device=device))
        for name in ("scales", "biases"):
            shape = (out_features, in_features // group_size)
            self.register_buffer(name, torch.zeros(shape, dtype=dtype, device=device))

    def forward(self, x: Tensor) -> Tensor:
        """[..., in_features] to [..., out_features], in the dtype of x."""
        return affine_matmul(
            x, self.weight, self.scales, self.biases, bits=self.bits, group_size=self.group_size
        )

    def extra_repr(self) -> str:
        names = ("in_features", "out_features", "bits", "group_size")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
