"""A short form of bench/long_decode.py, with tiny heads."""

import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from oracles import LIMITS

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")

bench = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "bench/long_decode.py")))
SIZE = 16


@pytest.fixture(params=["cpu", "cuda", "webgpu"])
def backend(request):
    if request.param == "webgpu" and not os.environ.get("DELTAKERN_WEBGPU_ADAPTER"):
        pytest.skip("DELTAKERN_WEBGPU_ADAPTER names no adapter to test")
    return request.getfixturevalue("cuda") if request.param == "cuda" else request.param


def limit_of(case):
    limit = LIMITS[getattr(torch, case.dtype)]
    if case.op == "layer" and case.dtype == "bfloat16":
        limit *= 3  # docs/development.md says why.
    # Each step rounds the state, and the rule takes about 2 K steps to forget that.
    return limit + (2**-9 * (2 * SIZE) ** 0.5 if case.state_dtype == "bfloat16" else 0)


@pytest.mark.parametrize("op", bench.OPS)
def test_neither_memory_nor_the_error_grows(backend, op):
    periods = 5 if backend == "webgpu" else 15
    for case in bench.cases(backend, size=SIZE, period=100, periods=periods):
        if case.op != op or (backend == "webgpu" and case.dtype == "float32" != case.state_dtype):
            continue
        outputs, growth = bench.decode(case, backend)
        assert max(bench.errors(outputs, bench.reference(case))) <= limit_of(case), case
        # The least that a step could leak is one object, or 32 bytes.
        steps = case.period * periods * 4 // 5
        assert growth.heap < 16 * steps, case
        assert growth.objects < steps / 2, case
        assert growth.device <= 0, case
