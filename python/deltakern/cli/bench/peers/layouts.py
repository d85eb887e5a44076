"""Conversions that several libraries need. None of them is timed."""

from typing import Any

from deltakern.cli.cases import DeltaRuleCase
from deltakern.cli.contender import DeclinedError
from deltakern.cli.inputs import Tensors


def require_gdn_prefill(case: DeltaRuleCase) -> None:
    """Declines everything else."""
    if case.rule != "gdn" or case.resumes:
        raise DeclinedError("its adapter covers GDN prefill only")


def repeat_key_heads(case: DeltaRuleCase, inputs: Tensors) -> Tensors:
    """The inputs with one key head for each value head."""
    group = case.value_heads // case.key_heads
    return {**inputs, **{name: inputs[name].repeat_interleave(group, dim=2) for name in "qk"}}


def flatten_batch(inputs: Tensors) -> Tensors:
    """The per-token inputs as [tokens, heads, ...]."""
    others = {"initial_state", "cu_seqlens"}
    return {name: x.flatten(0, 1) for name, x in inputs.items() if name not in others}


def read_flat(inputs: Tensors, result: Any) -> Tensors:
    """Reads an output of [tokens, heads, V] and a state of [N, heads, V, K]."""
    return {"output": result[0].reshape(inputs["v"].shape), "state": result[1].transpose(-1, -2)}
