"""Weights in MLX's affine format."""

import torch

BITS = (2, 3, 4, 5, 6, 8)


def quantized(device, rows, depth, bits=4, group_size=64, dtype=torch.bfloat16):
    """Random arguments, and the float64 matrix that they stand for."""
    codes = torch.randint(1 << bits, (rows, depth))
    digits = (codes[..., None] >> torch.arange(bits)) & 1
    words = (digits.view(rows, -1, 32) << torch.arange(32)).sum(-1).to(torch.uint32)
    scales = (torch.randn(rows, depth // group_size) / (1 << bits)).to(dtype)
    biases = (-scales * (1 << bits) * (0.4 + 0.2 * torch.rand(scales.shape))).to(dtype)
    scale, bias = (t.double().repeat_interleave(group_size, 1) for t in (scales, biases))
    return [t.to(device) for t in (words, scales, biases)], scale * codes + bias
