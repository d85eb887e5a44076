"""The projections and the layer in `check` and `bench`."""

import pytest

from deltakern.cli import ours
from deltakern.cli.accuracy import Reference
from deltakern.cli.bench import report, session
from deltakern.cli.bench.results import Machine, Run
from deltakern.cli.bench.rows import Row
from deltakern.cli.bench.runner import Method, run_row
from deltakern.cli.cases import LayerCase, MixerCase, ProjectionCase
from deltakern.cli.inputs import make_inputs, with_own_state

STEP = MixerCase("gdn", (1, 1), 2, 4, "float32", 16, 16)
each_case = pytest.mark.parametrize(
    "case",
    [
        ProjectionCase(9, 40, 128, "float32", 3),
        ProjectionCase(1, 40, 128, "float32", 0, constant_weights=True),
        LayerCase(STEP, 128),
        LayerCase(STEP, 128, bits=0),
    ],
    ids=str,
)


@each_case
@pytest.mark.parametrize("budget", [20, float("inf")])
def test_the_reference_judges_every_result_and_the_bytes_are_the_tensors(case, budget):
    inputs = make_inputs(case, "cpu")
    reference = Reference(case, inputs, budget)
    call = ours.bind(case, with_own_state(inputs))
    result = call.read(call.run())
    assert reference.error(result) < 1e-5
    for name, x in result.items():
        assert reference.error({**result, name: x * 1.5}) == pytest.approx(0.5, rel=1e-4)
    assert case.moved_bytes == sum(x.nbytes for x in (*inputs.values(), *result.values()))


@each_case
def test_a_row_shows_its_share_of_the_bandwidth(device, case):
    row = Row("row", case, copies=2, shows_bandwidth=True)
    method = Method(Machine(device, "any", 1e9), ["mild"], seconds=0)
    result = run_row(row, session._lineup(row, device, ["auto"], [], []), method)
    assert all(entry.time and not entry.wrong for entry in result.entries), result.entries
    result.entries[0].trials["none"].time = case.moved_bytes / 0.6e9
    assert "60% of the bandwidth" in report.render([Run(method.machine, "", {}, [result])])
