"""Checks and times the contenders on one row."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from deltakern.cli.accuracy import AnyReference, limit_of, make_reference
from deltakern.cli.bench import timing
from deltakern.cli.bench.memory import peak_bytes
from deltakern.cli.bench.published import figures_for
from deltakern.cli.bench.results import Entry, Machine, RowResult, Trial
from deltakern.cli.bench.rows import Row
from deltakern.cli.cases import AttentionCase, Case, DeltaRuleCase, TopkCase
from deltakern.cli.contender import Call, DeclinedError
from deltakern.cli.errors import one_line
from deltakern.cli.inputs import Tensors, make_inputs, with_own_state

_REFERENCE_BUDGET = 1 << 19

# A peer need not meet our accuracy limits to be raced. It only has to compute the same thing.
_PEER_SLACK = 10


@dataclass(frozen=True)
class Contender:
    """One of our kernels, or a peer."""

    name: str
    ours: bool
    bind: Callable[[Case, Tensors], Call]


@dataclass(frozen=True)
class Method:
    """How a run measures."""

    machine: Machine
    decays: Sequence[str]
    seconds: float


def run_row(row: Row, contenders: Sequence[Contender], method: Method) -> RowResult:
    """Whatever a contender raises is recorded in its entry."""
    case = row.case
    floor = method.machine.floor(case.moved_bytes, case.flops)
    entries = [Entry(contender.name, contender.ours) for contender in contenders]
    result = RowResult(row.name, str(case), floor, limit_of(case), row.baseline, entries)
    if row.shows_bandwidth:
        result.memory_floor = method.machine.floor(case.moved_bytes, 0)
    for decay in method.decays if isinstance(case, DeltaRuleCase | AttentionCase) else ["none"]:
        racing = [
            (contender, entry)
            for contender, entry in zip(contenders, entries, strict=True)
            if not entry.declined and (entry.trials or not entry.failure)
        ]
        if racing and device_works(method.machine.device):
            with torch.no_grad():
                _run_decay(row, decay, racing, method)
    result.not_run_here = figures_for(result, method.machine)
    return result


def device_works(device: str) -> bool:
    """False once a kernel has faulted: CUDA then refuses every call of the process."""
    try:
        if device == "cuda":
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


@contextlib.contextmanager
def _recording(entry: Entry) -> Iterator[None]:
    try:
        yield
    except DeclinedError as error:
        entry.declined = str(error)
    except Exception as error:
        entry.failure = entry.failure or one_line(error)


def _run_decay(
    row: Row, decay: str, racing: Sequence[tuple[Contender, Entry]], method: Method
) -> None:
    case, device = row.case, method.machine.device
    if device == "cuda":
        torch.cuda.empty_cache()
    inputs = make_inputs(case, device, decay)
    reference = make_reference(case, inputs, _REFERENCE_BUDGET)
    copies = [inputs]
    for _ in range((row.copies or _copies(case, device)) - 1):
        copies.append({name: x.clone() for name, x in inputs.items()})

    turns: list[tuple[Trial, timing.Rotation]] = []
    for contender, entry in racing:
        if not device_works(device):
            return
        with _recording(entry):
            trial = entry.trials[decay] = _check(contender, entry, case, reference)
            calls = [_ready(contender, case, copy, number) for number, copy in enumerate(copies)]
            if case.trains or isinstance(case, TopkCase):
                trial.peak_bytes = peak_bytes(calls[0], device)
            if device == "cuda":
                trial.eager = timing.eager_time(calls, method.seconds)
                # A graph of 0.4 ms or more hides the few microseconds between two replays.
                floor = method.machine.floor(case.moved_bytes, case.flops)
                trial.time = timing.graph_time(calls, min(int(4e-4 / floor), 256), method.seconds)
            else:
                for call in calls:
                    call()
                turns.append((trial, calls))
    times = timing.interleaved_times([calls for _, calls in turns], method.seconds)
    for (trial, _), seconds in zip(turns, times, strict=True):
        trial.time = seconds


def _ready(contender: Contender, case: Case, inputs: Tensors, number: int) -> Callable[[], object]:
    call = contender.bind(case, with_own_state(inputs))
    if call.prepare:
        call.prepare(number)
    return call.run


def _check(contender: Contender, entry: Entry, case: Case, reference: AnyReference) -> Trial:
    call = contender.bind(case, with_own_state(reference.inputs))
    entry.kernel, entry.workspace_bytes = call.kernel, call.workspace_bytes
    error = reference.error(call.read(call.run()))
    limit = limit_of(case) * (1 if contender.ours else _PEER_SLACK)
    return Trial(error if math.isfinite(error) else None, error <= limit)


def _copies(case: Case, device: str) -> int:
    """Enough input sets that L2 has lost each by its next turn."""
    if device != "cuda":
        return 1
    cache = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    if case.moved_bytes > 32 * cache:
        return 1
    # A step reads and writes the same state, so it occupies only half of what it moves.
    return max(2, math.ceil(4 * cache / case.moved_bytes))
