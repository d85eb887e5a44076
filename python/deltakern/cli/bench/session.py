"""One run of the benchmark, from choosing the contenders to the last row."""

import argparse
import datetime
import platform
import sys
from collections.abc import Sequence
from functools import partial

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

import deltakern
from deltakern.cli import ours
from deltakern.cli.bench import results
from deltakern.cli.bench.machine import measure_machine
from deltakern.cli.bench.peers import Peer
from deltakern.cli.bench.report import format_time
from deltakern.cli.bench.rows import Row
from deltakern.cli.bench.runner import Contender, Method, device_works, run_row
from deltakern.cli.bench.threads import CORES
from deltakern.cli.errors import UsageError


def measure(
    options: argparse.Namespace, device: str, rows: list[Row], peers: list[Peer], pinned: bool
) -> results.Run:
    """Runs the rows, saving after each. Stops early if the device faults."""
    named = [name for name in options.kernels if name != "auto"]
    kernels = ours.choose_kernels(named, [device]) if named else []
    lineups = {row.name: _lineup(row, device, options.kernels, kernels, peers) for row in rows}
    rows = [row for row in rows if any(contender.ours for contender in lineups[row.name])]
    if not rows:
        raise UsageError(f"none of these rows is for {', '.join(named)}")

    if device == "cpu" or options.threads:
        torch.set_num_threads(options.threads or min(2, len(CORES)))  # We run on torch's pool.
    seconds = (0.02 if device == "cuda" else 0.5) if options.seconds is None else options.seconds
    method = Method(measure_machine(device, pinned), options.decays, seconds)
    date = datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%d %H:%M UTC")
    run = results.Run(method.machine, date, {})
    console = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    # A thread that redraws the bar would take time from the contenders.
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(rows))
        for row in rows:
            progress.update(task, description=row.name, refresh=True)
            try:
                run.rows.append(run_row(row, lineups[row.name], method))
            except (torch.OutOfMemoryError, MemoryError):
                print(f"{row.name}: left out, as its inputs do not fit in memory", file=sys.stderr)
                continue
            run.versions = _versions(device, peers)
            if options.json:
                results.save(run, options.json)
            progress.advance(task)
            if not console.is_terminal:
                times = (f"{e.name} {format_time(e.time)}" for e in run.rows[-1].entries if e.time)
                print(f"{row.name}: {', '.join(times)}", file=sys.stderr, flush=True)
            if not device_works(device):
                print(f"A kernel faulted on {row.name}, so the run ends here.", file=sys.stderr)
                break
    return run


def _lineup(
    row: Row,
    device: str,
    names: Sequence[str],
    kernels: Sequence[deltakern.Kernel],
    peers: Sequence[Peer],
) -> list[Contender]:
    op = row.case.judged_op
    lineup = []
    for name in names:
        if name == "auto":
            lineup.append(Contender("deltakern", True, ours.bind))
            if device == "cpu" and row.suite == "main" and not row.case.trains and op != "layer":
                # Fresh pages are dear on a CPU. ONNX Runtime is spared them; torch code is not.
                lineup.append(Contender("deltakern out=", True, partial(ours.bind, reuse=True)))
            if op == "mixer":
                lineup.append(Contender("deltakern parts", True, ours.bind_parts))
        elif any((kernel.op, kernel.name) == (op, name) for kernel in kernels):
            lineup.append(Contender(name, True, partial(ours.bind, kernel=name)))
    if row.suite in ("main", "large"):
        lineup += [Contender(peer.name, False, peer.bind) for peer in peers if op in peer.ops]
    return lineup


def _versions(device: str, peers: Sequence[Peer]) -> dict[str, str]:
    versions = {
        "deltakern": deltakern.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    if device == "cuda" and peers and "triton" in sys.modules:
        versions["triton"] = sys.modules["triton"].__version__
    for peer in peers:
        versions = {**versions, **peer.version(), "torch": versions["torch"]}
    return versions
