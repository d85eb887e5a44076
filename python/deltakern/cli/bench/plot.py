"""Runs as a chart: each contender's time over the row's floor."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from deltakern.cli.bench.report import format_time, machine_title
from deltakern.cli.bench.results import RowResult, Run

_OUR_COLOURS = ("#0b5cad", "#62a8e5", "#063461", "#a5cdf0")
_PEER_COLOURS = ("#e08a1e", "#3f9b6d", "#b5508c", "#8c6d46", "#7d7d7d", "#c4b52c", "#c8452f")
_GAP = 0.8  # Between rows, in bars.

Bar = tuple[str, float, str]  # Contender, seconds, remark.


def save_plot(runs: Sequence[Run], path: Path) -> None:
    """One panel a run. The suffix chooses the format."""
    heights = [7 + sum(len(_bars(row)) + _GAP for row in run.rows) for run in runs]
    figure = Figure(figsize=(9, 0.15 * sum(heights) + 0.3), dpi=130, layout="constrained")
    panels = figure.subplots(len(runs), squeeze=False, height_ratios=heights)
    colours = _colours(runs)
    for run, axes in zip(runs, panels[:, 0], strict=True):
        _draw(run, axes, colours)
    figure.savefig(path)


def _bars(row: RowResult) -> list[Bar]:
    measured = [(e.name, e.time, "wrong result" * bool(e.wrong)) for e in row.entries if e.time]
    return measured + [(f.name, f.time, f"not run here: {f.source}") for f in row.not_run_here]


def _colours(runs: Sequence[Run]) -> dict[str, str]:
    rows = [row for run in runs for row in run.rows]
    ours = dict.fromkeys(entry.name for row in rows for entry in row.entries if entry.ours)
    peers = dict.fromkeys(name for row in rows for name, _, _ in _bars(row) if name not in ours)
    return {
        **dict(zip(ours, itertools.cycle(_OUR_COLOURS))),
        **dict(zip(peers, itertools.cycle(_PEER_COLOURS))),
    }


def _draw(run: Run, axes: Axes, colours: dict[str, str]) -> None:
    ticks: dict[float, str] = {}
    ratios = [1.0]
    top = 0.0
    for row in run.rows:
        bars = _bars(row)
        for i, (name, seconds, remark) in enumerate(bars):
            ratios.append(seconds / row.floor)
            hollow: dict[str, Any] = {"fill": False, "hatch": "////"} if remark else {}
            colour = colours[name]
            axes.barh(top + i, ratios[-1], 0.82, color=colour, edgecolor=colour, **hollow)
            label = f" {format_time(seconds)}  {name}" + f" ({remark})" * bool(remark)
            axes.text(ratios[-1], top + i, label, va="center_baseline", fontsize=7)
        if bars:
            ticks[top + (len(bars) - 1) / 2] = row.name
            top += len(bars) + _GAP
    left, right = 0.7 * min(ratios), max(ratios)
    axes.set_xscale("log", base=2)
    axes.set_xlim(left, right * (right / left) ** 0.4)  # The labels need room.
    axes.set_ylim(top, -1)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(list(ticks), list(ticks.values()), fontsize=8)
    axes.tick_params(axis="y", length=0)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Time over the hardware's floor (dashed); shorter is better", fontsize=9)
    axes.set_title(machine_title(run.machine), loc="left", fontsize=11)
