"""Linear attention and the block index in `check` and `bench`."""

from dataclasses import replace

import pytest
import torch

from deltakern.cli import ours
from deltakern.cli.accuracy import limit_of, make_reference
from deltakern.cli.bench import report, session
from deltakern.cli.bench.peers import PEERS
from deltakern.cli.bench.results import Entry, Machine, RowResult, Run, Trial
from deltakern.cli.bench.rows import Row
from deltakern.cli.bench.runner import Method, run_row
from deltakern.cli.cases import AttentionCase, CentroidsCase, SuperpositionCase, TopkCase
from deltakern.cli.inputs import make_inputs

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")

DRAGON = AttentionCase("dragon", (19, 19), 3, "float32", 16, 24, trains=True)
TOPK = TopkCase(2, 1200, "float32", 16, 4, top_k=5)
PLAIN = [
    DRAGON,
    replace(DRAGON, lengths=(530,), heads=1),
    CentroidsCase(3, 24, "float32", 16, 8, trains=True),
    SuperpositionCase(2, 3, 9, "float32", 16, trains=True),
]
CASES = [
    *PLAIN,
    replace(DRAGON, form="gla", lengths=(9, 0, 4), packed=True, resumes=True),
    replace(DRAGON, form="retention", resumes=True),
    replace(DRAGON, form="gla", trains=False),
]


def run(case, inputs):
    call = ours.bind(case, inputs, "reference")
    return call.read(call.run())


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("budget", [1, 1000, float("inf")])
def test_a_slice_of_the_reference_matches_the_whole(case, budget):
    reference = make_reference(case, make_inputs(case, "cpu"), budget)
    result = run(case, reference.inputs)
    assert reference.error(result) < 1e-6
    for name, x in result.items():
        error = reference.error({**result, name: x * 1.5})
        assert 0.01 < error < 0.501 if name == "grad_decay" else error == pytest.approx(0.5, 1e-4)


@pytest.mark.parametrize("case", [*CASES, TOPK], ids=str)
def test_moved_bytes_are_those_of_the_tensors(case):
    inputs = make_inputs(case, "cpu")
    tensors = [*inputs.values(), *run(case, inputs).values()]
    if case.trains:
        tensors += [x for name, x in inputs.items() if not name.startswith("grad_")]
    assert case.moved_bytes == sum(x.nbytes for x in tensors if x.ndim > 1)


@pytest.mark.parametrize("budget", [1, float("inf")])
def test_a_choice_is_judged_by_the_true_scores(budget):
    inputs = make_inputs(TOPK, "cpu")
    reference, right = make_reference(TOPK, inputs, budget), run(TOPK, inputs)["output"]

    def error(token, chosen):
        indices = right.clone()
        indices[1, token] = chosen
        return reference.error({"output": indices})

    last = right[1, -1]
    assert error(-1, last) == 0
    assert limit_of(TOPK) < error(-1, last[[1, 0, 2, 3, 4]]) < 1
    assert error(-1, last[[0, 0, 2, 3, 4]]) == torch.inf
    assert error(-1, last.where(last != last[4], -1)) == torch.inf
    assert error(0, torch.tensor([1, 0, 2, 3, 4])) == torch.inf
    assert error(5, TOPK.blocks) == torch.inf


@pytest.mark.parametrize("case", [*PLAIN, TOPK], ids=str)
def test_plain_torch_computes_what_we_do(device, case):
    row = Row("row", case, copies=1)
    peers = [peer for peer in PEERS if peer.device == device and peer.name.startswith("torch")]
    method = Method(Machine(device, "any", 1e8), ["mild"], seconds=0)
    entries = run_row(row, session._lineup(row, device, ["auto"], [], peers), method).entries
    assert sum(not entry.ours for entry in entries) == (3 if isinstance(case, AttentionCase) else 1)
    for entry in entries:
        (trial,) = entry.trials.values()
        assert trial.error < limit_of(case), entry
        assert trial.time, entry
        assert trial.peak_bytes is not None, entry


def test_the_means_include_the_fastest_peer_of_each_row():
    def row(name, *times):
        entries = [
            Entry(contender, contender == "ours", trials={"mild": Trial(0, True, time)})
            for contender, time in zip(("ours", "a", "b"), times, strict=True)
        ]
        return RowResult(name, "", 1, 1, entries=entries)

    rows = [row("x-1", 1, 2, 100), row("x-2", 1, 100, 8)]
    text = report.render([Run(Machine("cpu", "any", 1e9), "", {}, rows)], markdown=True)
    assert "| x | ours | each row's fastest | 2 | 2.00x | 4.00x |" in text
