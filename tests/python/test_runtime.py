"""Processes, threads, streams, graphs and torch.compile, without gradients."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import deltakern
import oracles
from deltakern.compat import fla
from deltakern.torch import causal_conv1d, delta_rule
from oracles import assert_close, integers, random, rule_inputs

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")

TUNED = {"dtype": torch.bfloat16, "sizes": (1, 2, 128, 128)}

FRESH_PROCESS = """
import os, signal, sys, torch
from deltakern.torch import delta_rule, gated_delta_mixer, linear_attention

device = sys.argv[1]
torch.set_num_threads(2)
x = torch.nn.functional.normalize(torch.randn(1, 300, 8, 64), dim=-1)
y = x.to(device, torch.bfloat16)
filters = y.new_ones(192, 4)

def every_pass(part):
    gates = part[..., :1, 0], part[..., :1, 1]
    inputs = (part[:, :, :3].flatten(2), part[:, :, :1], *gates, filters)
    leaf = inputs[0].clone().requires_grad_()
    heads = leaf.unflatten(2, (3, 64))
    results = [delta_rule(part, part, part)[0], linear_attention(heads, None, heads)[0]]
    for qkv in (inputs[0], leaf):  # With a gradient it runs as the three ops.
        results.append(gated_delta_mixer(qkv, *inputs[1:], None, None, None, key_heads=1))
    total = sum(result.sum() for result in results)
    return total.isfinite() and torch.autograd.grad(total, leaf)[0].isfinite().all()

every_pass(y)
modules = set(sys.modules)
for tokens in range(1, 101):
    assert every_pass(y[:, :tokens]), tokens
assert set(sys.modules) == modules, set(sys.modules) - modules
assert "torch._dynamo" not in modules

expected = delta_rule(x, x, x)[1][0, :, :4].tolist()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int(delta_rule(x, x, x)[1][0, :, :4].tolist() != expected))
assert os.wait()[1] == 0, "the child hung or differed"
"""


def test_a_fresh_process_loads_nothing_for_new_lengths_and_survives_a_fork(device):
    command = [sys.executable, "-c", FRESH_PROCESS, device]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


def test_calls_from_several_threads(device):
    cases = [rule_inputs(device, tokens=tokens, **TUNED) for tokens in (1, 30, 70, 130)]
    expected = [delta_rule(**case)[0] for case in cases]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: delta_rule(**case)[0], cases * 8))
    assert all(map(torch.equal, results, expected * 8))


def test_our_own_pool_agrees_with_torchs():
    inputs = rule_inputs("cpu", tokens=130, **TUNED)
    with deltakern.set_invariant(True):
        expected = delta_rule(**inputs)[0]
        with deltakern.set_num_threads(3):
            assert torch.equal(delta_rule(**inputs)[0], expected)


def test_a_side_stream(cuda):
    inputs = rule_inputs(cuda, tokens=130, **TUNED)
    expected, values = delta_rule(**inputs)[0], inputs["v"]
    inputs["v"] = torch.zeros_like(values)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # A kernel on any other stream would read the zeros.
        inputs["v"].copy_(values)
        o, _ = delta_rule(**inputs)
    torch.cuda.synchronize()
    assert torch.equal(o, expected)


def test_tensors_on_another_device_than_the_current_one(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    inputs = rule_inputs("cuda:1", tokens=70, **TUNED)
    assert_close(delta_rule(**inputs)[0], oracles.rule(**inputs)[0])
    assert torch.cuda.current_device() == 0


def test_a_cuda_graph_replays_with_new_boundaries(cuda):
    inputs, weight = rule_inputs(cuda, batch=1, tokens=128, **TUNED), random(cuda, 256, 4)
    boundaries = integers(cuda, [0, 64, 128])

    def layer():
        v, history = causal_conv1d(inputs["v"].flatten(2), weight, cu_seqlens=boundaries)
        return history, *delta_rule(**inputs | {"v": v.view_as(inputs["v"])}, cu_seqlens=boundaries)

    layer()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = layer()
    boundaries.copy_(integers(cuda, [0, 1, 128]))
    graph.replay()
    assert list(map(torch.equal, captured, layer())) == [True] * 3


def test_one_compiled_graph_serves_two_lengths(device, compile_whole):
    def layer(inputs, weight, state):
        v, history = causal_conv1d(inputs["v"].flatten(2), weight, activation="silu")
        inputs = {**inputs, "v": v.unflatten(2, (4, 24))}
        o, _ = delta_rule(**inputs, scale=0.5, initial_state=state, final_state=state)
        return o, history, *fla.chunk_gated_delta_rule(**inputs, output_final_state=True)

    compiled, weight = compile_whole(layer), random(device, 96, 4)
    state = random(device, 2, 4, 16, 24)
    eager_state = state.clone()
    for tokens in (9, 21):
        inputs = rule_inputs(device, tokens=tokens)
        results = compiled(inputs, weight, state)
        assert list(map(torch.equal, results, layer(inputs, weight, eager_state))) == [True] * 4
        assert torch.equal(state, eager_state)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("tracer", ["fx", "jit"])
def test_a_traced_call_is_recorded(tracer, in_place):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")

    def conv(x):
        return causal_conv1d(x, weight, out=torch.empty_like(x) if in_place else None)[0]

    x, other, weight = random("cpu", 1, 5, 8), random("cpu", 1, 5, 8), random("cpu", 8, 4)
    traced = make_fx(conv)(x) if tracer == "fx" else torch.jit.trace(conv, x)
    assert torch.equal(traced(other), conv(other))
