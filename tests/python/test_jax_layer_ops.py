"""The convolution, the gated norm and the mixer in JAX, through the FFI and in the plain form."""

import numpy as np
import pytest

import deltakern
from jax_cases import BF16, Random, assert_close, assert_trees_close, compare, dk, integers, jax

SIZES = (2, 4, 16, 24)


def test_convolution(form):
    random = Random(BF16)
    inputs = {"x": random.normal(2, 70, 64), "weight": random.normal(64, 4)}
    compare("causal_conv1d", inputs | {"bias": random.normal(64), "activation": "swish"}, form)


def test_convolution_of_packed_sequences_with_ids_and_states(form):
    random = Random()
    inputs = {
        "x": random.normal(1, 14, 6),
        "weight": random.normal(6, 4),
        "residual": random.normal(1, 14, 6),
        "initial_state": random.normal(4, 6, 5),
        "cu_seqlens": integers(1, 3, 3, 9, 13),
        "seq_idx": integers([0, 0, 0, 1, 1, 2, 2, -1, 2, 3, 3, 3, 4, 4]),
        "fresh": integers(0, 0, 0, 1),
    }
    spoilt = inputs["x"].copy()
    spoilt[0, [0, 13]] = np.nan
    compare("causal_conv1d", inputs | {"activation": "relu"}, form, variants=[{"x": spoilt}])


def test_convolution_state_alone(form):
    random = Random()
    inputs = {"x": random.normal(2, 2, 6), "weight": None, "initial_state": random.normal(2, 6, 3)}
    compare("causal_conv1d", inputs, form)


@pytest.mark.parametrize("tokens", [2, 7])
def test_convolution_advances_rings_in_a_pool(form, tokens):
    def update(module):
        return lambda pool, **x: module.causal_conv1d(**x, initial_state=pool, final_state=pool)

    random = Random()
    inputs = {"x": random.normal(3, tokens, 6), "weight": random.normal(6, 3)}
    rows = {"ring_positions": integers(4, 0, 11), "read_slots": integers(3, -1, 1)}
    compare(update, inputs | rows | {"pool": random.normal(4, 6, 5)}, form, gradients=False)


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_norm(form, dtype):
    random = Random(dtype)
    inputs = {name: random.normal(2, 9, 4, 32) for name in ("x", "z")}
    inputs["weight"] = random.normal(32, dtype=np.float32)
    if dtype == np.float32:
        inputs |= {"bias": random.normal(32), "residual": random.normal(2, 9, 4, 32)}
        inputs |= {"activation": "sigmoid", "weight_shift": 1.0, "eps": 0.1}

    def with_sum(module):
        def norm(x, **others):
            return module.gated_rms_norm(x, **others, sum=x.dtype)

        return norm

    compare(with_sum if "residual" in inputs else "gated_rms_norm", inputs, form)


def mixer_with_state(module, **layout):
    def call(recurrent, history, **inputs):
        if module is not dk:  # torch writes in place.
            recurrent, history = recurrent.clone(), history.clone()
        state = module.MixerState(recurrent, history, **layout)
        y = module.gated_delta_mixer(**inputs, state=state)
        y, state = y if module is dk else (y, state)
        return y, state.recurrent, state.history

    return call


def test_mixer_and_its_gradients(form, thorough):
    random = Random()
    inputs = random.mixer(tokens=3) | {"conv_bias": random.normal(160), "qk_eps": 0.1}
    inputs |= {"norm_gate": "sigmoid", "eps": 0.2, "weight_shift": 1.0}
    inputs |= {"recurrent": random.normal(2, 4, 16, 24), "history": random.normal(2, 160, 3)}
    compare(mixer_with_state, inputs, form, gradients=thorough)


def test_mixer_over_a_pool(form):
    random = Random()
    inputs = random.mixer(batch=1, tokens=12) | {
        "recurrent": random.normal(5, 4, 24, 16),
        "history": random.normal(5, 160, 4),
        "cu_seqlens": integers(0, 1, 4, 12),
        "read_slots": integers(4, -1, 0),
        "write_slots": integers(1, 2, 0),
        "fresh": integers(0, 0, 1),
        "head_order": "tiled",
    }
    inputs["z"][:, 1:4] = np.nan  # The padding's
    compare(lambda x: mixer_with_state(x, state_layout="vk"), inputs, form, gradients=False)


def tokens_of(inputs, span):
    return inputs | {name: inputs[name][:, span] for name in ("qkv", "z", "a", "b")}


def test_a_journal_takes_drafts_back(jax_device):
    inputs = Random().mixer(tokens=5)
    empty = dk.MixerState.zeros(2, *SIZES, journal_length=4)
    _, state = dk.gated_delta_mixer(**tokens_of(inputs, np.s_[:4]), state=empty)
    y, state = dk.gated_delta_mixer(
        **tokens_of(inputs, np.s_[2:]), state=state, rejected=integers(2, 2)
    )
    state = state.commit(integers(1, 1))

    plain_state = dk.MixerState.zeros(2, *SIZES)
    expected, kept = dk.gated_delta_mixer(**tokens_of(inputs, np.s_[:4]), state=plain_state)
    assert_close(y[:, :2], expected[:, 2:])
    assert_trees_close((state.recurrent, state.history), (kept.recurrent, kept.history))
    assert not any(np.asarray(x).any() for x in jax.tree.leaves(empty))
    with pytest.raises(deltakern.UnsupportedError, match="the plain JAX form has no journal"):
        dk.gated_delta_mixer(**inputs, state=empty, kernel="plain")


@pytest.mark.parametrize("shared", [False, True])
def test_checkpoints_are_returned(jax_device, shared):
    inputs = Random().mixer(batch=1, tokens=5)
    pool = dk.MixerState.zeros(3, *SIZES)
    *_, checkpoints = dk.gated_delta_mixer(
        **inputs,
        state=pool,
        read_slots=integers(0),
        checkpoint_positions=integers([3]),
        checkpoint_slots=integers([2]),
        checkpoint_state=pool if shared else dk.MixerState.zeros(3, *SIZES),
    )
    alone = dk.MixerState.zeros(1, *SIZES)
    _, expected = dk.gated_delta_mixer(**tokens_of(inputs, np.s_[:3]), state=alone)
    assert_trees_close(jax.tree.map(lambda x: np.asarray(x)[2:], checkpoints), expected)
