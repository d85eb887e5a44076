"""DTensors that are sharded over batch or heads go through the ordinary ops with no collective."""

import functools
import re

import pytest
import torch
import torch.distributed as dist

import deltakern
import deltakern.torch as dk
from gradients import as_tuple, floating, weights, with_leaves
from oracles import assert_close, error, rule_inputs

PLAIN = "plain"  # In place of placements: no DTensor.


@functools.cache
def mesh_of(group, shape):
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

    return (
        DeviceMesh.from_group(group, "cpu") if len(shape) == 1 else init_device_mesh("cpu", shape)
    )


def distribute(group, shape, arguments, axes):
    """`axes` has, by name, the axis that each dimension of the mesh shards, or None."""
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

    arguments = with_leaves(arguments)
    special = {None: Replicate(), "partial": Partial()}
    for name in floating(arguments):
        own = next((x for names, x in axes.items() if name in names.split()), [None] * len(shape))
        if own != PLAIN:
            placements = [special.get(axis) or Shard(axis) for axis in own]
            arguments[name] = distribute_tensor(arguments[name], mesh_of(group, shape), placements)
    return arguments


def on_rank(group, shape, op, arguments, axes, compiled=False):
    from torch.distributed.tensor import distribute_tensor

    arguments = distribute(group, shape, arguments, axes)
    function = getattr(dk, op)
    with torch.no_grad():
        outlines = [x for x in as_tuple(function(**arguments)) if x.is_floating_point()]
    incoming = [
        distribute_tensor(weights(x, seed), x.device_mesh, x.placements)
        for seed, x in enumerate(outlines)
    ]
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    names = floating(arguments)
    with torch.profiler.profile() as profile:
        results = [x for x in as_tuple(function(**arguments)) if x.is_floating_point()]
        found = torch.autograd.grad(results, [arguments[name] for name in names], incoming)
        dist.barrier(group)  # To show that the profile sees collectives.
    assert [x.name for x in profile.events() if x.name.startswith("gloo:")] == ["gloo:barrier"]
    assert all(placement.is_shard() for x in results for placement in x.placements)
    return [x.full_tensor().detach() for x in results], [x.full_tensor() for x in found]


def rule(kind="gdn", sizes=(2, 4, 8, 6)):
    inputs = rule_inputs("cpu", kind, batch=5, sizes=sizes)
    inputs |= {"A_log": torch.randn(4), "dt_bias": torch.randn(inputs["g"].shape[2:])}
    return inputs | {"initial_state": torch.randn(5, *sizes[1:]), "decay_form": "softplus"}


def summary():
    return {name: x for name, x in rule().items() if name not in ("q", "initial_state")}


def normal(**shapes):
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def conv():
    return normal(x=(5, 9, 8), weight=(8, 4), bias=8, initial_state=(5, 8, 3))


def norm():
    return normal(x=(5, 9, 4, 6), z=(5, 9, 4, 6), weight=6)


def mixer():
    tokens = normal(qkv=(5, 9, 56), z=(5, 9, 4, 6), a=(5, 9, 4), b=(5, 9, 4))
    return (
        tokens | normal(conv_weight=(56, 4), A_log=4, dt_bias=4, norm_weight=6) | {"key_heads": 2}
    )


def attention():
    return normal(q=(5, 9, 4, 8), k=(5, 9, 4, 8), v=(5, 9, 1, 6)) | {"g": -torch.rand(4)}


def streams():
    return normal(
        **dict.fromkeys(("local", "sparse", "compressed"), (5, 4, 9, 6)), logits=(5, 9, 3)
    )


def packed_rule():
    return rule_inputs("cpu", batch=1) | {"cu_seqlens": torch.tensor([0, 2, 9])}


TOKENS = "q k v g beta erase write"
CASES = {
    "rule_batch": ("delta_rule", rule, (2,), {f"{TOKENS} initial_state": [0]}),
    "rule_one_rank_empty": ("delta_rule", rule, (4,), {TOKENS: [0]}),
    "rule_heads": (
        "delta_rule",
        lambda: rule("gdn2"),
        (2,),
        {TOKENS: [2], "A_log dt_bias": [0], "initial_state": [1]},
    ),
    "rule_one_key_head": ("delta_rule", lambda: rule(sizes=(1, 4, 8, 6)), (4,), {"v g": [2]}),
    "rule_packed": ("delta_rule", packed_rule, (2,), {TOKENS: [2]}),
    "rule_both": ("delta_rule", rule, (2, 2), {TOKENS: [0, 2]}),
    "rule_batch_twice": ("delta_rule", rule, (2, 2), {TOKENS: [0, 0]}),
    "summary": ("delta_rule_summary", summary, (2,), {TOKENS: [2]}),
    "conv": ("causal_conv1d", conv, (2, 2), {"x": [0, 2], "weight": [None, 0]}),
    "norm": ("gated_rms_norm", norm, (2, 2), {"x z": [0, 2]}),
    "mixer": ("gated_delta_mixer", mixer, (3,), {"qkv z a b": [0]}),
    "attention": ("linear_attention", attention, (2, 2), {"q k": [0, 2], "v": [0, None]}),
    "superposition": ("superposition", streams, (2, 2), {"local sparse compressed": [0, 1]}),
}


