import copy
import pickle

import pytest
import torch
from torch import nn

import deltakern
import mixers
from deltakern.torch import AffineLinear, GatedDeltaLayer
from oracles import LIMITS, assert_close, error, random, wide
from projections import BITS, quantized

HIDDEN = 64
INPUTS = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b")


def build(device, quantization=None, dtype=torch.float32, sizes=mixers.SIZES):
    """A layer, and the float64 matrices of its projections."""
    layer = GatedDeltaLayer(HIDDEN, *sizes, quantization=quantization, device=device, dtype=dtype)
    matrices = {}
    for name in (*INPUTS, "out_proj"):
        module = getattr(layer, name)
        if isinstance(module, AffineLinear):
            shape = (module.out_features, module.in_features, module.bits, module.group_size)
            (words, scales, biases), matrix = quantized(device, *shape, dtype)
            module.load_state_dict({"weight": words, "scales": scales / 2, "biases": biases / 2})
            matrices[name] = matrix / 2
        else:
            matrices[name] = wide(module.weight)
    layer.norm.weight.data.normal_()
    return layer, matrices


def oracle(layer, matrices, x, **options):
    qkv, z, a, b = (wide(x) @ matrices[name].T for name in INPUTS)
    small = (layer.conv1d.weight[:, 0], layer.A_log, layer.dt_bias, layer.norm.weight)
    z = z.unflatten(2, (layer.value_heads, -1))
    y, *_ = mixers.oracle(qkv, z, a, b, *map(wide, small), **options)
    return y.flatten(2) @ matrices["out_proj"].T


def in_parts(layer, x, lengths):
    state = layer.make_state(len(x))
    with torch.no_grad():
        y = torch.cat([layer(part, state) for part in x.split(lengths, dim=1)], dim=1)
    assert state.offset == x.shape[1]
    return y


WIDE = (*mixers.SIZES[:3], 16)  # out_proj then has whole groups.


@pytest.mark.parametrize("bits", BITS)
def test_quantized_prefill_and_decode(device, bits, launches):
    layer, matrices = build(device, (bits, 32), sizes=WIDE)
    x = random(device, 2, 21, HIDDEN)
    assert_close(in_parts(layer, x, [18, 1, 0, 2]), oracle(layer, matrices, x))
    state = layer.make_state(2)
    layer(x, state)
    deltakern.reset_counters()
    assert not layer(x[:, :1], state).requires_grad
    assert [sum(launches(op).values()) for op in ("affine_matmul", "mixer")] == [2, 1]


MIXED = {"in_proj_qkv": (4, 64), "in_proj_z": (8, 32), "out_proj": (4, 64)}


