"""The values of the delta rule's and the convolution's gradients."""

from functools import partial

import pytest
import torch

import oracles
from deltakern.torch import causal_conv1d, delta_rule
from gradients import assert_gradients, assert_same_bits, gradcheck, gradients
from oracles import integers, random, rule_inputs

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")

KINDS = ["gdn", "kda", "gdn2"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
TUNED = {"dtype": torch.bfloat16, "sizes": (1, 2, 128, 128)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_rule_matches_the_recurrence(device, kind, dtype):
    arguments = rule_inputs(device, kind, dtype, batch=1, tokens=70, sizes=(1, 2, 128, 128))
    arguments |= {"initial_state": random(device, 1, 2, 128, 128), "normalize_qk": True}
    assert_gradients(delta_rule, oracles.rule, arguments, dtype)


@pytest.mark.parametrize("used", [(0,), (1,)], ids=["o", "state"])
def test_one_result_of_the_rule_alone(device, used):
    arguments = rule_inputs(device) | {"initial_state": random(device, 2, 4, 16, 24)}
    assert_gradients(delta_rule, oracles.rule, arguments, used=used)


@pytest.mark.parametrize("kind", ["gdn", "kda"])
@pytest.mark.parametrize("form", ["softplus", "bounded"])
def test_raw_gates(device, kind, form):
    def oracle(g, beta, A_log, dt_bias, **others):
        if form == "softplus":
            g = oracles.softplus_decay(g, A_log, dt_bias)
        else:
            g = oracles.bounded_decay(g, A_log, dt_bias, -3)
        return oracles.rule(g=g, beta=2 * beta.sigmoid(), **others)

    arguments = rule_inputs(device, kind)
    arguments |= {"A_log": random(device, 4), "dt_bias": random(device, *arguments["g"].shape[2:])}
    options = {"decay_form": form, "lower_bound": -3 if form == "bounded" else None}
    assert_gradients(partial(delta_rule, gate_form="twice_sigmoid", **options), oracle, arguments)


@pytest.mark.parametrize(
    ("kind", "shapes", "options"),
    [
        ("gdn", {"A_log": [4], "dt_bias": [4]}, {"decay_form": "softplus", "gate_form": "sigmoid"}),
        ("kda", {"dt_bias": [4, 3]}, {"decay_form": "bounded", "lower_bound": -2.0}),
        ("gdn2", {"initial_state": [2, 4, 3, 2]}, {"normalize_qk": True, "qk_eps": 0.3}),
        ("gdn", {"initial_state": [2, 4, 2, 3]}, {"state_layout": "vk", "head_order": "tiled"}),
        ("gdn", {"value_decay": [1, 4, 4, 2], "beta": [1, 4, 4, 2]}, {"scale": 0.7}),
    ],
)
def test_gradcheck_of_the_rule(kind, shapes, options):
    arguments = rule_inputs("cpu", kind, batch=1, tokens=4, sizes=(2, 4, 3, 2))
    arguments |= {name: random("cpu", *shape) for name, shape in shapes.items()}
    gradcheck(delta_rule, arguments | options | {"cu_seqlens": integers("cpu", [0, 1, 4])})


def test_an_absent_decay_is_one_of_zeros(device):
    arguments = rule_inputs(device, tokens=70, **TUNED)
    assert_gradients(delta_rule, oracles.rule, arguments | {"g": None}, torch.bfloat16)


@pytest.mark.parametrize(("batch", "tokens"), [(0, 3), (2, 0)])
def test_an_empty_call_hands_the_gradient_to_its_initial_state(device, batch, tokens):
    state = random(device, batch, 4, 16, 24).requires_grad_()
    o, final = delta_rule(**rule_inputs(device, batch=batch, tokens=tokens), initial_state=state)
    (o.sum() + 3 * final.sum()).backward()
    assert torch.equal(state.grad, torch.full_like(state, 3))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [None, "silu", "relu"])
@pytest.mark.parametrize("channel_first", [False, True])
def test_the_convolution_matches_the_sum(device, dtype, activation, channel_first):
    def oracle(residual, **others):
        y, state = oracles.conv(**others)
        return y + residual, state

    x, residual = (random(device, 2, 16, 24, dtype=dtype) for _ in range(2))
    x, residual = (t.mT.contiguous().mT if channel_first else t for t in (x, residual))
    arguments = {"x": x, "weight": random(device, 24, 4), "bias": random(device, 24)}
    arguments |= {"residual": residual, "initial_state": random(device, 2, 24, 3, dtype=dtype)}
    assert_gradients(causal_conv1d, oracle, arguments | {"activation": activation}, dtype)


@pytest.mark.parametrize(
    "options",
    [
        {"cu_seqlens": integers("cpu", [0, 1, 5]), "initial_state": torch.ones(2, 2, 4)},
        {"seq_idx": integers("cpu", [[0, 0, -1, 1, 1, 1]]), "residual": torch.ones(1, 6, 2)},
        {"weight": None, "bias": None, "activation": None, "initial_state": torch.ones(1, 2, 8)},
    ],
    ids=["packed", "ids", "state-only"],
)
def test_gradcheck_of_the_convolution(options):
    arguments = {
        "x": random("cpu", 1, 6, 2),
        "weight": random("cpu", 2, 3),
        "bias": random("cpu", 2),
    }
    gradcheck(causal_conv1d, arguments | {"activation": "silu"} | options)


def conv_then_rule(x, weight, cu_seqlens, **inputs):
    v, _ = causal_conv1d(x, weight, activation="silu", cu_seqlens=cu_seqlens)
    return delta_rule(**inputs, v=v.unflatten(2, (2, 128)), cu_seqlens=cu_seqlens)


def packed(device, tokens, boundaries):
    arguments = rule_inputs(device, batch=1, tokens=tokens, **TUNED)
    arguments |= {"x": arguments.pop("v").flatten(2), "weight": random(device, 256, 4)}
    return arguments | {"cu_seqlens": integers(device, boundaries)}


@pytest.fixture
def nan_in_new_tensors():
    torch.use_deterministic_algorithms(True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(False)


def test_tokens_of_no_sequence_get_zeros(device, nan_in_new_tensors):
    arguments = packed(device, 8, [0, 5])
    assert not conv_then_rule(**arguments)[0][:, 5:].any()
    found = gradients(conv_then_rule, arguments)
    assert found.pop("weight").isfinite().all()
    for name, gradient in found.items():
        assert gradient[:, :5].isfinite().all(), name
        assert not gradient[:, 5:].any(), name


@pytest.mark.parametrize("spoil", [-0.5, torch.nan])
def test_a_packed_sample_keeps_its_bits_whatever_its_neighbour_holds(device, spoil):
    def second_sample():
        found = gradients(conv_then_rule, arguments) | {"o": conv_then_rule(**arguments)[0]}
        return {name: tensor[:, 3:] for name, tensor in found.items() if name != "weight"}

    arguments = packed(device, 8, [0, 3, 8])
    expected = second_sample()
    for name in ("x", "q", "k", "g", "beta"):
        arguments[name][:, :3] = spoil
    assert_same_bits(second_sample(), expected)


def test_thirty_identical_calls_give_identical_bits(device):
    arguments = packed(device, 150, [0, 70, 150])
    expected = gradients(conv_then_rule, arguments)
    for _ in range(29):
        assert_same_bits(gradients(conv_then_rule, arguments), expected)