def compare(run, op, make, shape, axes, compiled=False):
    arguments = make()
    whole = with_leaves(arguments, torch.float64)
    with deltakern.use_backend("reference"):
        expected = as_tuple(getattr(dk, op)(**whole))
    torch.autograd.backward(expected, [weights(x, seed) for seed, x in enumerate(expected)])
    size = torch.Size(shape).numel()
    for results, found in run(size, on_rank, shape, op, arguments, axes, compiled):
        for result, right in zip(results, expected, strict=True):
            assert_close(result, right)
        for name, gradient in zip(floating(arguments), found, strict=True):
            assert error(gradient, whole[name].grad) <= 1e-4, name


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_results_and_gradients_with_no_collective(ranks, case):
    compare(ranks.run, *case)


def test_compiled(monkeypatch):
    """On one rank in this process, as each of the others would have to import the compiler."""

    def run_here(_, function, *arguments):
        return [function(dist.group.WORLD, *arguments)]

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        compare(run_here, "delta_rule", rule, (1,), {TOKENS: [2]}, compiled=True)
    finally:
        dist.destroy_process_group()


def without_gradients(group, op, arguments, axes):
    with torch.no_grad():
        results = as_tuple(getattr(dk, op)(**distribute(group, (2,), arguments, axes)))
    assert all(x.placements[0].is_shard(0) for x in results)
    return [x.full_tensor() for x in results]


@pytest.mark.parametrize(
    ("op", "make", "axes"),
    [
        ("gated_delta_mixer", mixer, {"qkv z a b": [0], "conv_weight": PLAIN}),
        ("block_centroids", lambda: normal(keys=(5, 70, 8)), {"keys": [0]}),
        ("block_topk", lambda: normal(q=(5, 70, 8), centroids=(5, 2, 8)), {"q centroids": [0]}),
        ("affine_matmul", lambda: normal(x=(6, 3, 8), weight=(7, 8)), {"x": [0]}),
    ],
)
def test_inference(ranks, op, make, axes):
    arguments = make()
    results, _ = ranks.run(2, without_gradients, op, arguments, axes)
    for result, right in zip(results, as_tuple(getattr(dk, op)(**arguments)), strict=True):
        assert_close(result, right, torch.float32)


def refusal(group, shape, arguments, axes):
    with pytest.raises(ValueError, match="delta_rule") as caught:
        dk.delta_rule(**distribute(group, shape, arguments, axes))
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "shape", "axes", "pattern"),
    [
        ({}, (2,), {TOKENS: [1]}, "q: expected a replica or shards of axis 0 or shards of axis 2"),
        ({}, (2,), {"v": ["partial"]}, "v: expected a replica"),
        ({}, (2,), {"q": [0], "k": [2]}, "k: expected mesh dimension 0 to shard the batch"),
        ({}, (4,), {"v": [2]}, "q: expected heads that divide into 4 shards, got 2"),
        ({"head_order": "tiled"}, (2,), {TOKENS: [2]}, "q: expected 4 heads"),
        ({"A_log": torch.ones(6)}, (2,), {TOKENS: [2]}, "A_log: expected 4 heads"),
        ({}, (2,), {TOKENS: [0], "A_log": PLAIN}, "A_log: expected a DTensor"),
        ({"cu_seqlens": torch.tensor([0, 9])}, (2,), {TOKENS: [0]}, "cu_seqlens: expected none"),
        ({"out": torch.ones(5, 9, 4, 6)}, (2,), {TOKENS: [0]}, "out: expected a new result"),
        ({}, (2, 2), {"q": [0, 0], "k": [None, 0]}, "k: expected batch sharded as the others"),
    ],
)
def test_what_would_need_a_gather_is_refused(ranks, changes, shape, axes, pattern):
    for message in ranks.run(torch.Size(shape).numel(), refusal, shape, rule() | changes, axes):
        assert re.search(pattern, message), message
