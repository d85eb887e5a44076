"""`deltakern check`: every available kernel against the float64 reference."""

import argparse
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from deltakern import Kernel
from deltakern.cli import devices, ours
from deltakern.cli.accuracy import AnyReference, limit_of, make_reference
from deltakern.cli.cases import (
    ELEMENT_BYTES,
    AttentionCase,
    Case,
    CentroidsCase,
    CommitCase,
    ConvCase,
    DeltaRuleCase,
    MixerCase,
    NormCase,
    ProjectionCase,
    Rule,
    SummaryCase,
    SuperpositionCase,
    TopkCase,
)
from deltakern.cli.contender import DeclinedError
from deltakern.cli.errors import UsageError, one_line
from deltakern.cli.inputs import make_inputs, with_own_state
from deltakern.cli.tables import Table

_RULES: tuple[Rule, ...] = ("gdn", "kda", "gdn2")
# The sizes that have tuned kernels, and one that only a general kernel takes.
_HEAD_SIZES = ((64, 64), (128, 128), (256, 256), (96, 192), (40, 23))


@dataclass(frozen=True)
class _Outcome:
    case: str
    error: float
    limit: float
    failure: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


def all_cases() -> Iterator[tuple[Case, str]]:
    """Cases and their decays: each forward, and then with its backward pass."""
    for case, decay in itertools.chain(_forward_cases(), _attention_cases()):
        yield case, decay
        is_step = isinstance(case, DeltaRuleCase | ConvCase) and case.is_step
        if not is_step and not isinstance(
            case, SummaryCase | MixerCase | ProjectionCase | TopkCase
        ):
            yield replace(case, trains=True), decay


def _forward_cases() -> Iterator[tuple[Case, str]]:
    """Lengths are uneven, so that each ends inside a chunk or a tile."""
    for dtype, rule in itertools.product(ELEMENT_BYTES, _RULES):
        for sizes in _HEAD_SIZES:
            shape = (1, 2, dtype, *sizes)
            yield DeltaRuleCase(rule, (70, 0, 7), *shape, True, packed=True, resumes=True), "mild"
            yield DeltaRuleCase(rule, (1, 1), *shape, normalize=True, resumes=True), "mild"
        yield DeltaRuleCase(rule, (130, 130), 1, 1, dtype), "strong"
        for sizes in ((128, 128), (40, 23)):
            yield SummaryCase(rule, (70, 0, 7), 1, 2, dtype, *sizes, True, packed=True), "mild"
        yield SummaryCase(rule, (130,), 1, 1, dtype), "strong"
    # Long enough to be split across a GPU, with nothing forgotten on the way.
    for rule in _RULES:
        yield DeltaRuleCase(rule, (2100,), 1, 1, "bfloat16"), "zero"
    for dtype, width in itertools.product(ELEMENT_BYTES, (2, 3, 4, 7)):
        for channel_last, resumes in itertools.product((True, False), repeat=2):
            yield ConvCase(2, 136, 264, dtype, width, channel_last, resumes), ""
        yield ConvCase(2, 37, 67, dtype, width), ""
        yield ConvCase(3, 1, 264, dtype, width, resumes=True), ""
    for dtype, size in itertools.product(ELEMENT_BYTES, (64, 128, 192, 256, 23)):
        yield NormCase(37, 3, dtype, size), ""
    for dtype, rule, sizes in itertools.product(ELEMENT_BYTES, _RULES[:2], ((128, 128), (40, 23))):
        shape = (1, 2, dtype, *sizes)
        yield MixerCase(rule, (70, 0, 1, 7), *shape, packed=True), "mild"
        yield MixerCase(rule, (1, 1), *shape), "mild"
        for kind in (MixerCase, CommitCase):
            yield kind(rule, (4, 4), *shape, journal=4), "mild"
    for dtype, bits, tokens in itertools.product(ELEMENT_BYTES, (0, 2, 3, 4, 5, 6, 8), (1, 5, 70)):
        yield ProjectionCase(tokens, 136, 384, dtype, bits), ""


