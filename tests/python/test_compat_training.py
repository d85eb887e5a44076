"""Gradients through the drop-in functions, and FLA's modules."""

import pytest
import torch
import torch.nn.functional as F

import oracles
from deltakern.compat import causal_conv1d as dao
from deltakern.compat import fla
from gradients import assert_like_oracle, assert_same_bits, gradients
from oracles import assert_close, integers, random, rule_inputs

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
@pytest.mark.parametrize("kind", ["gdn", "kda", "gdn2"])
def test_rules_with_every_option(device, form, kind):
    inputs = rule_inputs(device, kind, batch=1)
    inputs["A_log"] = random(device, 4) - 2
    inputs["dt_bias"] = random(device, 4 if kind == "gdn" else 64)
    inputs["initial_state"] = random(device, 2, 4, 24, 16)
    packed = {"cu_seqlens": integers(device, [0, 4, 9])}
    flags = ["output_final_state", "use_qk_l2norm_in_kernel", "use_gate_in_kernel", "state_v_first"]
    flags += [] if kind == "gdn2" else ["use_beta_sigmoid_in_kernel", "allow_neg_eigval"]

    def ours(**given):
        given = {{"erase": "b", "write": "w"}.get(name, name): x for name, x in given.items()}
        return getattr(fla, f"{form}_{kind}")(**given, **packed, **dict.fromkeys(flags, True))

    def expected(g, A_log, dt_bias, initial_state, **given):
        if "beta" in given:
            given["beta"] = 2 * given["beta"].sigmoid()
        given.update(g=oracles.softplus_decay(g, A_log, dt_bias), initial_state=initial_state.mT)
        o, state = oracles.rule(**given, **packed, normalize_qk=True)
        return o, state.mT

    assert_like_oracle(ours, expected, inputs)


def test_three_decays_at_once(device):
    inputs = rule_inputs(device) | {"A_log": random(device, 4) - 2, "dt_bias": random(device, 4)}
    inputs["gk"], inputs["gv"] = (-0.1 * random(device, 2, 9, 4, n).abs() for n in (16, 24))

    def expected(g, A_log, dt_bias, gk, gv, **given):
        g = gk + oracles.softplus_decay(g, A_log, dt_bias)[..., None]
        return oracles.rule(**given, g=g, value_decay=gv)[0]

    assert_like_oracle(
        lambda **given: fla.fused_recurrent_gdn(**given, use_gate_in_kernel=True)[0],
        expected,
        inputs,
    )


def test_gates(device):
    head = {"g": random(device, 2, 5, 4), "A_log": random(device, 4), "dt_bias": random(device, 4)}
    channel = head | {"g": random(device, 2, 5, 4, 3), "dt_bias": random(device, 12)}

    def softplus(g, **parameters):
        return oracles.softplus_decay(g, **parameters)

    assert_like_oracle(fla.fused_gdn_gate, softplus, head)
    assert_like_oracle(fla.fused_kda_gate, softplus, channel)
    assert_like_oracle(
        lambda **given: fla.fused_kda_gate(**given, lower_bound=-3.0),
        lambda g, **parameters: oracles.bounded_decay(g, **parameters, bound=-3.0),
        channel,
    )
    assert fla.fused_kda_gate(channel["g"], output_dtype=torch.half).dtype == torch.half
    with pytest.raises(ValueError, match=r"fused_kda_gate: dt_bias: .*\[4, 3\], got \[4\]"):
        fla.fused_kda_gate(channel["g"], dt_bias=head["dt_bias"])


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_extreme_gates_have_finite_gradients(lower_bound):
    g = torch.tensor([[-200.0, 0.0, 200.0]], requires_grad=True)
    A_log = torch.tensor([100.0], requires_grad=True)
    decay = fla.fused_kda_gate(g, A_log, lower_bound=lower_bound).exp()
    assert decay[0, 0] == 1
    assert all(x.isfinite().all() for x in torch.autograd.grad(decay.sum(), (g, A_log)))


def conv_inputs(device, batch=2):
    shapes = {"x": (batch, 9, 8), "weight": (8, 4), "bias": (8,), "initial_state": (2, 8, 4)}
    return {name: random(device, *shape) for name, shape in shapes.items()}


def test_flas_convolution(device):
    inputs = conv_inputs(device, batch=1) | {"residual": random(device, 1, 9, 8)}
    options = {"activation": "silu", "cu_seqlens": integers(device, [0, 2, 9])}

    def ours(x, residual, **given):
        x, residual = (tensor.unflatten(2, (2, 4)) for tensor in (x, residual))
        y, state = fla.causal_conv1d(x, residual=residual, **given, **options, output_final_state=1)
        assert y.shape == x.shape
        return y.flatten(2), state

    def expected(residual, **given):
        y, state = oracles.conv(**given, **options, keep=4)
        return y + residual, state

    assert_like_oracle(ours, expected, inputs)


