"""Every refusal names the argument as the caller spelt it, and writes nothing."""

import pytest
import torch

import deltakern
from deltakern.torch import causal_conv1d, delta_rule
from oracles import integers, random, rule_inputs

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")


def nested(tensor):
    return torch.nested.as_nested_tensor(list(tensor), layout=torch.jagged)


# The argument, how to spoil it given the call's arguments, and the exception.
RULE_FAULTS = [
    ("q", lambda a: None, ValueError),
    ("q", lambda a: a["q"][0], ValueError),
    ("q", lambda a: a["q"].tolist(), TypeError),
    ("q", lambda a: a["q"].to(torch.uint8), TypeError),
    ("q", lambda a: a["q"][None, None, None], ValueError),
    ("k", lambda a: a["k"].half(), TypeError),
    ("k", lambda a: a["k"].to("meta"), RuntimeError),
    ("k", lambda a: a["k"].to_sparse(), ValueError),
    ("v", lambda a: None, ValueError),
    ("v", lambda a: a["v"][:, :, :3], ValueError),
    ("v", lambda a: nested(a["v"]), ValueError),
    ("g", lambda a: a["g"].long(), TypeError),
    ("g", lambda a: a["g"].to(torch.complex64), TypeError),
    ("beta", lambda a: a["beta"][:, 1:], ValueError),
    ("A_log", lambda a: a["g"][0, 0], ValueError),
    ("scale", lambda a: "1", TypeError),
    ("scale", lambda a: torch.ones(()), TypeError),
    ("scale", lambda a: float("nan"), ValueError),
    ("normalize_qk", lambda a: "no", TypeError),
    ("qk_eps", lambda a: 1e-3, ValueError),
    ("lower_bound", lambda a: -5.0, ValueError),
    ("decay_form", lambda a: "exp", ValueError),
    ("gate_form", lambda a: 1, ValueError),
    ("state_layout", lambda a: "KV", ValueError),
    ("head_order", lambda a: None, ValueError),
    ("cu_seqlens", lambda a: integers(a["g"].device, [0, 9]), ValueError),
    ("initial_state", lambda a: a["initial_state"].mT, ValueError),
    ("final_state", lambda a: a["initial_state"][:1].expand(2, -1, -1, -1), ValueError),
    ("final_state", lambda a: 1, TypeError),
    ("final_state", lambda a: a["initial_state"]._neg_view(), ValueError),
    ("read_slots", lambda a: a["g"][:, 0, 0], TypeError),
    ("write_slots", lambda a: integers(a["g"].device, [0]), ValueError),
    ("fresh", lambda a: a["g"][:, 0, 0], TypeError),
    ("first_valid_slot", lambda a: -1, ValueError),
    ("first_valid_slot", lambda a: 0.5, TypeError),
    ("out", lambda a: a["v"], ValueError),
    ("out", lambda a: a["out"].half(), TypeError),
    ("out", lambda a: torch.zeros_like(a["out"], requires_grad=True), RuntimeError),
    ("error_flag", lambda a: integers(a["g"].device, [0], torch.int64), TypeError),
    ("error_flag", lambda a: integers(a["g"].device, []), ValueError),
    ("kernel", lambda a: "fastest", ValueError),
    ("kernel", lambda a: 3, TypeError),
]

CONV_FAULTS = [
    ("x", lambda a: None, ValueError),
    ("x", lambda a: a["x"][0], ValueError),
    ("weight", lambda a: a["weight"][:, None], ValueError),
    ("weight", lambda a: None, ValueError),
    ("bias", lambda a: a["weight"][1:, 0], ValueError),
    ("residual", lambda a: a["x"].half(), TypeError),
    ("activation", lambda a: "gelu", ValueError),
    ("seq_idx", lambda a: a["x"][..., 0], TypeError),
    ("ring_positions", lambda a: integers(a["x"].device, [0]), ValueError),
    ("initial_state", lambda a: a["initial_state"][..., :2].clone(), ValueError),
    ("out", lambda a: a["out"][:, 1:], ValueError),
]


def ids(faults):
    return [f"{name}-{index}" for index, (name, _, _) in enumerate(faults)]


def rule_arguments(device):
    inputs, state = rule_inputs(device), random(device, 2, 4, 16, 24)
    out = torch.ones_like(inputs["v"])
    return {**inputs, "initial_state": state, "final_state": state, "out": out}


def assert_refused(function, arguments, changes, exception, message):
    written = [arguments["final_state"], arguments["out"]]
    before = [(tensor.clone(), tensor._version) for tensor in written]
    with pytest.raises(exception, match=message):
        function(**arguments | changes)
    for tensor, (values, version) in zip(written, before, strict=True):
        assert torch.equal(tensor, values)
        assert tensor._version == version


@pytest.mark.parametrize(("name", "spoil", "exception"), RULE_FAULTS, ids=ids(RULE_FAULTS))
def test_delta_rule(device, name, spoil, exception):
    arguments = rule_arguments(device)
    changes = {name: spoil(arguments)}
    assert_refused(delta_rule, arguments, changes, exception, f"^delta_rule: {name}: expected")


@pytest.mark.parametrize(("name", "spoil", "exception"), CONV_FAULTS, ids=ids(CONV_FAULTS))
def test_causal_conv1d(device, name, spoil, exception):
    x, weight, state = random(device, 2, 5, 8), random(device, 8, 4), random(device, 2, 8, 3)
    arguments = {"x": x, "weight": weight, "out": torch.ones_like(x)}
    arguments.update(initial_state=state, final_state=state)
    changes = {name: spoil(arguments)}
    assert_refused(causal_conv1d, arguments, changes, exception, f"^causal_conv: {name}: expected")


@pytest.mark.parametrize("name", ["q", "v"])
@pytest.mark.parametrize("value", [None, torch.zeros(3)], ids=["none", "rank"])
def test_what_sizes_the_outputs_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^delta_rule: {name}: expected"):
        delta_rule(**rule_inputs("cpu") | {name: value})


def test_slots_need_a_pool_to_write(device):
    changes = {"read_slots": integers(device, [1, 0]), "final_state": True}
    assert_refused(delta_rule, rule_arguments(device), changes, ValueError, "final_state: expected")


@pytest.mark.parametrize("name", ["read_slots", "write_slots"])
def test_a_slot_past_the_pool_on_the_host(name):
    changes = {name: integers("cpu", [0, 2])}
    assert_refused(delta_rule, rule_arguments("cpu"), changes, ValueError, f": {name}: expected")


@pytest.mark.parametrize("name", ["k", "error_flag"])
def test_mixed_devices(cuda, name):
    arguments = rule_arguments(cuda)
    changes = {name: arguments["k"].cpu() if name == "k" else integers("cpu", [0])}
    assert_refused(delta_rule, arguments, changes, RuntimeError, f": {name}: expected the device")


def test_bad_indices_on_the_device_set_the_flag(cuda):
    flag, pool = integers(cuda, [0]), random(cuda, 2, 4, 16, 24)
    before = pool.clone()
    common = {**rule_inputs(cuda, batch=1), "initial_state": pool, "error_flag": flag}
    delta_rule(**common, cu_seqlens=integers(cuda, [0, 4, 9]))
    assert flag.item() == 0
    delta_rule(**common, cu_seqlens=integers(cuda, [0, 4, 99]))
    assert flag.item() == deltakern.BAD_LENGTHS
    delta_rule(**common, final_state=pool, read_slots=integers(cuda, [2]))
    assert flag.item() == deltakern.BAD_LENGTHS | deltakern.BAD_SLOT
    assert torch.equal(pool, before)
