import pytest
import torch

import oracles
from deltakern.compat import fla
from oracles import assert_close, integers, random, rule_inputs, wide

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")

KINDS = {
    "chunk_gated_delta_rule": "gdn",
    "fused_recurrent_gated_delta_rule": "gdn",
    "chunk_kda": "kda",
    "fused_recurrent_kda": "kda",
    "chunk_gdn2": "gdn2",
    "fused_recurrent_gdn2": "gdn2",
}


def functions(part=""):
    return pytest.mark.parametrize("name", [name for name in KINDS if part in name])


def call(name, inputs, **options):
    renamed = {{"erase": "b", "write": "w"}.get(key, key): value for key, value in inputs.items()}
    return getattr(fla, name)(**renamed | {"output_final_state": True} | options)


def check(result, expected):
    assert_close(result[0], expected[0])
    assert_close(result[1], expected[1])


@functions()
def test_positional_order_and_defaults(device, name):
    inputs = rule_inputs(device, KINDS[name])
    leading = list(inputs.values())
    if name == "fused_recurrent_gated_delta_rule":
        leading[4:4] = [None, None]
    elif "recurrent" in name:
        leading += [None, None]
    o, state = getattr(fla, name)(*leading)
    assert state is None
    assert_close(o, oracles.rule(**inputs)[0])
    state = random(device, 2, 4, 16, 24)
    inputs["k"] *= 3
    check(
        getattr(fla, name)(*leading, 0.7, state, True, True),
        oracles.rule(**inputs, scale=0.7, initial_state=state, normalize_qk=True),
    )


@functions()
def test_packed_value_first_states(device, name):
    inputs, state = rule_inputs(device, KINDS[name], batch=1), random(device, 2, 4, 24, 16)
    packed = {"cu_seqlens": integers(device, [0, 4, 9], torch.int64)}
    expected = oracles.rule(**inputs, **packed, initial_state=state.mT)
    o, final = call(name, inputs, **packed, initial_state=state, state_v_first=True)
    check((o, final.mT), expected)
    with pytest.warns(DeprecationWarning, match="state_v_first"):
        o, final = call(name, inputs, **packed, initial_state=state, transpose_state_layout=True)
    check((o, final.mT), expected)


@functions()
def test_raw_decays(device, name):
    inputs = rule_inputs(device, KINDS[name])
    raw = inputs["g"]
    gate = {"A_log": random(device, 4), "dt_bias": random(device, raw[0, 0].numel())}
    check(call(name, inputs, **gate), oracles.rule(**inputs))
    check(
        call(name, inputs, **gate, use_gate_in_kernel=True),
        oracles.rule(**inputs | {"g": oracles.softplus_decay(raw, **gate)}),
    )
    if KINDS[name] != "gdn":
        safe = {"safe_gate": True} if "chunk" in name else {}
        check(
            call(name, inputs, **gate, **safe, use_gate_in_kernel=True, lower_bound=-5.0),
            oracles.rule(**inputs | {"g": oracles.bounded_decay(raw, **gate, bound=-5)}),
        )


@pytest.mark.parametrize("name", [name for name in KINDS if KINDS[name] != "gdn2"])
@pytest.mark.parametrize("negative", [False, True])
def test_raw_beta(device, name, negative):
    inputs = rule_inputs(device, KINDS[name])
    check(
        call(name, inputs, use_beta_sigmoid_in_kernel=True, allow_neg_eigval=negative),
        oracles.rule(**inputs | {"beta": (1 + negative) * wide(inputs["beta"]).sigmoid()}),
    )


