import pytest
import torch

import oracles
from deltakern.torch import causal_conv1d
from oracles import assert_close, integers, random

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", [None, "silu", "swish", "relu"])
@pytest.mark.parametrize("channel_first", [False, True])
def test_matches_the_sum_in_the_memory_order_of_x(device, dtype, activation, channel_first):
    x = random(device, 2, 16, 24, dtype=dtype)
    x = x.mT.contiguous().mT if channel_first else x
    weight, bias = random(device, 24, 4), random(device, 24)
    y, state = causal_conv1d(x, weight, bias, activation=activation)
    expected = oracles.conv(x, weight, bias, activation=activation)
    assert (y.stride(), y.dtype, state.dtype) == (x.stride(), dtype, dtype)
    assert_close(y, expected[0])
    assert_close(state, expected[1])


@pytest.mark.parametrize("width", [1, 2, 7])
def test_packed_sequences_with_states_and_a_residual(device, width):
    x, weight, residual = random(device, 1, 9, 5), random(device, 5, width), random(device, 1, 9, 5)
    options = {
        "cu_seqlens": integers(device, [0, 2, 2, 9]),
        "initial_state": random(device, 3, 5, width + 1),
        "activation": "silu",
    }
    y, state = causal_conv1d(x, weight, residual=residual, **options)
    expected = oracles.conv(x, weight, keep=width + 1, **options)
    assert_close(y, expected[0] + oracles.wide(residual))
    assert_close(state, expected[1])


def test_a_pool_is_advanced_in_place(device):
    x, weight, pool = random(device, 3, 1, 8), random(device, 8, 4), random(device, 5, 8, 3)
    before, version, out = pool.clone(), pool._version, torch.full_like(x, torch.nan)
    y, final = causal_conv1d(
        x,
        weight,
        initial_state=pool,
        final_state=pool,
        read_slots=integers(device, [1, 3, 0]),
        write_slots=integers(device, [2, 3, 4]),
        fresh=integers(device, [0, 1, 0]),
        first_valid_slot=1,
        out=out,
    )
    assert y is out
    assert final is pool
    assert pool._version > version
    expected = oracles.conv(x[:2], weight, initial_state=torch.stack([before[1], 0 * before[1]]))
    assert_close(y[:2], expected[0])
    assert_close(pool[2:4], expected[1])
    assert not y[2].any()
    assert torch.equal(pool[[0, 1, 4]], before[[0, 1, 4]])


def test_without_a_weight_only_the_state_is_computed(device):
    x, state = random(device, 2, 9, 8), torch.empty(2, 8, 5, device=device)
    y, _ = causal_conv1d(x, None, final_state=state)
    assert y is x
    assert torch.equal(state, x[:, -5:].mT)


def test_an_output_large_enough_for_huge_pages():
    x, weight = random("cpu", 1, 129, 8192), random("cpu", 8192, 4)
    assert_close(causal_conv1d(x, weight)[0], oracles.conv(x, weight)[0])
