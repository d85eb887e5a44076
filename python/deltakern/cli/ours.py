"""deltakern's own kernels as contenders."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

import deltakern
from deltakern.cli.cases import Case, ConvCase, SummaryCase
from deltakern.cli.contender import Call, DeclinedError, output_and_state
from deltakern.cli.errors import UsageError
from deltakern.cli.inputs import Tensors
from deltakern.torch import causal_conv1d, delta_rule, delta_rule_summary

REFERENCE = "reference"


def device_of(kernel: deltakern.Kernel) -> str:
    """Where its tensors must be."""
    return "cuda" if kernel.backend == "cuda" else "cpu"


def choose_kernels(names: Sequence[str] | None, devices: Sequence[str]) -> list[deltakern.Kernel]:
    """The named kernels; without names, all that can run on `devices` but the reference."""
    here = [kernel for kernel in deltakern.kernels() if device_of(kernel) in devices]
    usable = [kernel for kernel in here if kernel.unavailable is None]
    if names is None:
        return [kernel for kernel in usable if kernel.name != REFERENCE]
    known = dict.fromkeys(kernel.name for kernel in usable)
    for name in names:
        if name not in known:
            reasons = [
                k.unavailable for k in deltakern.kernels() if k.name == name and k.unavailable
            ]
            if reasons:
                raise UsageError(f"kernel '{name}' is unavailable: {reasons[0]}")
            where = " or ".join(devices)
            raise UsageError(f"no kernel '{name}' on {where}; choose from {', '.join(known)}")
    return [kernel for kernel in usable if kernel.name in names]


def bind(case: Case, inputs: Tensors, kernel: str | None = None, reuse: bool = False) -> Call:
    """A call as a user makes it. With `reuse`, every run writes into the same outputs."""
    run = _partial(case, inputs, kernel)
    try:
        plan = deltakern.explain(run)
    except deltakern.UnsupportedError as error:
        raise DeclinedError(str(error)) from None
    if reuse:
        out = torch.empty_like(inputs["x" if isinstance(case, ConvCase) else "v"])
        run = partial(run, out=out)
        if run.keywords["final_state"] is True:
            run = partial(run, final_state=run()[1])
    return Call(run, kernel=plan.kernel, workspace_bytes=plan.workspace_bytes)


def run_reference(case: Case, inputs: Tensors) -> Tensors:
    """For float64 inputs on the host, whose state it advances."""
    with deltakern.use_backend(REFERENCE):
        return output_and_state(_partial(case, inputs, REFERENCE)())


def _partial(case: Case, inputs: Tensors, kernel: str | None) -> "partial[Any]":
    arguments: dict[str, Any] = {**inputs, "kernel": kernel}
    state = inputs.get("initial_state")
    if isinstance(case, ConvCase):
        arguments["final_state"] = False if state is None else state
        return partial(causal_conv1d, **arguments, activation="silu")
    if isinstance(case, SummaryCase):
        del arguments["q"]
        return partial(delta_rule_summary, **arguments, normalize_qk=case.normalize)
    arguments["final_state"] = True if state is None else state
    return partial(delta_rule, **arguments, normalize_qk=case.normalize)