@pytest.mark.parametrize("own_output", [False, True])
def test_causal_conv1d_fn(device, own_output):
    inputs = conv_inputs(device)
    inputs["initial_state"] = inputs["initial_state"][..., 1:]

    def ours(x, weight, bias, initial_state):
        out = torch.empty_like(initial_state) if own_output else None
        y, state = dao.causal_conv1d_fn(x.mT, weight, bias, None, initial_state, True, out, "silu")
        return y.mT, state

    assert_like_oracle(ours, lambda **given: oracles.conv(**given, activation="silu"), inputs)


def test_causal_conv1d_varlen_states(device):
    ends = integers(device, [0, 2, 9])
    assert_like_oracle(
        lambda x: dao.causal_conv1d_varlen_states(x, ends, 3),
        lambda x: oracles.conv(x[None], torch.ones(8, 4), cu_seqlens=ends)[1],
        {"x": random(device, 9, 8)},
    )


def test_short_convolution_prefills_and_decodes(device):
    module = fla.ShortConvolution(8, 4, bias=True, device=device)
    assert {name: x.shape for name, x in module.state_dict().items()} == {
        "weight": (8, 1, 4),
        "bias": (8,),
    }
    x, mask = random(device, 2, 7, 8), integers(device, [[0, 0, 1, 1, 1], [1] * 5])
    masked = x * F.pad(mask, (0, 2), value=1)[..., None]
    y, state = oracles.conv(masked, module.weight[:, 0], module.bias, activation="silu", keep=4)
    first, cache = module(x[:, :5], mask=mask, output_final_state=True)
    with torch.no_grad():
        second, none = module(x[:, 5:6], cache=cache)
        ends = integers(device, [0, 1, 2])
        third, same = module(x[None, :, 6], cache=cache, output_final_state=True, cu_seqlens=ends)
    assert (none, same is cache, module.state_size) == (None, True, 32)
    assert_close(torch.cat([first, second, third.transpose(0, 1)], dim=1), y)
    assert_close(cache, state)


def test_as_many_tokens_as_sequences_need_not_be_a_step():
    module, x, cache = fla.ShortConvolution(8, 4), random("cpu", 1, 2, 8), random("cpu", 2, 8, 4)
    options = {"cu_seqlens": integers("cpu", [0, 0, 2])}
    y, _ = oracles.conv(x, module.weight[:, 0], activation="silu", initial_state=cache, **options)
    with torch.no_grad():
        assert_close(module(x, cache=cache, **options)[0], y)


@pytest.mark.parametrize("shape", [(8,), (2, 3, 4, 8), (2, 1, 3, 2, 8)], ids=str)
@pytest.mark.parametrize("activation", ["swish", "sigmoid"])
def test_gated_norm_with_every_option(device, shape, activation):
    inputs = {name: random(device, *shape) for name in ("x", "g", "residual")}
    inputs |= {name: random(device, 8) for name in ("weight", "bias")}
    options = {"activation": activation, "eps": 0.1}
    assert_like_oracle(
        lambda g, **given: fla.rms_norm_gated(g=g.view(-1, 8), **given, **options, prenorm=True),
        lambda g, **given: oracles.gated_norm(z=g, **given, **options),
        inputs,
    )


def test_gated_norm_modules(device):
    x, g = (random(device, 3, 8, dtype=torch.bfloat16) * scale for scale in (0.01, 1))
    module = fla.FusedRMSNormGated(8, device=device)
    assert list(module.state_dict()) == ["weight"]
    torch.nn.init.normal_(module.weight)
    assert_close(module(x, g), oracles.gated_norm(x, g, module.weight, eps=1e-5)[0])
    assert torch.equal(module(x, g, prenorm=True)[1], x)
    assert module(x, g, prenorm=True, residual_in_fp32=True)[1].dtype == torch.float32
    assert module(x, g, x, prenorm=True, residual_in_fp32=True)[1].dtype == torch.bfloat16
    plain = fla.FusedRMSNormSwishGate(8, elementwise_affine=False)
    assert not plain.state_dict()
    assert_close(plain(x, g), oracles.gated_norm(x, g, eps=1e-5)[0])
    with pytest.raises(ValueError, match="rms_norm_gated: g: "):
        module(x, g[:2])
    with pytest.raises(ValueError, match=r"activation: .*'gelu'"):
        fla.FusedRMSNormGated(8, activation="gelu")


def test_a_layer_of_drop_ins_compiles_whole():
    convolution, norm = fla.ShortConvolution(32, 4), fla.FusedRMSNormGated(16)

    def layer(x, g, beta):
        q = convolution(x)[0].unflatten(2, (2, 16))
        return norm(fla.chunk_gdn(q, q, q, g, beta, use_qk_l2norm_in_kernel=True)[0], q)

    inputs = {"x": random("cpu", 1, 9, 32), "g": -torch.rand(1, 9, 2), "beta": torch.rand(1, 9, 2)}
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same_bits(gradients(compiled, inputs), gradients(layer, inputs))