def _attention_cases() -> Iterator[tuple[Case, str]]:
    for dtype in ELEMENT_BYTES:
        for sizes in ((64, 64), (128, 128), (40, 23)):
            yield AttentionCase("gla", (70, 0, 7), 2, dtype, *sizes, True, resumes=True), "mild"
        yield AttentionCase("gla", (130,), 1, dtype), "strong"
        yield AttentionCase("retention", (1, 1), 2, dtype, resumes=True), "mild"
        yield AttentionCase("dragon", (130, 130), 2, dtype, 24, 96), "zero"
        for resumes in (False, True):
            yield AttentionCase("dragon", (70,), 2, dtype, 512, 64, resumes=resumes), "mild"
        for size, block_size in ((64, 64), (23, 5)):
            yield CentroidsCase(2, 150, dtype, size, block_size), ""
        yield TopkCase(1, 2500, dtype), ""
        yield TopkCase(2, 150, dtype, 23, 5, top_k=3), ""
        for size in (128, 23):
            yield SuperpositionCase(2, 3, 37, dtype, size), ""


def run(options: argparse.Namespace) -> int:
    """Returns 1 if any kernel is off by more than its limit, or fails."""
    if options.device == "webgpu":
        if reason := devices.why_no_webgpu():
            raise UsageError(f"webgpu is unavailable: {reason}")
        targets = ["webgpu"]
    else:
        targets = [devices.choose(options.device)] if options.device else devices.usable()
    kernels = ours.choose_kernels(options.kernels, targets)
    outcomes: dict[tuple[Kernel, str], list[_Outcome]] = {}
    for case, decay in all_cases():
        takers = [kernel for kernel in kernels if kernel.op == case.judged_op]
        if not takers:
            continue
        inputs = make_inputs(case, "cpu", decay or "mild")
        reference = make_reference(case, inputs)
        title = f"{case}, {decay} decay" if decay else str(case)
        for kernel in takers:
            if outcome := _try(kernel, case, title, reference):
                outcomes.setdefault((kernel, case.dtype), []).append(outcome)

    print(_table(kernels, outcomes, options.verbose).text())
    results = list(itertools.chain.from_iterable(outcomes.values()))
    failed = sum(not outcome.passed for outcome in results)
    print(f"\n{failed} of {len(results)} FAILED." if failed else f"\nAll {len(results)} passed.")
    return int(failed > 0)


def _try(kernel: Kernel, case: Case, title: str, reference: AnyReference) -> _Outcome | None:
    limit = limit_of(case)
    try:
        inputs = with_own_state(reference.inputs)
        moved = {name: x.to(ours.device_of(kernel)) for name, x in inputs.items()}
        call = ours.bind(case, moved, kernel.name)
        return _Outcome(title, reference.error(call.read(call.run())), limit)
    except DeclinedError:
        return None
    except Exception as error:  # One kernel's failure must not hide the others' results.
        return _Outcome(title, math.inf, limit, one_line(error))


def _table(
    kernels: list[Kernel], outcomes: dict[tuple[Kernel, str], list[_Outcome]], verbose: bool
) -> Table:
    case_header = "Case" if verbose else "Worst case"
    table = Table(["Op", "Kernel", "Dtype", "Passed>", "Error>", "Limit>", "Result", case_header])
    posed = {case.judged_op for case, _ in all_cases()}
    for kernel in kernels:
        dtypes = [dtype for dtype in ELEMENT_BYTES if (kernel, dtype) in outcomes]
        if not dtypes:
            reason = "it declined every case" if kernel.op in posed else "this op has no cases"
            table.add(kernel.op, kernel.name, "", "0/0", "", "", "untested", reason)
        for dtype in dtypes:
            found = outcomes[kernel, dtype]
            for group in [[outcome] for outcome in found] if verbose else [found]:
                worst = max(group, key=lambda outcome: outcome.error)
                table.add(
                    kernel.op,
                    kernel.name,
                    dtype,
                    f"{sum(outcome.passed for outcome in group)}/{len(group)}",
                    f"{worst.error:.1e}",
                    f"{worst.limit:.0e}",
                    "ok" if worst.passed else "FAILED",
                    f"{worst.case}: {worst.failure}" if worst.failure else worst.case,
                )
    return table