@pytest.mark.parametrize("g", ["absent", "log", "raw"])
def test_the_recurrent_forms_decays_per_channel(device, g):
    inputs = rule_inputs(device) | {"beta": random(device, 2, 9, 4, 24).sigmoid()}
    gk, gv = -random(device, 2, 9, 4, 16).abs(), -random(device, 2, 9, 4, 24).abs()
    options, per_head = {}, wide(inputs["g"])
    if g == "absent":
        inputs["g"], per_head = None, 0 * per_head
    elif g == "raw":
        options = {"A_log": random(device, 4), "dt_bias": random(device, 4)}
        per_head = oracles.softplus_decay(inputs["g"], **options)
        options["use_gate_in_kernel"] = True
    check(
        call("fused_recurrent_gated_delta_rule", inputs, gk=gk, gv=gv, **options),
        oracles.rule(**inputs | {"g": wide(gk) + per_head[..., None]}, value_decay=gv),
    )


def test_the_sigmoid_of_an_absent_beta_is_that_of_one(device):
    inputs = rule_inputs(device)
    beta = torch.ones_like(inputs.pop("beta")).sigmoid()
    check(
        call("fused_recurrent_gated_delta_rule", inputs, use_beta_sigmoid_in_kernel=True),
        oracles.rule(**inputs, beta=beta),
    )


@functions("chunk")
def test_hints_change_nothing(device, name):
    inputs = rule_inputs(device, KINDS[name], batch=1) | {"cu_seqlens": integers(device, [0, 9])}
    hints = {"chunk_size": 32, "disable_recompute": True, "cu_seqlens_cpu": torch.tensor([0, 9])}
    hints["chunk_indices"] = integers(device, [[0, 0]])
    if name != "chunk_gdn2":
        hints.update(use_graph=True, max_num_seqs=1)
    assert all(map(torch.equal, call(name, inputs, **hints), call(name, inputs)))


@functions("chunk")
@pytest.mark.parametrize("packed", [False, True])
def test_intermediate_states(device, name, packed):
    inputs = rule_inputs(device, KINDS[name], batch=1 if packed else 2, tokens=40)
    state = random(device, 2, 4, 16, 24)
    start = {"initial_state": state, "cu_seqlens": integers(device, [0, 7, 40]) if packed else None}
    o, final, history = call(name, inputs, **start, return_intermediate_states=True, chunk_size=16)
    check((o, final), oracles.rule(**inputs, **start))

    def after(begin, end, state):
        part = {key: tensor[:, begin:end] for key, tensor in inputs.items()}
        return oracles.rule(**part, initial_state=state)[1]

    if packed:
        expected = [wide(state[:1])] + [after(7, end, state[1:]) for end in (7, 23, 39)]
    else:
        expected = [after(0, end, state) for end in (0, 16, 32)]
    assert_close(history, torch.stack(expected, dim=1))


@pytest.mark.parametrize(
    ("name", "options", "exception", "message"),
    [
        ("chunk_gated_delta_rule", {"cp_context": object()}, NotImplementedError, "cp_context"),
        ("chunk_gated_delta_rule", {"head_first": True}, ValueError, "head_first"),
        ("chunk_gated_delta_rule", {"lower_bound": -5}, TypeError, "got an .*'lower_bound'"),
        ("chunk_gated_delta_rule", {"use_gate_in_kernel": True}, TypeError, "A_log"),
        ("chunk_gated_delta_rule", {"k": None}, ValueError, "k: "),
        ("chunk_kda", {"allow_neg_eigval": True}, ValueError, "allow_neg_eigval"),
        ("chunk_kda", {"use_gate_in_kernel": True, "safe_gate": True}, ValueError, "lower_bound"),
        (
            "chunk_kda",
            {"use_gate_in_kernel": True, "dt_bias": torch.ones(4)},
            ValueError,
            "dt_bias",
        ),
        ("chunk_kda", {"chunk_size": 0}, ValueError, "chunk_size"),
        (
            "chunk_kda",
            {"use_graph": True, "return_intermediate_states": True},
            NotImplementedError,
            "return_intermediate_states",
        ),
        ("chunk_gdn2", {"b": torch.ones(2)}, ValueError, "b: "),
        ("fused_recurrent_gdn2", {"w": torch.ones(2)}, ValueError, "w: "),
        ("fused_recurrent_kda", {"ssm_state_indices": 0}, TypeError, "got an .*'ssm_state"),
        (
            "fused_recurrent_kda",
            {"state_v_first": True, "transpose_state_layout": True},
            ValueError,
            "transpose_state_layout",
        ),
        ("fused_recurrent_gated_delta_rule", {"gv": torch.ones(2)}, ValueError, "gv: "),
        ("fused_recurrent_gated_delta_rule", {"gk": torch.ones(2, 9, 4, 3)}, ValueError, "gk: "),
    ],
)
def test_refusals_use_flas_names(name, options, exception, message):
    with pytest.raises(exception, match=f"^{name}: {message}"):
        call(name, rule_inputs("cpu", KINDS[name]), **options)


