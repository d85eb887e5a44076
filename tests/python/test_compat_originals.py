"""Against the real packages, where they are installed. No Triton kernel is ever compiled."""

import importlib
import inspect
import sys

import pytest
import torch

import oracles
from deltakern.compat import causal_conv1d as dao
from deltakern.compat import fla
from gradients import assert_like_oracle
from oracles import assert_close, integers, random, rule_inputs

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")

HOMES = {
    "fla.ops.gated_delta_rule": "chunk_gated_delta_rule chunk_gdn fused_gdn_gate "
    "fused_recurrent_gated_delta_rule fused_recurrent_gdn",
    "fla.ops.kda": "chunk_kda fused_kda_gate fused_recurrent_kda",
    "fla.ops.gdn2": "chunk_gdn2 fused_recurrent_gdn2",
    "fla.modules": "FusedRMSNormGated FusedRMSNormSwishGate ShortConvolution",
    "fla.modules.causal_conv1d": "causal_conv1d causal_conv1d_update",
    "fla.modules.norm.fused_norm_gate": "rms_norm_gated",
    "causal_conv1d": "causal_conv1d_fn causal_conv1d_update",
    "causal_conv1d.causal_conv1d_varlen": "causal_conv1d_varlen_states",
}


def original(module):
    return pytest.importorskip(module, reason=f"needs {module}", exc_type=ImportError)


