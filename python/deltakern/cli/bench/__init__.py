"""`deltakern bench`. Listing rows and reporting earlier runs need no torch."""

import argparse
import sys
from pathlib import Path

from deltakern.cli import devices
from deltakern.cli.bench import report, results
from deltakern.cli.bench.peers import PEERS, select_peers
from deltakern.cli.bench.rows import all_rows, matching, select_rows
from deltakern.cli.bench.threads import CORES, pin_threads
from deltakern.cli.errors import UsageError, require
from deltakern.cli.tables import Table

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def run(options: argparse.Namespace) -> int:
    """Returns 1 if a kernel of ours was wrong or failed in this run."""
    if options.list:
        print(_listing(options.device or devices.built()[-1]))
        return 0
    _check_outputs(options)
    runs = _load(options) if options.sources else [_measure(options)]
    print(report.render(runs), end="")
    if options.markdown:
        options.markdown.write_text(report.render(runs, markdown=True), encoding="utf-8")
    if options.plot:
        from deltakern.cli.bench.plot import save_plot

        save_plot(runs, options.plot)
    entries = [entry for row in runs[0].rows for entry in row.entries]
    return int(not options.sources and any(e.ours and (e.wrong or e.failure) for e in entries))


def _check_outputs(options: argparse.Namespace) -> None:
    """Before the run, which may take minutes."""
    paths: list[Path | None] = [options.json, options.markdown, options.plot]
    for path in filter(None, paths):
        if path.is_dir() or not path.parent.is_dir():
            reason = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
            raise UsageError(f"cannot write {path}: {reason}")
    if options.plot:
        if options.plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise UsageError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}")
        require("--plot", "bench", "matplotlib")


def _load(options: argparse.Namespace) -> list[results.Run]:
    given = {
        "--json": options.json,
        "--device": options.device,
        "--peers": options.peers,
        "--kernels": options.kernels != ["auto"],
    }
    if unused := [flag for flag, value in given.items() if value]:
        raise UsageError(f"--from measures nothing, so it does not go with {unused[0]}")
    runs = results.merge(results.load(path) for path in options.sources)
    if options.rows:
        chosen = matching([row.name for run in runs for row in run.rows], options.rows)
        for run in runs:
            run.rows = [row for row in run.rows if row.name in chosen]
    return [run for run in runs if run.rows or not options.rows]


def _measure(options: argparse.Namespace) -> results.Run:
    require("bench", "bench", "torch", "rich")
    if options.threads and options.threads > len(CORES):
        raise UsageError(f"--threads is {options.threads}, but there are {len(CORES)} cores to pin")
    # Threads must be pinned before torch loads, so torch cannot be asked about the device yet.
    pinned = (options.device or devices.built()[-1]) == "cpu" and pin_threads()
    device = devices.choose(options.device)
    suites = [suite for suite in ("scaling", "uneven", "large") if getattr(options, suite)]
    rows = select_rows(device, options.rows, suites)
    peers = select_peers(device, options.peers)
    absent = [peer.name for peer in PEERS if peer.device == device and peer.missing]
    if absent and options.peers is None:
        print(f"Not installed: {', '.join(absent)} (see --list).", file=sys.stderr)

    from deltakern.cli.bench.session import measure

    return measure(options, device, rows, peers, pinned)


def _listing(device: str) -> str:
    rows = Table(["Row", "Runs with", "Case"])
    for row in all_rows(device):
        rows.add(row.name, "" if row.suite == "main" else f"--{row.suite}", str(row.case))
    peers = Table(["Peer", "Status"])
    for peer in PEERS:
        if peer.device == device:
            install = f"pip install {' '.join(peer.missing)}"
            peers.add(peer.name, install if peer.missing else "installed")
    return f"{rows.text()}\n\n{peers.text()}"