@pytest.mark.parametrize("layout", ["token-last", "offset", "odd rows"])
def test_awkward_layouts_reach_the_same_kernel_as_dense_ones(device, layout, launches):
    inputs = rule_inputs(device, dtype=torch.bfloat16, tokens=130, sizes=(2, 2, 128, 128))
    expected, v = fla.chunk_gated_delta_rule(**inputs)[0], inputs["v"]
    inputs["v"] = {
        "token-last": v.transpose(1, 3).contiguous().transpose(1, 3),
        "offset": torch.cat([v.new_zeros(1), v.flatten()])[1:].view(v.shape),
        "odd rows": torch.cat([v, v[..., :2]], dim=-1)[..., :128],
    }[layout]
    assert torch.equal(fla.chunk_gated_delta_rule(**inputs)[0], expected)
    assert list(launches("delta_rule").values()) == [2]


def test_conv_keeps_w_columns_and_adds_the_residual_last(device):
    x, residual = random(device, 1, 9, 8), random(device, 1, 9, 8)
    weight, bias, state = random(device, 8, 4), random(device, 8), random(device, 2, 8, 4)
    ends = integers(device, [0, 2, 9])
    y, final = fla.causal_conv1d(x, weight, bias, residual, state, True, "silu", "cuda", ends)
    expected = oracles.conv(
        x, weight, bias, activation="silu", initial_state=state, cu_seqlens=ends, keep=4
    )
    check((y, final), (expected[0] + wide(residual), expected[1]))
    y, final = fla.causal_conv1d(x, weight, seq_idx=integers(device, [[0] * 2 + [1] * 7]))
    assert final is None
    assert_close(y, oracles.conv(x, weight, cu_seqlens=ends)[0])


@pytest.mark.parametrize("shape", [(3, 8), (3, 1, 8), (1, 3, 8), (3, 1, 2, 4)], ids=str)
def test_conv_update_takes_one_token_of_each_sequence(device, shape):
    x, residual = random(device, *shape), random(device, *shape)
    weight, bias, cache = random(device, 8, 4), random(device, 8), random(device, 3, 8, 4)
    expected = oracles.conv(
        x.view(3, 1, 8), weight, bias, activation="swish", initial_state=cache, keep=4
    )
    y, returned = fla.causal_conv1d_update(x, cache, residual, weight, bias, "swish")
    assert returned is cache
    check((y, cache), (expected[0].view(shape) + wide(residual), expected[1]))


def test_conv_refusals():
    x, weight, cache = torch.ones(2, 3, 8), torch.ones(8, 4), torch.zeros(2, 8, 4)
    with pytest.raises(ValueError, match="causal_conv1d: backend"):
        fla.causal_conv1d(x, weight, backend="metal")
    with pytest.raises(NotImplementedError, match="causal_conv1d: cp_context"):
        fla.causal_conv1d(x, weight, cp_context=object())
    with pytest.raises(ValueError, match="causal_conv1d_update: x: "):
        fla.causal_conv1d_update(x, cache, weight=weight)
    with pytest.raises(TypeError, match="causal_conv1d_update: weight: "):
        fla.causal_conv1d_update(x[:, 0], cache)
    with pytest.raises(ValueError, match="causal_conv1d_update: cache: "):
        fla.causal_conv1d_update(x[:, 0], cache[:1], weight=weight)
    assert not cache.any()
