"""A short form of bench/long_decode.py, with tiny heads."""

import operator
import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import deltakern
from oracles import LIMITS

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")

bench = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "bench/long_decode.py")))
SIZE = 16


@pytest.fixture(params=["cpu", "cuda", "webgpu"])
def backend(request):
    if request.param == "webgpu" and not os.environ.get("DELTAKERN_WEBGPU_ADAPTER"):
        pytest.skip("DELTAKERN_WEBGPU_ADAPTER names no adapter to test")
    return request.getfixturevalue("cuda") if request.param == "cuda" else request.param


def limits_of(case, expected):
    """For each head."""
    limit = LIMITS[getattr(torch, case.dtype)]
    if case.op == "layer" and case.dtype == "bfloat16":
        limit *= 3  # docs/development.md says why.
    if case.state_dtype == "float32":
        return [limit] * bench.HEADS
    # Each step rounds the state. The reference shows what that costs with exact arithmetic, and a
    # kernel that rounds otherwise draws other errors of that size.
    with deltakern.use_backend("reference"):
        rounded = bench.decode(case, "cpu")[0]
    return [limit + 1.25 * error for error in bench.errors(rounded, expected)]


@pytest.mark.parametrize("op", bench.OPS)
def test_neither_memory_nor_the_error_grows(backend, op):
    periods = 5 if backend == "webgpu" else 10
    for case in bench.cases(backend, size=SIZE, period=100, periods=periods):
        if case.op != op:
            continue
        outputs, growth = bench.decode(case, backend)
        expected = bench.reference(case)
        errors, limits = bench.errors(outputs, expected), limits_of(case, expected)
        assert all(map(operator.le, errors, limits)), (case, errors, limits)
        # The least that a step could leak is one object, or 32 bytes.
        steps = case.period * periods * 4 // 5
        if growth.heap >= 16 * steps:  # A table may double once, at any time. A leak shows again.
            growth = bench.decode(case, backend)[1]
        assert growth.heap < 16 * steps, case
        assert growth.objects < steps / 2, case
        assert growth.device <= 0, case
