"""More chunks in one sequence than a GPU's grid has rows. The host has no grid."""

import pytest
import torch

import deltakern
from deltakern.torch import causal_conv1d, gated_delta_mixer, linear_attention
from gradients import LIMITS
from oracles import error, random

PERIOD = 256
REPEATS = 2**15 + 2  # Over 65,536 chunks, even of 128 tokens


def conv(x, weight):
    return causal_conv1d(x, weight, activation="silu")[0]


def conv_channel_first(x, weight):
    return conv(x.mT.contiguous().mT, weight)


def attention(q, k, v):
    return linear_attention(q, k, v, torch.full((1,), -0.5, device=q.device))[0]


def mixer(qkv, z, a, b, weight):
    """Its forward pass alone: the gradient is that of the three ops."""
    with torch.no_grad():
        return gated_delta_mixer(qkv, z, a, b, weight, None, None, None, key_heads=1)


@pytest.mark.parametrize(
    ("function", "shapes", "channels"),
    [
        (conv, [[16]], 16),
        (conv_channel_first, [[16]], 16),
        (attention, [[1, 16]] * 3, 0),
        (mixer, [[48], [1, 16], [1], [1]], 48),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_last_tokens_are_right(cuda, function, shapes, channels):
    """A period repeats and the decay is strong, so three periods end as all of them do."""
    periods = [random(cuda, 1, PERIOD, *shape, dtype=torch.bfloat16) for shape in shapes]
    weights = [random(cuda, channels, 4, dtype=torch.bfloat16)] if channels else []

    def last_period(repeats, *to):
        leaves = [x.to(*to).repeat(1, repeats, *[1] * (x.ndim - 2)) for x in periods]
        y = function(*(x.requires_grad_() for x in leaves), *(x.to(*to) for x in weights))
        incoming = leaves[-1].detach()
        found = torch.autograd.grad(y, leaves, incoming) if y.requires_grad else ()
        return [x[:, -PERIOD:] for x in (y, *found)]

    with deltakern.use_backend("reference"):
        expected = last_period(3, "cpu", torch.float64)
    for index, (found, right) in enumerate(zip(last_period(REPEATS, cuda), expected, strict=True)):
        # Against q, k and v that are not rounded, the mixer gets a gradient's limit too.
        limit = 5e-3 if index == 0 and function is not mixer else LIMITS[torch.bfloat16]
        assert error(found, right) <= limit, index
