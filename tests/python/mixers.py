"""Inputs of the mixer, and its float64 result from the oracles of its parts."""

import torch

import oracles
from deltakern.torch import MixerState
from oracles import random

SIZES = KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM = (2, 4, 8, 12)
KEYS = KEY_HEADS * KEY_DIM
CHANNELS = 2 * KEYS + HEADS * VALUE_DIM


def tokens(device, batch, length, dtype=torch.float32, per_channel=False):
    """qkv, z, a and b."""
    decay = (HEADS, KEY_DIM) if per_channel else (HEADS,)
    shapes = [(CHANNELS,), (HEADS, VALUE_DIM), decay, (HEADS,)]
    return [random(device, batch, length, *shape, dtype=dtype) for shape in shapes]


def weights(device, per_channel=False):
    """conv_weight, A_log, dt_bias and norm_weight."""
    bias = (HEADS, KEY_DIM) if per_channel else (HEADS,)
    conv, A_log, dt_bias = (random(device, *shape) for shape in ((CHANNELS, 4), (HEADS,), bias))
    return [conv / 2, A_log - 2, dt_bias, random(device, VALUE_DIM)]


def new_state(device, batch, **options):
    return MixerState.zeros(batch, *SIZES, device=device, **options)


def cut(inputs, begin, end):
    return [x[:, begin:end] for x in inputs]


def oracle(qkv, z, a, b, conv_weight, A_log, dt_bias, norm_weight, cu_seqlens=None, conv_bias=None):
    """Returns y, the recurrent state and the history, from zeros."""
    mixed, history = oracles.conv(
        qkv, conv_weight, conv_bias, activation="silu", cu_seqlens=cu_seqlens
    )
    q, k, v = mixed.split([KEYS, KEYS, z.shape[2] * z.shape[3]], dim=2)
    o, recurrent = oracles.rule(
        q.unflatten(2, (KEY_HEADS, -1)),
        k.unflatten(2, (KEY_HEADS, -1)),
        v.unflatten(2, (HEADS, -1)),
        oracles.softplus_decay(a, A_log, dt_bias),
        b.double().sigmoid(),
        normalize_qk=True,
        cu_seqlens=cu_seqlens,
    )
    return oracles.gated_norm(o, z, norm_weight)[0], recurrent, history


def assert_holds(state, slot, inputs, weights):
    """That `slot` has seen the one sequence in `inputs`, and nothing else."""
    _, recurrent, history = oracle(*inputs, *weights)
    stored = state.state_dict()
    oracles.assert_close(stored["recurrent"][slot], recurrent[0])
    oracles.assert_close(stored["history"][slot], history[0])
