"""Ranks that share a sequence against the float64 reference on the whole of it."""

import threading
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import deltakern
import deltakern.distributed as parallel
import deltakern.torch as dk
import gradients
import oracles
from deltakern.distributed._scan import scan
from gradients import floating, weights, with_leaves
from oracles import assert_close, error, random, rule_inputs
from ranks import MEMBERS
from splits import PER_TOKEN, SPLITS, random_split, shards

RULE, CONV = "delta_rule", "causal_conv1d"


def own_part(group, arguments, lengths, device="cpu"):
    shard = shards(lengths)[dist.get_rank(group)]
    cut = {name: x[:, shard] for name, x in arguments.items() if name in PER_TOKEN}
    return with_leaves(arguments | cut, device)


def on_rank(group, op, arguments, split, incoming, device="cpu", mode=None):
    """The results, and the gradients by name, on the host."""
    deltakern.set_strict(mode == "strict")
    lengths, boundaries = split
    rank = dist.get_rank(group)
    arguments = own_part(group, arguments, lengths, device)
    plan = parallel.SequencePlan(lengths[rank], boundaries, group=group, check=mode != "unchecked")

    def function():
        return getattr(parallel, op)(**arguments, plan=plan)

    if mode == "compile":
        torch.compiler.reset()
        function = torch.compile(function, backend="eager")
    with torch.autocast(device, torch.bfloat16) if mode == "autocast" else nullcontext():
        results = checkpoint(function, use_reentrant=False) if mode == "checkpoint" else function()
    results = [result for result in results if result is not None]
    incoming = [incoming[0][:, shards(lengths)[rank]], *incoming[1:]]
    torch.autograd.backward(results, [x.to(y) for x, y in zip(incoming, results, strict=True)])
    deltakern.set_strict(False)
    found = {name: arguments[name].grad.cpu() for name in floating(arguments)}
    return [result.detach().cpu() for result in results], found


def run(ranks, op, arguments, split, incoming, device="cpu", mode=None):
    """Joins the ranks' tokens, and sums all else."""
    parts = ranks.run(len(split[0]), on_rank, op, arguments, split, incoming, device, mode)
    out, *states = zip(*(results for results, _ in parts), strict=True)
    joined = {}
    for name in floating(arguments):
        shares = [found[name] for _, found in parts]
        joined[name] = torch.cat(shares, 1) if name in PER_TOKEN else sum(map(oracles.wide, shares))
    return [torch.cat(out, 1), *map(sum, states)], joined


def compare(ranks, op, arguments, split, device="cpu", mode=None):
    dtype = torch.bfloat16 if mode == "autocast" else next(iter(arguments.values())).dtype
    whole = with_leaves(arguments, torch.float64)
    boundaries = None if split[1] is None else torch.tensor(split[1])
    with deltakern.use_backend("reference"):
        expected = [x for x in getattr(dk, op)(**whole, cu_seqlens=boundaries) if x is not None]
    incoming = [weights(result, seed) for seed, result in enumerate(expected)]
    torch.autograd.backward(expected, incoming)

    results, found = run(ranks, op, arguments, split, incoming, device, mode)
    assert results[0].dtype == dtype
    for result, right in zip(results, expected, strict=True):
        assert_close(result, right, dtype)
    errors = {name: error(gradient, whole[name].grad) for name, gradient in found.items()}
    assert max(errors.values()) <= gradients.LIMITS[dtype], errors


def counts(split):
    """B, T and N."""
    lengths, boundaries = split
    return (2, sum(lengths), 2) if boundaries is None else (1, sum(lengths), len(boundaries) - 1)


def rule_case(split, kind="gdn", dtype=torch.float32, sizes=(2, 4, 16, 24), decay=0.1):
    """With so little decay that every rank's tokens still count on the last."""
    batch, tokens, sequences = counts(split)
    inputs = rule_inputs("cpu", kind, dtype, batch=batch, tokens=tokens, sizes=sizes)
    inputs["g"] *= decay
    return inputs | {"initial_state": random("cpu", sequences, *sizes[1:])}


def conv_case(split, dtype=torch.float32, width=4, columns=3, channels=16):
    batch, tokens, sequences = counts(split)
    return {
        "x": random("cpu", batch, tokens, channels, dtype=dtype),
        "weight": random("cpu", channels, width),
        "bias": random("cpu", channels),
        "initial_state": random("cpu", sequences, channels, columns, dtype=dtype),
        "activation": "silu",
    }


CASES = {RULE: rule_case, CONV: conv_case}


