"""Gradients under torch.compile, CUDA graphs and torch.func; meta tensors; opcheck."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import oracles
from deltakern.torch import causal_conv1d, delta_rule, delta_rule_summary, gated_rms_norm
from gradients import assert_gradients, assert_same_bits, gradients, weights, with_leaves
from layers import mixer, mixer_inputs
from oracles import assert_close, error, integers, random, rule_inputs

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")


def test_one_compiled_graph_trains_at_two_lengths(device, compile_whole):
    compiled = compile_whole(torch.autocast(device, torch.bfloat16)(mixer))
    for tokens in (9, 70):
        arguments = mixer_inputs(device, tokens, sequences=2)
        arguments |= {
            "qkv": arguments["qkv"].float(),
            "cu_seqlens": integers(device, [0, 4, tokens]),
        }
        with torch.autocast(device, torch.bfloat16):
            expected = gradients(mixer, arguments)
        assert_same_bits(gradients(compiled, arguments), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_compiled_step_that_advances_its_state_has_the_right_gradients(device):
    # Inductor, as it drops copies. This graph leaves it no C++ to compile.
    @torch.compile(fullgraph=True, options={"cpp.vec_isa_ok": False})
    def step(inputs, state):
        return delta_rule(**inputs, initial_state=state, final_state=state)[0]

    def stepwise(**inputs):
        state = start.clone()
        o = step(inputs, state)
        return o, state

    start = random(device, 2, 4, 16, 24)
    assert_gradients(
        stepwise, lambda **inputs: oracles.rule(**inputs, initial_state=start), rule_inputs(device)
    )


def test_a_compiled_pool_works_with_gradients_on_and_refuses_them(device, compile_whole):
    x, weight, start = random(device, 1, 2, 8), random(device, 8, 4), random(device, 3, 8, 3)
    slots = integers(device, [1])

    @compile_whole
    def step(start):
        pool = start * 2
        return causal_conv1d(x, weight, initial_state=pool, final_state=pool, read_slots=slots)[1]

    pool = step(start.requires_grad_())
    assert_close(pool[1:2], oracles.conv(x, weight, initial_state=2 * start[1:2])[1])
    with pytest.raises(NotImplementedError, match="through slots"):
        pool.sum().backward()


def test_a_cuda_graph_of_both_passes_replays_with_new_boundaries(cuda):
    boundaries = integers(cuda, [0, 64, 128])
    leaves = with_leaves(mixer_inputs(cuda, 128, sequences=2))

    def step():
        results = mixer(**leaves, cu_seqlens=boundaries)
        loss = sum(result.float().square().sum() for result in results)
        return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    boundaries.copy_(integers(cuda, [0, 1, 128]))
    graph.replay()
    assert_same_bits(captured, step())


def test_a_backward_runs_on_the_stream_of_its_forward(cuda):
    arguments = mixer_inputs(cuda, 70)
    expected = gradients(mixer, arguments, used=[0])
    leaves = with_leaves(arguments)
    wanted, incoming = weights(arguments["z"], 0), torch.zeros_like(arguments["z"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        y = mixer(**leaves)[0]
        torch.cuda._sleep(50_000_000)  # A kernel on any other stream would read the zeros.
        y.backward(incoming.copy_(wanted))
    torch.cuda.synchronize()
    assert_same_bits({name: leaf.grad for name, leaf in leaves.items()}, expected)


def outlines(arguments):
    leaves = with_leaves(arguments)
    results = mixer(**leaves)
    found = torch.autograd.grad(sum(r.sum() for r in results), list(leaves.values()))
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in (*results, *found)]


def test_meta_and_fake_tensors_get_the_shapes_of_real_ones(launches):
    arguments = mixer_inputs("cpu")
    meta = outlines({name: tensor.to("meta") for name, tensor in arguments.items()})
    with FakeTensorMode() as mode:
        fake = outlines({name: mode.from_tensor(tensor) for name, tensor in arguments.items()})
    assert launches("delta_rule") == {}
    assert meta == fake == outlines(arguments)


def test_meta_tensors_in_place_and_malformed():
    inputs, state = rule_inputs("meta"), random("meta", 2, 4, 16, 24)
    assert delta_rule(**inputs, initial_state=state, final_state=state)[1] is state
    with pytest.raises(RuntimeError, match=r"^delta_rule: final_state: expected the device of q"):
        delta_rule(**inputs, final_state=torch.zeros(2, 4, 16, 24))
    with pytest.raises(ValueError, match=r"^delta_rule: .* wrong rank"):
        delta_rule(**inputs | {"q": inputs["q"][0]})


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "deltakern":
            self.calls[op] = arguments
        return op(*arguments, **keywords or {})


def small_call(op, device):
    state = random(device, 2, 4, 16, 24)
    x, weight, history = random(device, 2, 8, 5).mT, random(device, 8, 4), random(device, 2, 8, 3)
    summary = {name: t for name, t in rule_inputs(device).items() if name != "q"}
    return {
        "delta_rule": (delta_rule, rule_inputs(device) | {"initial_state": state}, "final_state"),
        "causal_conv": (
            causal_conv1d,
            {"x": x, "weight": weight, "initial_state": history},
            "final_state",
        ),
        "gated_norm": (gated_rms_norm, {"x": x, "z": -x, "residual": 2 * x}, "sum"),
        "delta_rule_summary": (delta_rule_summary, summary, None),
    }[op]


@pytest.mark.parametrize("op", ["delta_rule", "causal_conv", "gated_norm", "delta_rule_summary"])
def test_opcheck(device, op):
    function, arguments, target = small_call(op, device)
    written = (
        {target: list(arguments.values())[-1]} if target else {"error_flag": integers(device, [0])}
    )
    with Recorder() as recorder:
        gradients(function, arguments)
        function(**arguments, **written)
    backward = f"{op.removesuffix('_summary')}_backward"
    assert [call.name() for call in recorder.calls] == [
        f"deltakern::{name}" for name in (op, backward, f"{op}_")
    ]
    for call, recorded in recorder.calls.items():
        trains = call.name() == f"deltakern::{op}"
        values = [
            value.detach().requires_grad_(trains and value.is_floating_point())
            if torch.is_tensor(value)
            else value
            for value in recorded
        ]
        torch.library.opcheck(call, tuple(values))


def test_func_grad_jacrev_and_vjp(device):
    def loss(arguments):
        return sum((r * weights(r, seed)).sum() for seed, r in enumerate(delta_rule(**arguments)))

    arguments = rule_inputs(device)
    expected = gradients(delta_rule, arguments)
    assert_same_bits(torch.func.grad(loss)(arguments), expected)
    assert_same_bits(torch.func.jacrev(loss)(arguments), expected)
    value, pull = torch.func.vjp(loss, arguments)
    with torch.no_grad():
        assert_same_bits(pull(torch.ones_like(value))[0], expected)


def test_vmap_gives_gradients_per_sample(device):
    def loss(weight, x, function=causal_conv1d):
        return function(x[None], weight, activation="silu")[0].square().sum()

    weight, samples = random(device, 8, 4), random(device, 3, 5, 8)
    found = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weight, samples)
    expected = [torch.func.grad(loss)(weight, x, oracles.conv) for x in samples]
    assert error(found, torch.stack(expected)) < 1e-5


def test_torch_compile_leaves_a_func_transform_to_eager_mode():
    x, z = random("cpu", 8), random("cpu", 8)
    first = torch.func.grad(lambda x: gated_rms_norm(x, z).sum())
    assert torch.equal(torch.compile(first, backend="aot_eager")(x), first(x))


def test_func_refuses_a_second_derivative():
    z = random("cpu", 8)
    first = torch.func.grad(lambda x: gated_rms_norm(x, z).sum())
    with pytest.raises(NotImplementedError, match="a second derivative"):
        torch.func.grad(lambda x: first(x).sum())(random("cpu", 8))
