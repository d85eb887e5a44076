"""deltakern's own kernels as contenders."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import deltakern
from deltakern.cli import attention, layer, mixer
from deltakern.cli.cases import (
    AttentionCase,
    Case,
    ConvCase,
    DeltaRuleCase,
    IndexCase,
    LayerCase,
    MixerCase,
    NormCase,
    ProjectionCase,
    SummaryCase,
)
from deltakern.cli.contender import Call, DeclinedError, output_alone
from deltakern.cli.errors import UsageError
from deltakern.cli.inputs import Tensors
from deltakern.cli.training import Step, bind_passes
from deltakern.torch import causal_conv1d, delta_rule, delta_rule_summary, gated_rms_norm

REFERENCE = "reference"


def device_of(kernel: deltakern.Kernel) -> str:
    """Where its tensors must be."""
    return "cuda" if kernel.backend == "cuda" else "cpu"


def choose_kernels(names: Sequence[str] | None, devices: Sequence[str]) -> list[deltakern.Kernel]:
    """The named kernels; without names, all that can run on `devices` but the reference."""
    here = [
        kernel
        for kernel in deltakern.kernels()
        if ("webgpu" if kernel.backend == "webgpu" else device_of(kernel)) in devices
    ]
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
    """A call as a user makes it. With `reuse`, every run writes into the same outputs.

    In a case that trains, `kernel` runs the backward pass, and the forward too if it has one.
    """
    call = bind_passes(partial(_bind_forward, kernel=kernel), case, inputs)
    if isinstance(case, LayerCase):  # It runs several kernels.
        return call
    if case.trains:
        step = Step(partial(_bind_forward, kernel=kernel), case, inputs)
        forward = _plan(step.forward)
        # A GPU's backward pass would run on another thread, out of the sight of `explain`.
        with torch.autograd.set_multithreading_enabled(False):
            backward = _plan(partial(step.backward, step.forward()))
        names = " + ".join(dict.fromkeys((forward.kernel, backward.kernel)))
        return replace(call, kernel=names, workspace_bytes=backward.workspace_bytes)
    plan = _plan(call.run)
    if reuse:
        if isinstance(case, DeltaRuleCase | ConvCase):  # A run would advance their states.
            out = torch.empty_like(next(inputs[name] for name in "vxz" if name in inputs))
        else:
            out = call.read(call.run())["output"]
        outputs = {"out": out}
        if isinstance(case, DeltaRuleCase) and not case.resumes:
            outputs["final_state"] = call.run()[1]
        call = replace(call, run=partial(call.run, **outputs))
    return replace(call, kernel=plan.kernel, workspace_bytes=plan.workspace_bytes)


def bind_parts(case: Case, inputs: Tensors) -> Call:
    """The three ops that a mixer's case stands for."""
    assert isinstance(case, MixerCase)
    return mixer.bind_parts(case, inputs)


def run_reference(case: Case, inputs: Tensors) -> Tensors:
    """For float64 inputs on the host, whose state it advances."""
    with deltakern.use_backend(REFERENCE):
        if isinstance(case, MixerCase):
            return mixer.run_parts(case, inputs)
        call = bind_passes(partial(_bind_forward, kernel=REFERENCE), case, inputs)
        return call.read(call.run())


def _plan(run: Callable[[], object]) -> deltakern.Plan:
    try:
        return deltakern.explain(run)
    except deltakern.UnsupportedError as error:
        raise DeclinedError(str(error)) from None


def _bind_forward(case: Case, inputs: Tensors, kernel: str | None) -> Call:
    if isinstance(case, MixerCase):
        return mixer.bind_whole(case, inputs, kernel)
    if isinstance(case, ProjectionCase):
        return layer.bind_projection(case, inputs, kernel)
    if isinstance(case, LayerCase):
        return layer.bind_layer(case, inputs)
    arguments: dict[str, Any] = {**inputs, "kernel": kernel}
    if case.trains:
        arguments["backward_kernel"] = kernel
        if kernel not in [row.name for row in deltakern.kernels(case.op)]:
            arguments["kernel"] = None
    if isinstance(case, AttentionCase):
        return attention.bind_attention(case, arguments)
    if isinstance(case, IndexCase):
        return attention.bind_index(case, arguments)
    if isinstance(case, NormCase):
        return Call(partial(gated_rms_norm, **arguments, eps=case.eps), output_alone)
    if isinstance(case, SummaryCase):
        del arguments["q"]
        return Call(partial(delta_rule_summary, **arguments, normalize_qk=case.normalize))
    if case.resumes:
        arguments["final_state"] = True if case.trains else inputs["initial_state"]
    if isinstance(case, ConvCase):
        arguments.setdefault("final_state", False)
        return Call(partial(causal_conv1d, **arguments, activation="silu"))
    return Call(partial(delta_rule, **arguments, normalize_qk=case.normalize))