@pytest.mark.parametrize("kind", ["gdn", "kda", "gdn2"])
@pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
def test_rule(ranks, device, split, kind):
    compare(ranks, RULE, rule_case(split, kind), split, device)


@pytest.mark.parametrize(("width", "columns"), [(4, 3), (2, 5), (1, 0)])
@pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
def test_conv(ranks, device, split, width, columns):
    case = conv_case(split, width=width, columns=columns)
    compare(ranks, CONV, case | {"residual": torch.randn_like(case["x"])}, split, device)


@pytest.mark.parametrize("op", CASES)
@pytest.mark.parametrize("final_state", [True, False])
@pytest.mark.parametrize("name", ["four", "packed", "empty_ranks", "packed_with_padding"])
def test_without_an_initial_state(ranks, device, op, name, final_state):
    case = CASES[op](SPLITS[name]) | {"initial_state": None, "final_state": final_state}
    compare(ranks, op, case, SPLITS[name], device)


@pytest.mark.parametrize("op", CASES)
def test_random_splits_are_exact_in_float64(ranks, op):
    for seed in range(30):
        split = random_split(seed, 2 + seed % 3)
        compare(ranks, op, with_leaves(CASES[op](split), torch.float64), split)


@pytest.mark.parametrize("op", CASES)
@pytest.mark.parametrize("split", [([0, 0], None), ([0, 0, 0], [0, 0, 0]), ([6], None)])
def test_no_tokens_or_one_rank(ranks, op, split):
    compare(ranks, op, CASES[op](split), split)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gdn", {"decay_form": "softplus", "gate_form": "sigmoid", "state_layout": "vk"}),
        ("kda", {"decay_form": "bounded", "lower_bound": -0.2, "head_order": "tiled"}),
        ("gdn2", {"decay_form": "softplus", "gate_form": "twice_sigmoid", "scale": 0.7}),
    ],
)
def test_raw_gates_and_options(ranks, device, kind, options):
    case = rule_case(SPLITS["packed"], kind) | options | {"normalize_qk": True, "qk_eps": 0.01}
    case |= {"g": torch.randn_like(case["g"]), "A_log": torch.randn(4) - 3}
    case["dt_bias"] = torch.randn(case["g"].shape[2:])
    if "state_layout" in options:
        case["initial_state"] = case["initial_state"].mT.contiguous()
    compare(ranks, RULE, case, SPLITS["packed"], device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(("kind", "decay"), [("gdn", 0.0), ("gdn", 0.1), ("kda", 0), ("gdn2", 0.1)])
@pytest.mark.parametrize("split", [([300, 64, 131, 200], None), ([90, 200, 70], [0, 30, 333, 360])])
def test_rule_in_16_bits(ranks, device, split, kind, decay, dtype):
    size = 128 if device == "cuda" else 32
    case = rule_case(split, kind, dtype, (1, 2, size, size), decay)
    # No piece may fall to a slow kernel, where the whole would not.
    compare(ranks, RULE, case, split, device, "strict" if dtype == torch.bfloat16 else None)


def test_long_shards_without_decay_in_bfloat16(ranks, cuda):
    """Tensor cores round M most where it shrinks for long with no decay."""
    split = ([2100] * 4, [0, 8400])
    compare(ranks, RULE, rule_case(split, "gdn", torch.bfloat16, (1, 1, 128, 128), 0), split, cuda)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("name", ["three", "packed_and_short"])
def test_conv_in_16_bits(ranks, device, name, dtype):
    compare(ranks, CONV, conv_case(SPLITS[name], dtype, channels=64), SPLITS[name], device)


@pytest.mark.parametrize("op", CASES)
@pytest.mark.parametrize("mode", ["autocast", "checkpoint", "compile", "unchecked"])
def test_ways_to_train(ranks, device, op, mode):
    split = SPLITS["packed"]
    case = CASES[op](split, dtype=torch.bfloat16)
    compare(ranks, op, with_leaves(case, torch.float32), split, device, mode)


def test_a_gate_of_minus_infinity_clears_what_earlier_ranks_sent(ranks, device):
    case = rule_case(SPLITS["four"])
    case["g"][:, 13] = -torch.inf
    compare(ranks, RULE, case, SPLITS["four"], device)


@pytest.mark.parametrize("op", CASES)
def test_nan_stays_in_its_sequence(ranks, device, op):
    split = ([5, 5, 5, 5], [0, 7, 20])
    case = CASES[op](split)
    spoilt = {name: case[name].clone() for name in case if name in PER_TOKEN}
    for tensor in spoilt.values():
        tensor[:, :7] = torch.nan
    results = getattr(dk, op)(**case, cu_seqlens=torch.tensor(split[1]))
    incoming = [weights(result, 0) for result in results]
    (clean, before), (dirty, after) = (
        run(ranks, op, arguments, split, incoming, device) for arguments in (case, case | spoilt)
    )
    assert dirty[0][:, :7].isnan().all()
    assert torch.equal(clean[0][:, 7:], dirty[0][:, 7:])
    assert torch.equal(clean[1][1], dirty[1][1])
    for name in spoilt:
        assert torch.equal(before[name][:, 7:], after[name][:, 7:]), name


def bytes_sent(group, op, arguments, lengths):
    """To single ranks, and in reductions, over both passes. No other collective may run."""
    arguments = own_part(group, arguments, lengths)
    plan = parallel.SequencePlan(lengths[dist.get_rank(group)], group=group)
    with torch.profiler.profile(record_shapes=True) as profile:
        getattr(parallel, op)(**arguments, plan=plan)[0].sum().backward()
    sizes = {"gloo:send": 0, "gloo:recv": 0, "gloo:all_reduce": 0}
    for event in profile.events():
        if event.name.startswith("gloo:"):
            sizes[event.name] += torch.Size(event.input_shapes[0]).numel()
    return 4 * sizes["gloo:send"], 8 * sizes["gloo:all_reduce"]


@pytest.mark.parametrize("tokens", [8, 256])
def test_traffic_does_not_grow_with_the_tokens(ranks, tokens):
    lengths = [tokens] * 4
    state, transition, halo = 4 * (2 * 4 * 16 * 24), 4 * (2 * 4 * 16 * 16), 4 * (2 * 16 * 3)
    # The ends send two states. The others send a summary each way, and one state.
    end, middle = 2 * state, 3 * state + 2 * transition
    sent = {RULE: [end, middle, middle, end], CONV: [halo, 2 * halo, 2 * halo, halo]}
    for op, case in CASES.items():
        found = ranks.run(4, bytes_sent, op, case((lengths, None)), lengths)
        assert found == [(count, 24) for count in sent[op]]


@pytest.mark.parametrize("size", [5, 8, 9, 33])
def test_the_scan_on_more_ranks_than_there_are_processes(size):
    state = torch.randn(2, 3, 4, dtype=torch.float64)
    summaries = [state, *torch.randn(size - 1, 2, 3, 7, dtype=torch.float64)]
    messages, arrived, found, rounds = {}, threading.Condition(), {}, [0] * size

    def take_part(rank):
        def exchange(send, receive):
            rounds[rank] += 1
            with arrived:
                if send is not None:
                    messages[rank, send[1]] = send[0]
                    arrived.notify_all()
                if receive is not None:
                    assert arrived.wait_for(lambda: (receive[1], rank) in messages, 60)
                    message = messages.pop((receive[1], rank))
                    assert message.shape == receive[0].shape
                    receive[0].copy_(message)

        peers = range(rank)[::-1], range(rank + 1, size)
        found[rank] = scan(mock.Mock(exchange=exchange), summaries[rank], *peers, state)

    threads = [threading.Thread(target=take_part, args=(rank,)) for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not messages
    assert max(rounds) == (size - 1).bit_length()
    expected = state
    for rank in range(1, size):
        assert_close(found[rank], expected)
        expected = summaries[rank][..., 4:] @ expected + summaries[rank][..., :4]


def through_nccl(_, backend, check, op, arguments):
    group = dist.new_group(MEMBERS[1], backend=backend, use_local_synchronization=True)
    arguments = with_leaves(arguments, "cuda")
    plan = parallel.SequencePlan(40, SPLITS["packed"][1], group=group, check=check)
    torch.cuda.set_sync_debug_mode("default" if check and backend == "nccl" else "error")
    try:
        out, _ = getattr(parallel, op)(**arguments, plan=plan)
        out.sum().backward()
        # With one rank no op sends anything, so this rank sends to itself.
        copy = torch.empty_like(out)
        plan._layout.transport.exchange((out.detach(), 0), (copy, 0))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    copy = copy.cpu()
    dist.destroy_process_group(group)
    return copy


@pytest.mark.parametrize(
    ("backend", "check", "op"),
    [("nccl", True, RULE), ("nccl", False, CONV), ("cpu:gloo,cuda:nccl", True, RULE)],
)
def test_nccl_with_one_rank_and_no_wait_for_the_device(ranks, cuda, backend, check, op):
    case = CASES[op](SPLITS["packed"])
    (found,) = ranks.run(1, through_nccl, backend, check, op, case)
    assert_close(found, getattr(dk, op)(**case, cu_seqlens=torch.tensor(SPLITS["packed"][1]))[0])
