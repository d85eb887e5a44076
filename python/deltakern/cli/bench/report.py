"""A run as tables, for a terminal or in Markdown."""

import statistics
from collections.abc import Iterable, Sequence

from deltakern.cli.bench.results import Entry, Machine, RowResult, Run
from deltakern.cli.tables import Table


def format_time(seconds: float | None) -> str:
    """At least three digits, with the unit."""
    if seconds is None:
        return ""
    value, unit = (seconds * 1e3, "ms") if seconds >= 0.01 else (seconds * 1e6, "µs")
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def machine_title(machine: Machine) -> str:
    """The hardware, and for a CPU how it was used."""
    if machine.threads is None:
        return machine.name
    pinned = "pinned" if machine.pinned else "unpinned"
    return f"{machine.name}, {machine.threads} {pinned} thread{'s' * (machine.threads > 1)}"


def render(runs: Sequence[Run], markdown: bool = False) -> str:
    """Each run's hardware, rows, mean speed-ups and failures."""
    blocks = []
    for run in runs:
        blocks += ["### " * markdown + machine_title(run.machine), _conditions(run)]
        for table in (_rows_table(run), _means_table(run), _failures_table(run)):
            if table.lines:
                blocks.append(table.markdown() if markdown else table.text())
    return "\n\n".join(blocks) + "\n"


def _conditions(run: Run) -> str:
    machine = run.machine
    rates = f"{machine.bytes_per_second / 1e9:.1f} GB/s"
    if machine.flops_per_second:
        rates += f" and {machine.flops_per_second / 1e9:.0f} GFLOP/s"
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    return (
        f"{run.date}; {versions}.\n"
        f"Floors are at the measured {rates}. Times, errors and speed-ups are the worst over the "
        "decays."
    )


def _names(run: Run, ours: bool) -> list[str]:
    return list(dict.fromkeys(e.name for r in run.rows for e in r.entries if e.ours == ours))


def _find(row: RowResult | None, name: str) -> Entry | None:
    return next((entry for entry in row.entries if entry.name == name), None) if row else None


def _speedup(row: RowResult, ours: str, peer: Entry | None) -> float | None:
    entry = _find(row, ours)
    return entry.speedup_over(peer) if entry and peer and not peer.ours else None


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def _mebibytes(size: int | None) -> str:
    return "" if size is None else f"{size / 2**20:.1f} MiB"


def _rows_table(run: Run) -> Table:
    ours = _names(run, ours=True)
    speedups = [f"{name} speed-up>" for name in ours] if len(ours) > 1 else ["Our speed-up>"]
    table = Table(
        [
            "Row",
            "Floor>",
            "Contender",
            "Time>",
            "Eager>",
            "Peak memory>",
            "Over floor>",
            "Error>",
            *speedups,
            "Note",
        ]
    )
    by_name = {row.name: row for row in run.rows}
    for row in run.rows:
        lines = []
        for entry in row.entries:
            if entry.declined and not entry.ours:
                continue
            ratios = [_times(_speedup(row, name, entry)) for name in ours] or [""]
            baseline = _find(by_name.get(row.baseline or ""), entry.name)
            lines.append([*_cells(row, entry), *ratios, "; ".join(_notes(row, entry, baseline))])
        for figure in row.not_run_here:
            blanks = [""] * (4 + len(speedups))
            note = f"not run here: {figure.source}"
            lines.append([figure.name, format_time(figure.time), *blanks, note])
        for i, line in enumerate(lines):
            table.add(*((row.name, format_time(row.floor)) if i == 0 else ("", "")), *line)
    return table


def _cells(row: RowResult, entry: Entry) -> list[str]:
    errors = [trial.error for trial in entry.trials.values()]
    finite = [error for error in errors if error is not None]
    return [
        entry.name if entry.kernel in {"", entry.name} else f"{entry.name} ({entry.kernel})",
        format_time(entry.time),
        format_time(entry.eager),
        _mebibytes(entry.peak_bytes),
        _times(entry.time and entry.time / row.floor),
        "" if not errors else f"{max(finite):.1e}" if finite == errors else "NaN",
    ]


def _notes(row: RowResult, entry: Entry, baseline: Entry | None) -> Iterable[str]:
    if entry.declined:
        yield f"declined: {entry.declined}"
    if entry.failure:
        yield "failed"
    if entry.wrong:
        yield "WRONG" if entry.wrong == ["none"] else f"WRONG under {', '.join(entry.wrong)} decay"
    if row.memory_floor and entry.time:
        yield f"{row.memory_floor / entry.time:.0%} of the bandwidth"
    if baseline and baseline.time and entry.time:
        yield f"{_times(entry.time / baseline.time)} the time of {row.baseline}"
        if entry.workspace_bytes is not None:
            workspace = f"workspace {_mebibytes(entry.workspace_bytes)}"
            if baseline.workspace_bytes:
                workspace += f" ({_times(entry.workspace_bytes / baseline.workspace_bytes)})"
            yield workspace
        if entry.peak_bytes and baseline.peak_bytes:
            yield f"{_times(entry.peak_bytes / baseline.peak_bytes)} its peak memory"


def _means_table(run: Run) -> Table:
    """Speed-ups over the rows of one kind, where there are several."""
    table = Table(["Rows", "Ours", "Peer", "Count>", "Least speed-up>", "Geometric mean>"])
    for kind in dict.fromkeys(row.name.split("-")[0] for row in run.rows):
        rows = [row for row in run.rows if row.name.split("-")[0] == kind]
        for ours in _names(run, ours=True):
            by_peer = {
                peer: [_speedup(row, ours, _find(row, peer)) for row in rows]
                for peer in _names(run, ours=False)
            }
            least = [
                min(filter(None, row), default=None) for row in zip(*by_peer.values(), strict=True)
            ]
            if least not in by_peer.values():
                by_peer["each row's fastest"] = least
            for peer, found in by_peer.items():
                if len(ratios := [ratio for ratio in found if ratio]) > 1:
                    mean = statistics.geometric_mean(ratios)
                    table.add(kind, ours, peer, str(len(ratios)), _times(min(ratios)), _times(mean))
    return table


def _failures_table(run: Run) -> Table:
    failures: dict[tuple[str, str], list[str]] = {}
    for row in run.rows:
        for entry in row.entries:
            if entry.failure:
                failures.setdefault((entry.name, entry.failure), []).append(row.name)
    table = Table(["Failed", "On", "Reason"])
    for (name, reason), rows in failures.items():
        table.add(name, rows[0] + f" and {len(rows) - 1} more" * (len(rows) > 1), reason)
    return table
