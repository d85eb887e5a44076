import pytest
import torch

import deltakern
import oracles
from deltakern.torch import delta_rule, delta_rule_summary
from gradients import assert_gradients, gradcheck
from oracles import assert_close, integers, random, rule_inputs

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")


def summary_inputs(*args, **kwargs):
    return {name: x for name, x in rule_inputs(*args, **kwargs).items() if name != "q"}


def expected_summary(k, v, **others):
    """The recurrence from zeros, and from the identity with nothing written."""
    _, offset = oracles.rule(k, k, v, **others)
    others.pop("write", None)
    zeros = torch.zeros(*v.shape[:3], k.shape[3])
    _, transition = oracles.rule(k, k, zeros, **others, initial_state=torch.eye(k.shape[3]))
    return transition, offset


@pytest.mark.parametrize("kind", ["gdn", "kda", "gdn2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_rule_matches_the_recurrence(device, kind, dtype):
    inputs = summary_inputs(device, kind, dtype, tokens=70, sizes=(1, 2, 128, 64))
    transition, offset = delta_rule_summary(**inputs)
    expected_transition, expected_offset = expected_summary(**inputs)
    assert transition.dtype == offset.dtype == torch.float32
    assert_close(offset, expected_offset, dtype)
    # Where the transition has decayed below the identity's rounding, that stands in for its norm.
    rounding = 2**-11 if dtype == torch.float16 else 2**-24
    norm = max(expected_transition.norm(), rounding * (2 * 2 * 128) ** 0.5)
    assert (oracles.wide(transition) - expected_transition).norm() / norm <= oracles.LIMITS[dtype]


@pytest.mark.parametrize("layout", ["kv", "vk"])
@pytest.mark.parametrize("form", ["softplus", "bounded"])
def test_it_acts_on_a_state_as_the_delta_rule_does(layout, form):
    arguments = summary_inputs("cpu", "gdn2", torch.float64) | {
        "normalize_qk": True,
        "qk_eps": 0.5,
        "decay_form": form,
        "A_log": random("cpu", 4) - 2,
        "dt_bias": random("cpu", 4, 16),
        "lower_bound": -0.5 if form == "bounded" else None,
        "gate_form": "twice_sigmoid",
        "head_order": "tiled",
        "state_layout": layout,
    }
    transition, offset = delta_rule_summary(**arguments)
    state = torch.randn_like(offset)
    carried = transition @ state if layout == "kv" else state @ transition
    assert_close(carried + offset, delta_rule(arguments["k"], **arguments, initial_state=state)[1])


def test_packed_segments_compose_into_the_whole(device):
    inputs = summary_inputs(device, "kda", batch=1, tokens=20)
    cuts = integers(device, [0, 7, 7, 20])
    transitions, offsets = map(oracles.wide, delta_rule_summary(**inputs, cu_seqlens=cuts))
    assert torch.equal(transitions[1], torch.eye(16).double().expand(4, 16, 16))
    assert not offsets[1].any()
    transition, offset = delta_rule_summary(**inputs)
    assert_close(transition[0], transitions[2] @ transitions[0])
    assert_close(offset[0], transitions[2] @ offsets[0] + offsets[2])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"value_decay": torch.zeros(2, 9, 4, 24)}, ValueError, "value_decay: .* its own"),
        ({"beta": torch.zeros(2, 9, 4, 24)}, ValueError, "beta: .* its own"),
        ({"k": None}, ValueError, "k: expected a tensor"),
        ({"k": torch.zeros(9, 2, 16)}, ValueError, "k: expected shape"),
        ({"v": [1.0]}, TypeError, "v: expected a tensor"),
        ({"v": torch.zeros(2, 9, 4, 24).half()}, TypeError, "v: expected the dtype of k"),
        ({"A_log": torch.zeros(4)}, ValueError, "A_log: expected none"),
        ({"state_layout": "k"}, ValueError, "state_layout: expected one of"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=f"^delta_rule_summary: {message}"):
        delta_rule_summary(**summary_inputs("cpu") | change)


def test_explain_names_the_kernel_that_runs(device, launches):
    inputs = summary_inputs(device)
    plan = deltakern.explain(delta_rule_summary, **inputs)
    assert (plan.op, launches("delta_rule_summary")) == ("delta_rule_summary", {})
    delta_rule_summary(**inputs)
    assert (launches("delta_rule_summary"), launches("delta_rule")) == ({plan.kernel: 1}, {})


def test_one_compiled_graph_serves_two_lengths(device):
    torch.compiler.reset()
    compiled = torch.compile(delta_rule_summary, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (9, 21):
            inputs = summary_inputs(device, tokens=tokens)
            assert all(map(torch.equal, compiled(**inputs), delta_rule_summary(**inputs)))


@pytest.mark.parametrize("kind", ["gdn", "kda", "gdn2"])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["transition", "offset", "both"])
def test_gradients(device, kind, used):
    assert_gradients(delta_rule_summary, expected_summary, summary_inputs(device, kind), used=used)


def test_gradcheck_with_raw_gates_in_packed_segments():
    inputs = summary_inputs("cpu", "gdn2", batch=1, tokens=4, sizes=(1, 2, 3, 2))
    inputs |= {"A_log": random("cpu", 2), "dt_bias": random("cpu", 2, 3), "erase": None}
    inputs |= {"decay_form": "softplus", "gate_form": "sigmoid", "normalize_qk": True}
    inputs |= {"state_layout": "vk", "cu_seqlens": integers("cpu", [0, 1, 4])}
    gradcheck(delta_rule_summary, inputs)
