import pytest
import torch

import oracles
from deltakern.torch import _framework, delta_rule
from oracles import assert_close, integers, random, rule_inputs

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")


def check(result, expected, dtype=torch.float32):
    assert_close(result[0], expected[0], dtype)
    assert_close(result[1], expected[1], dtype)


@pytest.mark.parametrize("kind", ["gdn", "kda", "gdn2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 70])
def test_each_rule_matches_the_recurrence(device, kind, dtype, tokens):
    inputs = rule_inputs(device, kind, dtype, tokens=tokens, sizes=(1, 2, 64, 64))
    state = random(device, 2, 2, 64, 64)
    before = state.clone()
    o, final = delta_rule(**inputs, initial_state=state)
    assert (o.dtype, final.dtype) == (dtype, torch.float32)
    assert torch.equal(state, before)
    check((o, final), oracles.rule(**inputs, initial_state=state), dtype)


def test_float64_keeps_a_float64_state():
    inputs = rule_inputs("cpu", dtype=torch.float64)
    check(delta_rule(**inputs, kernel="reference"), oracles.rule(**inputs), torch.float64)


@pytest.mark.parametrize(
    "options",
    [
        {"g": None},
        {"beta": None},
        {"scale": 0.7},
        {"normalize_qk": True},
        {"normalize_qk": True, "qk_eps": 0.5},
    ],
    ids=str,
)
def test_plain_options(device, options):
    arguments = rule_inputs(device) | options
    check(delta_rule(**arguments), oracles.rule(**arguments))


def test_value_decay_and_beta_per_channel(device):
    arguments = rule_inputs(device)
    arguments["value_decay"] = -random(device, 2, 9, 4, 24).abs()
    arguments["beta"] = random(device, 2, 9, 4, 24).sigmoid()
    check(delta_rule(**arguments), oracles.rule(**arguments))


@pytest.mark.parametrize("kind", ["gdn", "kda"])
def test_raw_decays(device, kind):
    inputs = rule_inputs(device, kind)
    raw, A_log = torch.randn_like(inputs.pop("g")), random(device, 4)
    dt_bias = random(device, *raw.shape[2:])
    given = {"g": raw, "A_log": A_log, "dt_bias": dt_bias}
    check(
        delta_rule(**inputs, **given, decay_form="softplus"),
        oracles.rule(**inputs, g=oracles.softplus_decay(raw, A_log, dt_bias)),
    )
    check(
        delta_rule(**inputs, **given, decay_form="bounded", lower_bound=-3),
        oracles.rule(**inputs, g=oracles.bounded_decay(raw, A_log, dt_bias, -3)),
    )


@pytest.mark.parametrize(("form", "factor"), [("sigmoid", 1), ("twice_sigmoid", 2)])
def test_raw_gates(device, form, factor):
    inputs = rule_inputs(device, "gdn2")
    activated = {"erase": factor * inputs["erase"].sigmoid(), "write": inputs["write"].sigmoid()}
    check(delta_rule(**inputs, gate_form=form), oracles.rule(**inputs | activated))


def test_tiled_heads(device):
    inputs = rule_inputs(device)
    tiled = {name: inputs[name].repeat(1, 1, 2, 1) for name in "qk"}
    check(delta_rule(**inputs, head_order="tiled"), oracles.rule(**inputs | tiled))


def test_value_first_states(device):
    inputs, state = rule_inputs(device), random(device, 2, 4, 24, 16)
    o, final = delta_rule(**inputs, initial_state=state, state_layout="vk")
    check((o, final.mT), oracles.rule(**inputs, initial_state=state.mT))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_packed_sequences(device, dtype):
    arguments = rule_inputs(device, batch=1)
    arguments["cu_seqlens"] = integers(device, [0, 0, 3, 8], dtype)
    arguments["initial_state"] = random(device, 3, 4, 16, 24)
    check(delta_rule(**arguments), oracles.rule(**arguments))


@pytest.mark.parametrize(("batch", "tokens"), [(0, 3), (2, 0)])
def test_empty_calls_return_the_initial_state(device, batch, tokens):
    state = random(device, batch, 4, 16, 24)
    o, final = delta_rule(**rule_inputs(device, batch=batch, tokens=tokens), initial_state=state)
    assert o.shape == (batch, tokens, 4, 24)
    assert torch.equal(final, state)


def test_no_final_state(device):
    inputs = rule_inputs(device)
    o, final = delta_rule(**inputs, final_state=False)
    assert final is None
    assert_close(o, oracles.rule(**inputs)[0])


def test_given_outputs_are_written_and_their_versions_rise(device):
    inputs, state = rule_inputs(device), random(device, 2, 4, 16, 24)
    expected = oracles.rule(**inputs, initial_state=state)
    out = torch.full_like(inputs["v"], torch.nan)
    versions = (out._version, state._version)
    o, final = delta_rule(**inputs, initial_state=state, final_state=state, out=out)
    assert o is out
    assert final is state
    assert out._version > versions[0]
    assert state._version > versions[1]
    check((out, state), expected)


def test_inference_tensors(device):
    with torch.inference_mode():
        inputs, state = rule_inputs(device), torch.zeros(2, 4, 16, 24, device=device)
        result = delta_rule(**inputs, initial_state=state, final_state=state)
    check(result, oracles.rule(**inputs))


def test_slots_fresh_flags_and_padding(device):
    inputs, pool = rule_inputs(device, batch=3), random(device, 6, 4, 16, 24)
    pool[4] = torch.nan
    before = pool.clone()
    o, _ = delta_rule(
        **inputs,
        initial_state=pool,
        final_state=pool,
        read_slots=integers(device, [1, 4, 0]),
        write_slots=integers(device, [2, 4, 5], torch.int64),
        fresh=integers(device, [0, 1, 0], torch.bool),
        first_valid_slot=1,
    )
    start = torch.stack([before[1], 0 * before[1], before[0]])
    expected, states = oracles.rule(**inputs, initial_state=start)
    check((o[:2], pool[[2, 4]]), (expected[:2], states[:2]))
    assert not o[2].any()
    assert torch.equal(pool[[0, 1, 3, 5]], before[[0, 1, 3, 5]])


def test_strided_expanded_and_lazily_negated_inputs(device):
    inputs = rule_inputs(device)
    inputs["v"] = inputs["v"].transpose(1, 3).contiguous().transpose(1, 3)
    inputs["beta"] = inputs["beta"][:, :1].expand(-1, 9, -1)
    inputs["g"] = torch.complex(inputs["g"], -inputs["g"]).conj().imag
    assert inputs["g"].is_neg()
    result = delta_rule(**inputs)
    assert result[0].is_contiguous()
    check(result, oracles.rule(**inputs))


def test_a_tensor_subclass(device):
    class Tagged(torch.Tensor):
        pass

    inputs = rule_inputs(device)
    tagged = {name: tensor.as_subclass(Tagged) for name, tensor in inputs.items()}
    check(delta_rule(**tagged), oracles.rule(**inputs))


def test_without_the_exchange_api(device, monkeypatch):
    monkeypatch.setattr(_framework, "TORCH", _framework.make_framework(None))
    inputs = rule_inputs(device, dtype=torch.bfloat16, tokens=70, sizes=(1, 2, 64, 64))
    inputs["v"] = torch.cat([inputs["v"], -inputs["v"]], dim=-1)[..., 64:]
    check(delta_rule(**inputs), oracles.rule(**inputs), torch.bfloat16)