@pytest.mark.parametrize("quantization", [None, (4, 64), MIXED], ids=["dense", "4 bits", "mixed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_dtypes_and_formats(device, quantization, dtype):
    layer, matrices = build(device, quantization, dtype, WIDE)
    x = random(device, 1, 40, HIDDEN, dtype=dtype)
    y = in_parts(layer, x, [37, 1, 2])
    assert y.dtype == dtype
    factor = 1 if dtype == torch.float32 else 3  # docs/development.md says why.
    assert error(y, oracle(layer, matrices, x)) <= factor * LIMITS[dtype]


@torch.no_grad()
def test_a_pool_with_packed_prefill_and_rejected_drafts(device):
    layer, matrices = build(device)
    x, pool = random(device, 2, 9, HIDDEN), layer.make_state(4, journal_length=3)
    slots, ends, rejected = (torch.tensor(v, device=device) for v in ([3, 1], [0, 5, 10], [3, 3]))
    packed = layer(x[:, :5].reshape(1, 10, -1), pool, read_slots=slots, cu_seqlens=ends)
    layer(random(device, 2, 3, HIDDEN), pool, read_slots=slots)
    rest = layer(x[:, 5:], pool, read_slots=slots, rejected=rejected)
    assert_close(torch.cat([packed.view(2, 5, -1), rest], dim=1), oracle(layer, matrices, x))


def test_inference_sees_every_change_of_the_weights(device):
    layer, _ = build(device, sizes=WIDE)
    x = random(device, 1, 5, HIDDEN)

    def check():
        matrices = {name: wide(getattr(layer, name).weight) for name in (*INPUTS, "out_proj")}
        assert_close(in_parts(layer, x, [4, 1]), oracle(layer, matrices, x))

    check()
    layer(x).square().sum().backward()
    torch.optim.Adam(layer.parameters(), lr=0.02).step()
    check()
    layer.in_proj_z.weight = nn.Parameter(layer.in_proj_z.weight.flip(0))
    check()
    layer.load_state_dict(build(device, sizes=WIDE)[0].state_dict(), assign=True)
    check()
    layer.out_proj.weight.data = layer.out_proj.weight.T
    check()


@pytest.mark.parametrize(
    "move",
    [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), lambda m: m.double().float()],
    ids=["deepcopy", "pickle", "cast"],
)
def test_a_moved_layer_is_stacked_again(device, move, launches):
    layer, matrices = build(device, (4, 32), sizes=WIDE)
    x = random(device, 1, 3, HIDDEN)
    layer(x)
    layer = move(layer)
    deltakern.reset_counters()
    assert_close(layer(x), oracle(layer, matrices, x))
    assert sum(launches("affine_matmul").values()) == 2
    address = layer.in_proj_z.weight.data_ptr()
    assert layer.to(device).in_proj_z.weight.data_ptr() == address


def test_hooks_and_wrappers_of_projections_are_called(device):
    layer, matrices = build(device)
    x = random(device, 1, 3, HIDDEN)
    in_parts(layer, x, [3])
    hook = layer.in_proj_z.register_forward_hook(lambda *call: call[2] * 2)
    matrices["in_proj_z"] *= 2
    assert_close(in_parts(layer, x, [3]), oracle(layer, matrices, x))
    hook.remove()
    matrices["in_proj_z"] /= 2
    layer.out_proj = nn.Sequential(layer.out_proj, nn.ReLU())
    assert_close(in_parts(layer.to(device), x, [3]), oracle(layer, matrices, x).relu())


@pytest.mark.parametrize("quantization", [None, (4, 32)])
@pytest.mark.parametrize("grad", [False, True])
def test_a_refused_output_projection_leaves_the_state_alone(device, quantization, grad):
    layer, _ = build(device, quantization, sizes=WIDE)
    x, state = random(device, 1, 3, HIDDEN), layer.make_state()
    in_parts(layer, x, [3])
    layer.out_proj.weight.data = layer.out_proj.weight[:, 1:].clone()
    with torch.set_grad_enabled(grad), pytest.raises((ValueError, RuntimeError), match="shape"):
        layer(x, state)
    assert not any(tensor.any() for tensor in state.state_dict().values())


def test_strict_mode_refuses_the_output_projection_before_the_state_advances(device):
    layer, _ = build(device, (4, 32), sizes=(*mixers.SIZES[:3], 8))
    x, state = random(device, 1, 3, HIDDEN), layer.make_state()

    def fail(call):
        raise deltakern.LaunchError("out of luck")

    def only_out_proj(call):
        return None if call["x"].shape == (3, 32) else "another product"

    deltakern.register_kernel("affine_matmul", "no", fail, backend=device, supports=only_out_proj)
    try:
        with deltakern.set_strict(True), pytest.raises(deltakern.FallbackError, match="luck"):
            layer(x, state)
    finally:
        deltakern.unregister_kernel("affine_matmul", "no")
    assert not any(tensor.any() for tensor in state.state_dict().values())


@pytest.mark.parametrize(
    ("options", "exception", "text"),
    [
        ({"hidden_size": 0}, ValueError, "hidden_size"),
        ({"key_heads": 3}, ValueError, "key_heads"),
        ({"quantization": (7, 64)}, ValueError, "in_proj_qkv.bits"),
        ({"quantization": (4, 64)}, ValueError, "out_proj.group_size"),
        ({"quantization": 4}, TypeError, "quantization"),
        ({"quantization": {"conv1d": (4, 64)}}, ValueError, "quantization"),
    ],
)
def test_bad_configurations(options, exception, text):
    sizes = {"hidden_size": 64, "key_heads": 2, "value_heads": 4, "key_dim": 8, "value_dim": 8}
    with pytest.raises(exception, match=f"{text}: expected"):
        GatedDeltaLayer(**sizes | options)


def test_bad_calls():
    layer, x = build("cpu")[0], torch.ones(1, 2, HIDDEN)
    for bad, exception in ((None, TypeError), (x[0], ValueError), (x[..., 1:], ValueError)):
        with pytest.raises(exception, match="layer: x: expected"):
            layer(bad)
    with pytest.raises(TypeError, match="layer: out: expected"):
        layer(x, out=x)
    with pytest.raises(ValueError, match=r"state\.\w+: expected"):
        layer(x, layer.make_state(2))


@pytest.mark.parametrize("quantization", [None, (4, 32)])
def test_it_compiles_whole(device, quantization):
    layer, matrices = build(device, quantization, sizes=WIDE)
    x, state = random(device, 1, 6, HIDDEN), layer.make_state()
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad():
        y = torch.cat([compiled(part.clone(), state) for part in x.split([4, 2], dim=1)], dim=1)
    assert_close(y, oracle(layer, matrices, x))
    if quantization is None:
        weight = layer.in_proj_z.weight
        found, expected = (torch.autograd.grad(f(x).sum(), weight)[0] for f in (compiled, layer))
        assert_close(found, expected)


@pytest.mark.parametrize("quantization", [None, (4, 64)])
@torch.no_grad()
def test_a_graph_replays_decode(cuda, quantization):
    layer, _ = build(cuda, quantization, torch.bfloat16, (2, 4, 128, 128))
    layer.constant_weights = True
    x, state = random(cuda, 2, 3, HIDDEN, dtype=torch.bfloat16), layer.make_state(2)
    torch.cuda.synchronize()
    expected = [layer(token.clone(), state) for token in x.split(1, dim=1)]
    token, graph = x[:, :1].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(token, state)
    state.reset()
    for step, eager in enumerate(expected):
        token.copy_(x[:, step : step + 1])
        graph.replay()
        assert_close(y, eager)