def signature(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def test_every_name_has_a_home():
    names = {name for names in HOMES.values() for name in names.split()}
    assert {*fla.__all__, *dao.__all__} - names == {"register_backend", "unregister_backend"}


@pytest.mark.parametrize("home", HOMES)
def test_signatures_are_the_originals(home):
    for name in HOMES[home].split():
        ours, theirs = getattr(fla if "fla" in home else dao, name), getattr(original(home), name)
        assert signature(ours) == signature(theirs), name
        for method in filter(callable, vars(theirs).values()) if inspect.isclass(theirs) else ():
            if not method.__name__.startswith("_"):
                assert signature(getattr(ours, method.__name__)) == signature(method), method


@pytest.mark.parametrize("home", [home for home in HOMES if home.startswith("fla.ops")])
def test_no_rule_of_flas_is_missing(home):
    assert {name for name in original(home).__all__ if "naive" not in name} <= {*fla.__all__}


class ReachedTritonError(Exception):
    pass


@pytest.fixture
def registered(monkeypatch):
    def launch(*_):
        raise ReachedTritonError

    original("fla.backends")
    kernels = importlib.import_module("triton.runtime.jit").KernelInterface
    monkeypatch.setattr(kernels, "__getitem__", launch)
    monkeypatch.setenv("FLA_FLASH_QLA", "0")
    fla.register_backend()
    yield
    fla.unregister_backend()


def test_the_back_end_can_be_undone_and_redone(registered, device):
    rule, inputs = original("fla.ops.kda").chunk_kda, rule_inputs(device, "kda")
    fla.unregister_backend()
    with pytest.raises(ReachedTritonError):
        rule(**inputs)
    fla.register_backend()
    fla.register_backend()
    assert_like_oracle(lambda **x: rule(**x, output_final_state=True), oracles.rule, inputs)


def test_what_the_back_end_declines_stays_with_fla(registered, device, launches):
    inputs, x = rule_inputs(device), random(device, 3, 8)
    with pytest.raises(ReachedTritonError):
        original("fla.ops.gated_delta_rule").chunk_gdn(**inputs, a_new_option=True)
    with pytest.raises(ReachedTritonError):
        original("fla.modules").FusedLayerNormGated(8, device=device)(x, x)
    state, slots = random(device, 2, 4, 16, 24), integers(device, [1, 0])
    with pytest.raises(ReachedTritonError):
        original("fla.ops.kda.fused_recurrent").fused_recurrent_kda_fwd(
            **rule_inputs(device, "kda"), initial_state=state, ssm_state_indices=slots
        )
    assert not launches("delta_rule")
    assert not launches("gated_norm")


def test_a_long_call_with_no_chunked_kernel_stays_with_fla(registered, cuda):
    with pytest.raises(ReachedTritonError):
        original("fla.ops.gated_delta_rule").chunk_gdn(**rule_inputs(cuda, tokens=65))


def test_flas_convolution_on_the_back_end(registered, device):
    shapes = {"x": (2, 9, 8), "residual": (2, 9, 8), "weight": (8, 4), "initial_state": (2, 8, 4)}
    inputs = {name: random(device, *shape) for name, shape in (shapes | {"bias": (8,)}).items()}
    convolve = original("fla.modules.causal_conv1d").causal_conv1d

    def expected(residual, **given):
        y, state = oracles.conv(**given, activation="silu", keep=4)
        return y + residual, state

    assert_like_oracle(
        lambda **given: convolve(**given, activation="silu", output_final_state=True),
        expected,
        inputs,
    )


def test_flas_norms_on_the_back_end_even_if_it_goes_before_the_backward(registered, device):
    norms = original("fla.modules.norm.fused_norm_gate")
    inputs = {name: random(device, 2, 3, 8) for name in ("x", "z", "residual")}
    inputs |= {"weight": random(device, 8), "bias": random(device, 8)}

    def with_linear(x, z, weight, bias, residual, linear):
        return norms.rms_norm_gated_linear(x, z, weight, bias, linear, residual=residual)

    assert_like_oracle(
        with_linear,
        lambda linear, **given: oracles.gated_norm(**given)[0] @ linear.T,
        inputs | {"linear": random(device, 5, 8)},
    )

    def unregistering(z, **given):
        fla.register_backend()
        result = norms.rms_norm_gated(g=z, **given, prenorm=True)
        fla.unregister_backend()
        return result

    assert_like_oracle(unregistering, oracles.gated_norm, inputs)


def test_flas_gated_deltanet_trains_on_the_back_end(registered, device):
    layer_class = original("fla.layers.gated_deltanet").GatedDeltaNet
    layer = layer_class(32, head_dim=16, num_heads=2, num_v_heads=4, layer_idx=0).to(device)
    ends = integers(device, [0, 4, 9])

    def ours(x, **parameters):
        return torch.func.functional_call(layer, parameters, (x,), {"cu_seqlens": ends})[0]

    def expected(x, **p):
        def project(name):
            return x @ p[f"{name}_proj.weight"].T

        def convolve(name, size):
            weight = p[f"{name}_conv1d.weight"][:, 0]
            y, _ = oracles.conv(project(name), weight, activation="silu", cu_seqlens=ends)
            return y.unflatten(2, (-1, size))

        g = oracles.softplus_decay(project("a"), p["A_log"], p["dt_bias"])
        tokens = (convolve("q", 16), convolve("k", 16), convolve("v", 32))
        o, _ = oracles.rule(*tokens, g, project("b").sigmoid(), normalize_qk=True, cu_seqlens=ends)
        y, _ = oracles.gated_norm(o, project("g").view(o.shape), p["o_norm.weight"], eps=1e-5)
        return y.flatten(2) @ p["o_proj.weight"].T

    assert_like_oracle(ours, expected, {"x": random(device, 1, 9, 32), **layer.state_dict()})


def test_flas_kda_layer_decodes_as_it_prefills(registered, device, launches):
    layer_class = original("fla.layers.kda").KimiDeltaAttention
    layer = layer_class(32, head_dim=16, num_heads=2, layer_idx=0).to(device).eval()
    x, cache = random(device, 2, 7, 32), original("fla.models.utils").Cache()
    expected = layer(x)[0]
    with torch.no_grad():
        parts = [layer(part, None, cache, use_cache=True)[0] for part in x.split([5, 1, 1], 1)]
    assert_close(torch.cat(parts, dim=1), expected)
    assert sum(launches("delta_rule").values()) == 4


def test_flas_gdn2_step_on_the_back_end(registered, device):
    inputs = rule_inputs(device, "gdn2", sizes=(4, 4, 16, 24))
    o, _ = original("fla.ops.gdn2").fused_recurrent_gdn2(*inputs.values())
    assert_close(o, oracles.rule(**inputs)[0])


def test_registering_says_why_it_cannot(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla.backends", None)
    with pytest.raises(RuntimeError, match=r"needs fla\.backends\.register of fla-core"):
        fla.register_backend()
    monkeypatch.setenv("FLA_DISABLE_BACKEND_DISPATCH", "1")
    with pytest.raises(RuntimeError, match="FLA_DISABLE_BACKEND_DISPATCH"):
        fla.register_backend()
