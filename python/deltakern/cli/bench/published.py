"""Figures of libraries that are hard to install. They are shown as such, and enter no ratio."""

from deltakern.cli.bench.results import Figure, Machine, RowResult

_AUTHORS = "its authors' figure for an H100"
_APART = "measured apart on an H100"

_FIGURES = {
    "gdn-1x2048-h16/32": Figure("flashinfer", 108e-6, _AUTHORS),
    "gdn-1x8192-h16/32": Figure("flashinfer", 246e-6, _AUTHORS),
    "gdn-1x32768-h16/32": Figure("flashinfer", 806e-6, _AUTHORS),
    "gdn-8x4096-h16/32": Figure("flashinfer", 431e-6, "its authors' figure for an H200"),
    "gdn-1x32768-h2/8": Figure("flashinfer", 239e-6, _AUTHORS),
    "gdn-1x8192-h16/64": Figure("flashinfer", 404e-6, _AUTHORS),
    "kda-1x8192-h32/32": Figure("flash-kda", 1057e-6, f"{_APART}, g >= -5 only"),
    "kda-8x4096-h32/32": Figure("flash-kda", 1765e-6, f"{_APART}, g >= -5 only"),
    "conv-8192-last": Figure("causal-conv1d", 117e-6, f"1.6.1, {_APART}"),
    "conv-8192-first": Figure("causal-conv1d", 97e-6, f"1.6.1, {_APART}"),
    "train_gdn-1x8192-h16/32": Figure("flash-qla", 1069e-6, "its authors' figure for an H200"),
    "train_gdn-8x4096-h16/32": Figure("flash-qla", 3512e-6, "its authors' figure for an H200"),
    "train_conv-8192-last": Figure("causal-conv1d", 622e-6, f"1.6.1, eager, {_APART}"),
    "train_conv-8192-first": Figure("causal-conv1d", 461e-6, f"1.6.1, eager, {_APART}"),
    "conv-update": Figure("causal-conv1d", 2.0e-6, f"1.6.1, {_APART}"),
}


def figures_for(row: RowResult, machine: Machine) -> list[Figure]:
    """The figures that bear on this card, for libraries that the row has no time of."""
    figure = _FIGURES.get(row.name)
    if figure is None or not any(card in machine.name for card in ("H100", "H200")):
        return []
    return [] if any(e.name == figure.name and e.time for e in row.entries) else [figure]
