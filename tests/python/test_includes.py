"""Includes go one way, as docs/architecture.md describes."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ["deltakern", "core", "platform", "ops", "abi", "objects"]  # "deltakern" is include/.
BACK_ENDS = {"cpu", "cuda", "webgpu"}


def includes(folder):
    """Each file under the folder with each file that it includes, as tuples of path parts."""
    pairs = [
        (path.relative_to(ROOT / folder).parts, Path(name).parts)
        for path in sorted((ROOT / folder).rglob("*"))
        if path.suffix in {".h", ".hpp", ".cpp", ".cuh", ".cu", ".wgsl"}
        for name in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)
    ]
    assert pairs
    return pairs


@pytest.fixture(scope="module")
def library():
    return includes("src") + includes("include")


def test_no_layer_includes_one_above_it(library):
    upward = [(a, b) for a, b in library if LAYERS.index(b[0]) > LAYERS.index(a[0])]
    assert upward == []


def test_front_ends_see_only_the_public_headers():
    assert [(a, b) for a, b in includes("bindings") if b[0] in LAYERS[1:]] == []


def test_ops_build_on_each_other_without_cycles(library):
    ops = TopologicalSorter()
    for a, b in library:
        if a[0] == b[0] == "ops" and a[1] != b[1]:
            ops.add(a[1], b[1])
    order = list(ops.static_order())  # Raises CycleError, which names the cycle.
    assert order.index("delta_rule") < order.index("mixer")


def test_a_back_end_includes_no_other(library):
    assert [(a, b) for a, b in library if len(BACK_ENDS.intersection(a + b)) > 1] == []
