"""A fault on one rank is an error on all, after which the group still works."""

import re

import pytest
import torch
import torch.distributed as dist

import deltakern.distributed as parallel
from oracles import rule_inputs


def attempt(group, op, changes, plan_changes):
    """Makes the changes on the last rank alone. Returns the error."""
    odd = dist.get_rank(group) == dist.get_world_size(group) - 1
    sound = {
        "delta_rule": rule_inputs("cpu", batch=1, tokens=5),
        "causal_conv1d": {"x": torch.ones(1, 5, 8), "weight": torch.ones(8, 4)},
    }
    layout = {"tokens": 5, "cu_seqlens": [0, 3, 15], "group": group}
    message = None
    try:
        plan = parallel.SequencePlan(**layout | (plan_changes if odd else {}))
        called = changes.pop("function", op) if odd else op
        getattr(parallel, called)(**sound[called] | (changes if odd else {}), plan=plan)
    except (ValueError, TypeError, RuntimeError) as error:
        message = str(error)
    out, _ = getattr(parallel, op)(**sound[op], plan=parallel.SequencePlan(**layout))
    assert out.isfinite().all()
    return message


def assert_all_refuse(ranks, pattern, *arguments):
    for message in ranks.run(3, attempt, *arguments):
        assert re.search(pattern, str(message)), message


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"v": torch.ones(1, 5, 4, 8)}, r"v: .*\[1, T, 4, 24\] on rank 0 .*8\] on rank 2"),
        ({"g": torch.zeros(1, 5, 4, 16)}, "g: expected the same on every rank"),
        ({"g": None}, "g: .* None on rank 2"),
        (rule_inputs("cpu", dtype=torch.bfloat16, batch=1, tokens=5), "q: .*bfloat16"),
        ({"v": torch.ones(1, 5, 4, 24, requires_grad=True)}, "v: .*needs a gradient on rank 2"),
        ({"scale": 0.5}, "scale: .* None on rank 0 and 0.5 on rank 2"),
        ({"final_state": False}, "final_state: expected the same"),
        ({"function": "causal_conv1d"}, "function: .* causal_conv on rank 2"),
        (rule_inputs("cpu", batch=1, tokens=6), "q: expected the plan's 5 tokens"),
        (rule_inputs("cpu", batch=2, tokens=5), "delta_rule: .*cu_seqlens"),
        ({"k": torch.ones(1, 4, 2, 16)}, "delta_rule: k: expected"),
        ({"q": [1.0]}, "q: expected this rank's tensor, got list"),
        ({"beta": torch.ones(1, 5, 4, 24)}, "beta: .*a transition of its own"),
        ({"decay_form": "other"}, "decay_form: expected"),
        ({"kernel": "other"}, "other"),
        ({"final_state": torch.ones(2, 4, 16, 24)}, "final_state: expected True or False"),
        ({"initial_state": torch.ones(1, 4, 16, 24)}, "initial_state: .* the 2 sequences"),
        ({"initial_state": torch.ones(2, 4, 24, 16)}, "initial_state: expected"),
    ],
)
def test_rule(ranks, changes, pattern):
    assert_all_refuse(ranks, pattern, "delta_rule", changes, {})


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"weight": torch.ones(8, 3)}, "weight: expected the same on every rank"),
        ({"weight": torch.ones(7, 4)}, "causal_conv: weight: expected"),
        ({"weight": None}, "weight: expected a tensor"),
        ({"activation": "silu"}, "activation: expected the same"),
        ({"initial_state": torch.ones(2, 8, 2)}, "initial_state: expected"),
    ],
)
def test_conv(ranks, changes, pattern):
    assert_all_refuse(ranks, pattern, "causal_conv1d", changes, {})


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"cu_seqlens": [0, 4, 15]}, r"cu_seqlens: .*\[0, 4, 15\] on rank 2"),
        ({"cu_seqlens": torch.arange(30)}, "cu_seqlens: expected the same"),
        ({"cu_seqlens": None}, "cu_seqlens: expected the same"),
        ({"cu_seqlens": torch.ones(3)}, "cu_seqlens: expected one axis of integers"),
        ({"cu_seqlens": []}, "cu_seqlens: expected N . 1 entries"),
        ({"tokens": 4}, "up to the 14 tokens of all ranks, got 15"),
        ({"tokens": -1}, "tokens: expected 0 or more"),
        ({"tokens": 5.0}, "tokens: expected an integer"),
        ({"check": False}, "check: expected the same"),
    ],
)
def test_plan(ranks, changes, pattern):
    assert_all_refuse(ranks, pattern, "causal_conv1d", {}, changes)


def misuse_plans(group):
    for boundaries in ([0, 3, 2], [-1, 4]):
        with pytest.raises(ValueError, match="cu_seqlens: expected entries that rise"):
            parallel.SequencePlan(2, boundaries, group=group)
    plans = [parallel.SequencePlan(2, [0, cut, 4], group=group) for cut in (1, 2)]
    with pytest.raises(ValueError, match="plan: expected the same on every rank"):
        parallel.causal_conv1d(torch.ones(1, 2, 8), torch.ones(8, 4), plan=plans[group.rank()])
    with pytest.raises(TypeError, match="plan: expected a SequencePlan, got NoneType"):
        parallel.causal_conv1d(torch.ones(1, 2, 8), torch.ones(8, 4), plan=None)
    return plans[0].lengths, plans[0].offset


def test_bad_boundaries_and_stale_plans(ranks):
    assert ranks.run(2, misuse_plans) == [((2, 2), 0), ((2, 2), 2)]
