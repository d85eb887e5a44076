"""A run's results and their JSON file. Times are in seconds."""

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin

from deltakern.cli.errors import UsageError, one_line

FORMAT = 1


@dataclass
class Machine:
    """What a run was measured on."""

    device: str
    name: str
    bytes_per_second: float  # Read and written, in a copy.
    flops_per_second: float | None = None  # CPU only: the rest have floors set by memory alone.
    threads: int | None = None
    pinned: bool = False
    host: str = ""

    def floor(self, moved_bytes: int, flops: int) -> float:
        """The least time that such work can take here."""
        compute = flops / self.flops_per_second if self.flops_per_second else 0.0
        return max(moved_bytes / self.bytes_per_second, compute)


@dataclass
class Trial:
    """One contender on one row under one decay."""

    error: float | None  # The worst of output, state and gradients. None: not finite.
    correct: bool
    time: float | None = None  # On a GPU, in a CUDA graph.
    eager: float | None = None
    peak_bytes: int | None = None  # Beyond the inputs; in training and top-k rows.


@dataclass
class Entry:
    """One contender on one row."""

    name: str
    ours: bool
    kernel: str = ""
    workspace_bytes: int | None = None
    trials: dict[str, Trial] = field(default_factory=dict)  # By decay; a convolution has "none".
    declined: str = ""
    failure: str = ""

    @property
    def time(self) -> float | None:
        """The worst over the decays."""
        return max((t.time for t in self.trials.values() if t.time), default=None)

    @property
    def eager(self) -> float | None:
        """The worst over the decays."""
        return max((t.eager for t in self.trials.values() if t.eager), default=None)

    @property
    def peak_bytes(self) -> int | None:
        """The worst over the decays."""
        return max((t.peak_bytes for t in self.trials.values() if t.peak_bytes), default=None)

    @property
    def wrong(self) -> list[str]:
        """The decays under which the result missed the reference."""
        return [decay for decay, trial in self.trials.items() if not trial.correct]

    def speedup_over(self, peer: "Entry") -> float | None:
        """The least ratio over the decays that the peer gets right. None if we are ever wrong."""
        if self.wrong:
            return None
        pairs = [(self.trials[d], t) for d, t in peer.trials.items() if d in self.trials]
        ratios = [b.time / a.time for a, b in pairs if a.time and b.time and b.correct]
        return min(ratios, default=None)


@dataclass
class Figure:
    """A time taken by someone else, or in another run."""

    name: str
    time: float
    source: str


@dataclass
class RowResult:
    """Every contender on one row."""

    name: str
    description: str
    floor: float
    limit: float
    baseline: str | None = None
    entries: list[Entry] = field(default_factory=list)
    not_run_here: list[Figure] = field(default_factory=list)
    memory_floor: float | None = None  # In rows that show their share of the bandwidth.


@dataclass
class Run:
    """Rows measured on one machine."""

    machine: Machine
    date: str
    versions: dict[str, str]
    rows: list[RowResult] = field(default_factory=list)


def save(run: Run, path: Path) -> None:
    """Replaces the file in one step, so that a run cut off at any moment leaves it whole."""
    partial = path.with_name(f"{path.name}.partial")
    document = {"format": FORMAT, **dataclasses.asdict(run)}
    partial.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n", encoding="utf-8")
    partial.replace(path)


def load(path: Path) -> Run:
    """Reads what `save` wrote."""
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
        if document["format"] != FORMAT:
            raise UsageError(f"{path} has format {document['format']!r}, not {FORMAT}")
        rows = [_row(**row) for row in document["rows"]]
        run = Run(Machine(**document["machine"]), document["date"], document["versions"], rows)
        _check_types(run, Run, "the file")
        return run
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is not a result of deltakern bench ({one_line(error)})") from None


def _check_types(value: Any, kind: Any, name: str) -> None:
    """Raises TypeError unless `value`, and all that it holds, is of the annotated `kind`."""
    origin = get_origin(kind)
    kinds = get_args(kind) if origin in (Union, UnionType) else (origin or kind,)
    if not isinstance(value, (*kinds, int) if float in kinds else kinds):
        raise TypeError(f"{name} is {value!r}")
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _check_types(item, get_args(kind)[-1], name)
    elif dataclasses.is_dataclass(value):
        for member in dataclasses.fields(value):
            _check_types(getattr(value, member.name), member.type, member.name)


def _row(entries: list[Any], not_run_here: list[Any], **rest: Any) -> RowResult:
    return RowResult(
        **rest,
        entries=[_entry(**entry) for entry in entries],
        not_run_here=[Figure(**figure) for figure in not_run_here],
    )


def _entry(trials: dict[str, Any], **rest: Any) -> Entry:
    return Entry(**rest, trials={decay: Trial(**trial) for decay, trial in trials.items()})


def merge(runs: Iterable[Run]) -> list[Run]:
    """One run for each machine. A later row replaces an earlier one whole: no ratio spans runs."""
    merged: dict[tuple[str, int | None], Run] = {}
    for run in runs:
        key = (run.machine.name, run.machine.threads)
        earlier = merged.get(key, run)
        rows = {row.name: row for row in (*earlier.rows, *run.rows)}
        versions = {**earlier.versions, **run.versions}
        merged[key] = dataclasses.replace(run, versions=versions, rows=list(rows.values()))
    return list(merged.values())
