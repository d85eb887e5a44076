"""Repeats, threads, streams, graphs and large batches, for the ops that advance no state."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import deltakern
import gradients
import oracles
from deltakern import torch as ops
from projections import quantized

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")

NAMES = ("norm", "matmul", "centroids", "topk", "superposition", "summary")
DIFFERENTIABLE = ("norm", "centroids", "superposition", "summary")
WIDTH = 64


@pytest.fixture(params=["cpu", "cuda", "webgpu"])
def backend(request, name):
    """WebGPU takes host tensors."""
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    if request.param == "webgpu" and not os.environ.get("DELTAKERN_WEBGPU_ADAPTER"):
        pytest.skip("DELTAKERN_WEBGPU_ADAPTER names no adapter to test")
    if request.param == "webgpu" and name == "summary":
        pytest.skip("WebGPU has no summary")
    with deltakern.use_backend(request.param):
        yield request.param


def make_case(name, backend, batch=3, tokens=70, width=WIDTH):
    """A function of tensors whose first axis is the batch, and those tensors."""
    device = "cuda" if backend == "cuda" else "cpu"
    x, y, z = (oracles.random(device, batch, tokens, width) for _ in range(3))
    weight = oracles.random(device, width)
    if name == "norm":
        return lambda x, z: ops.gated_rms_norm(x, z, weight.to(x.device)), [x, z]
    if name == "matmul":
        parts, _ = quantized(device, 8, width, group_size=32, dtype=torch.float32)

        def matmul(x):
            return ops.affine_matmul(x, *(t.to(x.device) for t in parts), bits=4, group_size=32)

        return matmul, [x]
    if name == "centroids":
        return lambda keys: ops.block_centroids(keys, 4)[0], [x]
    if name == "topk":
        return lambda q, table: ops.block_topk(q, table, 2, 1, scores=True)[1][:, 1:], [x, y]
    if name == "superposition":
        inputs = [t[:, None] for t in (x, y, z)]
        return ops.superposition, [*inputs, oracles.random(device, batch, tokens, 3)]

    def summary(k, v):
        results = ops.delta_rule_summary(k, v, normalize_qk=True)
        return torch.cat(results, dim=3)

    return summary, [t[:, :, None, :8].contiguous() for t in (x, y)]


def both_passes(name, backend, function, inputs):
    """The result, and the gradients where there are any."""
    if name not in DIFFERENTIABLE or backend == "webgpu":
        return [function(*inputs)]
    leaves = [x.detach().requires_grad_() for x in inputs]
    result = function(*leaves)
    return [result.detach(), *torch.autograd.grad(result, leaves, result.detach())]


def same_bits(found, expected):
    return all(torch.equal(a, b) for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("name", NAMES)
def test_thirty_calls_from_three_threads_give_identical_bits(name, backend):
    function, inputs = make_case(name, backend)
    first = both_passes(name, backend, function, inputs)
    with ThreadPoolExecutor(3) as pool:
        repeats = [pool.submit(both_passes, name, backend, function, inputs) for _ in range(30)]
    assert all(same_bits(repeat.result(), first) for repeat in repeats)


@pytest.mark.parametrize("name", NAMES)
def test_more_rows_than_a_grid_has(name, backend):
    """Seven different rows repeat. The host has no grid."""
    function, rows = make_case(name, backend, 7, 2, 32 if name == "matmul" else 8)
    with deltakern.use_backend("reference"):
        expected = both_passes(name, backend, function, [x.cpu().double() for x in rows])
    order = torch.arange(70 if backend == "cpu" else 65540) % 7
    found = both_passes(name, backend, function, [x[order] for x in rows])
    for index, (result, right) in enumerate(zip(found, expected, strict=True)):
        limit = (gradients if index else oracles).LIMITS[torch.float32]
        assert oracles.error(result, right[order]) <= limit, index


@pytest.mark.parametrize("name", NAMES)
def test_a_graph_from_a_side_stream_replays_with_new_inputs(cuda, name):
    function, inputs = make_case(name, cuda)
    function(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = function(*inputs)
    for x in inputs:
        x.normal_()
    graph.replay()
    assert torch.equal(captured, function(*inputs))
