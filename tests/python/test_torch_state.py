import pytest
import torch
from safetensors.torch import load, save

import oracles
from deltakern.torch import MixerState, gated_delta_mixer
from mixers import CHANNELS, KEY_HEADS, SIZES, cut, new_state, oracle, tokens, weights
from oracles import assert_close, random, rule_inputs


def mix(state, inputs, layer):
    return gated_delta_mixer(*inputs, *layer, key_heads=KEY_HEADS, state=state)


@pytest.mark.parametrize("layout", ["kv", "vk"])
def test_convolve_and_execute(device, layout):
    state = new_state(device, 2, state_layout=layout)
    x, weight = random(device, 2, 9, CHANNELS), random(device, CHANNELS, 4)
    y = [state.convolve(part, weight, activation="silu") for part in x.split(5, dim=1)]
    assert_close(torch.cat(y, dim=1), oracles.conv(x, weight, activation="silu")[0])
    assert state.offset == 0
    inputs = rule_inputs(device, sizes=SIZES).values()
    o = [state.execute(*cut(inputs, *span)) for span in [(0, 5), (5, 9)]]
    assert_close(torch.cat(o, dim=1), oracles.rule(*inputs)[0])
    assert state.offset == 9
    with pytest.raises(ValueError, match="without a journal"):
        new_state(device, 2, journal_length=1).execute(*inputs)


@pytest.mark.parametrize("journal_length", [0, 4])
def test_copy_restore_and_reset(device, journal_length):
    inputs, layer = tokens(device, 2, 6), weights(device)
    state, expected = (
        new_state(device, 2, journal_length=journal_length),
        oracle(*inputs, *layer)[0],
    )
    address = state.recurrent.data_ptr()
    mix(state, cut(inputs, 0, 3), layer)
    snapshot = state.copy()
    mix(state, tokens(device, 2, 7), layer)
    state.restore(snapshot)
    assert state.offset == 3
    assert_close(mix(state, cut(inputs, 3, 6), layer), expected[:, 3:])
    state.reset()
    assert_close(mix(state, inputs, layer), expected)
    assert (state.offset, state.recurrent.data_ptr()) == (6, address)


def test_config_makes_a_state_like_it(device):
    options = {"state_layout": "vk", "state_dtype": torch.bfloat16, "journal_length": 3}
    state = MixerState.zeros(5, *SIZES, 3, dtype=torch.half, device=device, **options)
    assert list(state.config.values())[:7] == [5, *SIZES, 3, torch.half]
    assert options.items() <= state.config.items()
    MixerState.zeros(**state.config).restore(state)
    with pytest.raises(ValueError, match="config: history: expected"):
        _ = MixerState(state.recurrent, state.history[:, 1:]).config


def test_an_offset_that_would_overflow_is_refused(device):
    state = new_state(device, 2)
    state.offset = 2**63 - 2
    with pytest.raises(ValueError, match="mixer: offset: expected"):
        mix(state, tokens(device, 2, 2), weights(device))
    with pytest.raises(ValueError, match="execute: offset: expected"):
        state.execute(*rule_inputs(device, sizes=SIZES).values())
    assert not state.recurrent.any()
    mix(state, tokens(device, 2, 1), weights(device))
    assert state.state_dict()["offset"] == 2**63 - 1


def test_safetensors_carry_a_state_to_another_layout(device):
    inputs, layer = tokens(device, 2, 6), weights(device)
    source = new_state(device, 2, journal_length=4, state_layout="vk")
    target = new_state(device, 2, journal_length=2)
    mix(source, cut(inputs, 0, 3), layer)
    mix(target, tokens(device, 2, 1), layer)
    target.load_state_dict(load(save(source.state_dict())))
    assert target.offset == 3
    assert_close(mix(target, cut(inputs, 3, 6), layer), oracle(*inputs, *layer)[0][:, 3:])


@pytest.mark.parametrize(
    ("name", "value", "exception"),
    [
        ("history", None, TypeError),
        ("history", torch.zeros(1, CHANNELS, 3), ValueError),
        ("offset", torch.tensor(-1), ValueError),
        ("offset", torch.tensor(1.5), ValueError),
    ],
)
def test_a_refused_load_changes_nothing(device, name, value, exception):
    state = new_state(device, 2)
    tensors = {key: x + 1 for key, x in state.state_dict().items()}
    with pytest.raises(exception, match=f"{name}: expected"):
        state.load_state_dict({**tensors, name: value})
    assert not any(x.any() for x in state.state_dict().values())


@pytest.mark.parametrize(
    ("options", "name"), [({"journal_length": 1}, "journal"), ({"dtype": torch.half}, "history")]
)
def test_a_refused_restore_changes_nothing(device, options, name):
    state, other = new_state(device, 1), new_state(device, 1, **options)
    other.recurrent.fill_(1)
    with pytest.raises(ValueError, match=f"restore: {name}: expected"):
        state.restore(other)
    assert not state.recurrent.any()


@pytest.mark.parametrize(
    ("sizes", "name"), [((1, 3, 4, 8, 8), "key_heads"), ((1, 2, 4, 8, 8, 0), "conv_width")]
)
def test_bad_sizes(sizes, name):
    with pytest.raises(ValueError, match=f"^state: {name}: expected"):
        MixerState.zeros(*sizes)
