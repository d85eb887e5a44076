import pytest
import torch

import oracles
from deltakern.compat.causal_conv1d import (
    causal_conv1d_fn,
    causal_conv1d_update,
    causal_conv1d_varlen_states,
)
from oracles import assert_close, integers, random

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")


@pytest.mark.parametrize("tokens", [1, 11])
@pytest.mark.parametrize("channel_last", [False, True])
def test_fn_with_states(device, tokens, channel_last):
    x = random(device, 2, tokens, 7).mT if channel_last else random(device, 2, 7, tokens)
    weight, bias, state = random(device, 7, 4), random(device, 7), random(device, 2, 7, 3)
    expected = oracles.conv(x.mT, weight, bias, activation="silu", initial_state=state)
    y = causal_conv1d_fn(x, weight, bias, initial_states=state, activation="silu")
    assert_close(y.mT, expected[0])
    assert tokens == 1 or y.stride() == x.stride()
    for out in (None, torch.empty_like(state)):
        y, final = causal_conv1d_fn(x, weight, bias, None, state, True, out, "silu")
        assert out is None or final is out
        assert_close(y.mT, expected[0])
        assert_close(final, expected[1])


def test_seq_idx_parts_sequences_and_zeroes_padding(device):
    x, weight = random(device, 1, 8, 9), random(device, 8, 4)
    y = causal_conv1d_fn(x, weight, seq_idx=integers(device, [[0, 0, 0, 1, 1, 1, 1, -1, -1]]))
    assert_close(y.mT, oracles.conv(x.mT, weight, cu_seqlens=torch.tensor([0, 3, 7]))[0])


@pytest.mark.parametrize("shape", [(2, 8), (2, 8, 1), (2, 8, 7)], ids=str)
def test_update_shifts_the_state(device, shape):
    x, weight, bias = random(device, *shape), random(device, 8, 4), random(device, 8)
    state = random(device, 2, 8, 5)
    expected = oracles.conv(
        x.view(2, 8, -1).mT, weight, bias, activation="relu", initial_state=state, keep=5
    )
    y = causal_conv1d_update(x, state, weight, bias, "relu")
    assert_close(y, expected[0].mT.reshape(shape))
    assert_close(state, expected[1])


def test_update_of_a_ring_in_a_pool_with_padding(device):
    x, weight, pool = random(device, 2, 8, 2), random(device, 8, 4), random(device, 3, 8, 5)
    after = pool.clone()
    after[2, :, [4, 0]] = x[0]
    expected, _ = oracles.conv(x[:1].mT, weight, initial_state=pool[2:, :, 1:4])
    positions, slots = integers(device, [9, 0]), integers(device, [2, -1])
    y = causal_conv1d_update(x, pool, weight, cache_seqlens=positions, conv_state_indices=slots)
    assert_close(y[:1].mT, expected)
    assert not y[1].any()
    assert torch.equal(pool, after)


def test_varlen_states(device):
    x, ends = random(device, 9, 8), integers(device, [0, 2, 2, 9])
    expected = oracles.conv(x[None], torch.ones(8, 1), cu_seqlens=ends, keep=4)[1]
    assert torch.equal(oracles.wide(causal_conv1d_varlen_states(x, ends, 4)), expected)


@pytest.mark.parametrize(
    ("name", "value", "exception"),
    [
        ("x", torch.ones(8), ValueError),
        ("weight", None, TypeError),
        ("conv_state", torch.zeros(2, 8, 2), ValueError),
        ("activation", "gelu", ValueError),
        ("cache_seqlens", torch.ones(2), TypeError),
        ("conv_state_indices", torch.tensor([0, 2]), ValueError),
    ],
)
def test_update_refusals(name, value, exception):
    state = torch.zeros(2, 8, 3)
    arguments = {"x": torch.ones(2, 8), "conv_state": state, "weight": torch.ones(8, 4)}
    with pytest.raises(exception, match=f"^causal_conv1d_update: {name}: "):
        causal_conv1d_update(**arguments | {name: value})
    assert not state.any()


def test_other_refusals():
    x, weight = torch.ones(2, 8, 5), torch.ones(8, 4)
    with pytest.raises(ValueError, match="causal_conv1d_fn: initial_states: "):
        causal_conv1d_fn(x, weight, initial_states=torch.ones(2, 7, 3))
    with pytest.raises(ValueError, match="causal_conv1d_fn: final_states_out: "):
        causal_conv1d_fn(x, weight, final_states_out=torch.ones(2, 8, 3))
    with pytest.raises(ValueError, match="causal_conv1d_varlen_states: state_len: "):
        causal_conv1d_varlen_states(x[0], torch.tensor([0, 8]), -1)
    with pytest.raises(ValueError, match="causal_conv1d_varlen_states: cu_seqlens: "):
        causal_conv1d_varlen_states(x[0], torch.tensor([0, 9]), 3)
