"""`check` and `bench`: they must notice a wrong kernel, and outlive a broken one."""

import contextlib
from dataclasses import replace

import pytest
import torch

import deltakern
from deltakern.cli import devices, main, ours
from deltakern.cli.accuracy import Reference, SummaryReference
from deltakern.cli.bench import results, rows, session, timing
from deltakern.cli.bench.memory import peak_bytes
from deltakern.cli.bench.peers import PEERS, Peer
from deltakern.cli.bench.results import Machine
from deltakern.cli.bench.rows import Row
from deltakern.cli.bench.runner import Contender, Method, run_row
from deltakern.cli.cases import ConvCase, DeltaRuleCase, MixerCase, NormCase, SummaryCase
from deltakern.cli.contender import Call, DeclinedError
from deltakern.cli.inputs import make_inputs, with_own_state
from deltakern.torch import causal_conv1d

RULE = DeltaRuleCase("gdn", (70, 70), 1, 2, "float32", 16, 24)
CASES = [
    RULE,
    DeltaRuleCase("gdn", (1, 1), 2, 4, "float32", 16, 24, resumes=True),
    DeltaRuleCase("kda", (70,), 2, 2, "float32", 16, 24),
    DeltaRuleCase("gdn2", (9, 0, 40, 3), 2, 4, "float32", 16, 24, True, packed=True, resumes=True),
    NormCase(9, 3, "float32", 24),
    ConvCase(2, 9, 40, "float32"),
    ConvCase(2, 9, 40, "float32", channel_last=False),
    ConvCase(2, 1, 40, "float32", resumes=True),
]
TRAINING = [
    replace(case, trains=True)
    for case in (*CASES[:1], DeltaRuleCase("kda", (9,), 1, 3, "float32", 16, 24), *CASES[3:])
]
MIXERS = [
    MixerCase("gdn", (9, 0, 40, 3), 3, 6, "float32", 16, 24, packed=True),
    MixerCase("kda", (1, 1), 2, 2, "float32", 16, 24),
]
needs_gpu = pytest.mark.skipif("cuda" not in devices.usable(), reason="needs a CUDA device")


@contextlib.contextmanager
def registered(spoil):
    """A convolution kernel, "spoilt", that is right but for what `spoil` does to its outputs."""

    def run(call):
        names = ("x", "weight", "activation", "initial_state", "out")
        state = False if call["final_state"] is None else call["final_state"]
        causal_conv1d(**{name: call[name] for name in names}, final_state=state, kernel="reference")
        spoil(call["out"], call["final_state"])

    deltakern.register_kernel("causal_conv", "spoilt", run, backend="cpu")
    try:
        yield
    finally:
        deltakern.unregister_kernel("causal_conv", "spoilt")


def fail(*_):
    raise RuntimeError("no\nluck")


def test_check_passes_and_reaches_every_kernel(capsys):
    status = main(["check"])
    out = capsys.readouterr().out
    assert status == 0, out
    assert "declined" not in out
    assert "untested" not in out
    for kernel in ours.choose_kernels(None, devices.usable()):
        assert f" {kernel.name} " in out


@pytest.mark.parametrize(
    ("spoil", "status", "expected"),
    [
        (lambda out, state: None, 0, "passed."),
        (lambda out, state: out.mul_(1.01), 1, "1.0e-02"),
        (lambda out, state: out[-1, -1, -1].fill_(torch.nan), 1, "inf"),
        (lambda out, state: state is None or state[..., 0].zero_(), 1, "resuming"),
        (fail, 1, "RuntimeError: no luck"),
    ],
    ids=["right", "output", "nan", "state", "raises"],
)
def test_check_judges_a_registered_kernel(capsys, spoil, status, expected):
    with registered(spoil):
        assert main(["check", "--kernels", "spoilt"]) == status
    out = capsys.readouterr().out
    assert expected in out
    assert ("FAILED" in out) == bool(status)


@pytest.mark.parametrize("name", ["output", "state"])
def test_a_summary_is_judged_on_each_sequence(name):
    case = SummaryCase("gdn", (70, 0, 7), 1, 2, "float32", 16, 24, packed=True)
    inputs = make_inputs(case, "cpu")
    reference, call = SummaryReference(case, inputs), ours.bind(case, inputs)
    result = call.read(call.run())
    assert reference.error(result) < 1e-5
    result[name][0] *= 1.01
    assert reference.error(result) == pytest.approx(0.01, rel=0.01)
    result[name][2, 0, 0, 0] = torch.nan
    assert reference.error(result) == torch.inf


@pytest.mark.parametrize("case", CASES + TRAINING + MIXERS, ids=str)
@pytest.mark.parametrize("budget", [1, 100, 5000, float("inf")])
def test_a_slice_of_the_reference_matches_the_whole(case, budget):
    inputs = make_inputs(case, "cpu")
    reference = Reference(case, inputs, budget)
    call = ours.bind(case, with_own_state(reference.inputs), "reference")
    result = call.read(call.run())
    assert reference.error(result) < 1e-6
    for name, x in result.items():
        assert reference.error({**result, name: x * 1.5}) == pytest.approx(0.5, rel=1e-4)


@pytest.mark.parametrize("case", CASES + TRAINING + MIXERS, ids=str)
def test_moved_bytes_are_those_of_the_tensors(case):
    inputs = make_inputs(case, "cpu")
    call = ours.bind(case, inputs)
    tensors = [*inputs.values(), *call.read(call.run()).values()]
    if case.trains:  # The inputs are read again, and the rule writes a state in any case.
        tensors += [x for name, x in inputs.items() if not name.startswith("grad_")]
        if isinstance(case, DeltaRuleCase) and not case.resumes:
            tensors.append(torch.empty(len(case.lengths), case.value_heads, 16, 24))
    assert case.moved_bytes == sum(x.nbytes for x in tensors if x.is_floating_point())


def test_the_mixer_races_its_parts(device):
    row = Row("row", MIXERS[1], copies=2)
    method = Method(Machine(device, "any", 1e9), ["zero"], seconds=0)
    entries = run_row(row, session._lineup(row, device, ["auto"], [], []), method).entries
    assert entries[-1].name == "deltakern parts"
    assert all(entry.time and not entry.wrong for entry in entries), entries


def test_every_timed_step_has_its_share_of_state_writes(device):
    case = MixerCase("gdn", (1,) * 8, 1, 2, "float32", 16, 24, journal=4)
    inputs = make_inputs(case, device)
    call, state = ours.bind(case, inputs), inputs["initial_state"]
    call.prepare(1)
    for _ in range(5):
        before = state.clone()
        call.run()
        assert (state != before).flatten(1).any(1).sum() == 2


def test_peak_memory_counts_what_is_held_at_once(device):
    def call():
        first = torch.empty(1 << 20, dtype=torch.uint8, device=device)
        torch.cat([first, first])
        return first.clone()

    assert peak_bytes(call, device) == 3 << 20


@pytest.mark.parametrize(
    "peer",
    [peer for peer in PEERS if peer.device == "cpu" and "torch" not in peer.modules],
    ids=lambda p: p.name,
)
def test_cpu_peers_compute_what_we_do(peer):
    if peer.missing:
        pytest.skip(f"needs {' and '.join(peer.missing)}")
    errors, reason = {}, ""
    for case in CASES + TRAINING:
        if case.judged_op in peer.ops:
            inputs = make_inputs(case, "cpu")
            try:
                call = peer.bind(case, with_own_state(inputs))
            except DeclinedError as error:
                reason = reason or str(error)
                continue
            errors[str(case)] = Reference(case, inputs).error(call.read(call.run()))
    if not errors and reason.startswith("this version has no"):
        pytest.skip(reason)
    assert len(errors) >= 3
    assert max(errors.values()) < 1e-5, errors


def decline(*_):
    raise DeclinedError("not for me")


def doubled(case, inputs):
    return ours.bind(case, {**inputs, "v": 2 * inputs["v"]})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_row_outlives_its_peers(device):
    contenders = [
        Contender("broken", False, lambda *_: Call(fail)),
        Contender("deltakern", True, ours.bind),
        Contender("wrong", False, doubled),
        Contender("picky", False, decline),
    ]
    method = Method(Machine(device, "any", 1e9), ["mild", "zero"], seconds=0)
    broken, right, wrong, picky = run_row(Row("row", RULE, copies=2), contenders, method).entries
    assert (broken.failure, broken.time) == ("RuntimeError: no luck", None)
    assert (picky.declined, picky.failure, picky.time) == ("not for me", "", None)
    assert wrong.wrong == ["mild", "zero"]
    assert wrong.trials["mild"].error == pytest.approx(1, rel=1e-4)
    assert (right.wrong, right.failure) == ([], "")
    assert all(trial.time for trial in right.trials.values())
    assert (right.eager is not None) == (device == "cuda")


@pytest.mark.parametrize("case", [TRAINING[0], *TRAINING[3:5]], ids=str)
def test_a_training_row_judges_gradients_and_weighs_memory(device, case):
    def with_a_wrong_gradient(case, inputs):
        call = ours.bind(case, inputs)
        return Call(call.run, lambda found: {**found, (last := [*found][-1]): 2 * found[last]})

    contenders = [Contender("ours", True, ours.bind), Contender("x", False, with_a_wrong_gradient)]
    method = Method(Machine(device, "any", 1e9), ["mild"], seconds=0)
    right, wrong = run_row(Row("row", case, copies=2), contenders, method).entries
    assert (right.wrong, right.failure, bool(right.time)) == ([], "", True)
    assert right.peak_bytes >= case.moved_bytes / 4
    assert [trial.error for trial in wrong.trials.values()] == [pytest.approx(1, rel=1e-3)]


@needs_gpu
def test_a_peer_that_cannot_be_captured_spoils_no_other():
    def synchronising(case, inputs):
        call = ours.bind(case, inputs)
        return Call(lambda: (inputs["v"].sum().item(), call.run())[1])

    contenders = [Contender("peer", False, synchronising), Contender("ours", True, ours.bind)]
    method = Method(Machine("cuda", "any", 1e9), ["mild"], seconds=0)
    peer, right = run_row(Row("row", RULE, copies=2), contenders, method).entries
    assert (bool(peer.failure), bool(peer.eager), peer.time) == (True, True, None), peer
    assert (right.failure, bool(right.time)) == ("", True), right


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs `deltakern bench` on two tiny rows. Returns its status and the saved run."""
    tiny = [Row("gdn-tiny", RULE), Row("conv-tiny", CASES[-1], copies=3)]
    monkeypatch.setattr(rows, "all_rows", lambda device: tiny)
    monkeypatch.setattr(session, "measure_machine", lambda *_: Machine("cpu", "any", 1e9))
    threads = str(torch.get_num_threads())

    def run(*arguments):
        path = tmp_path / "run.json"
        options = ["--device", "cpu", "--seconds", "0", "--decays", "mild", "--threads", threads]
        return main(["bench", *options, "--json", str(path), *arguments]), results.load(path)

    return run


def test_bench_times_named_kernels_side_by_side(bench, capsys):
    status, run = bench("--peers", "none", "--kernels", "auto,reference")
    assert status == 0
    for row in run.rows:
        assert [entry.name for entry in row.entries] == ["deltakern", "deltakern out=", "reference"]
        assert all(entry.time and not entry.wrong for entry in row.entries)
        assert row.entries[2].kernel == "reference"
    assert run.versions["torch"] == torch.__version__
    assert "conv-tiny" in capsys.readouterr().out


def test_bench_fails_on_a_wrong_kernel_of_ours(bench, capsys):
    with registered(lambda out, state: out.fill_(torch.nan)):
        status, run = bench("--peers", "none", "--kernels", "spoilt")
    assert status == 1
    assert [row.name for row in run.rows] == ["conv-tiny"]
    assert "WRONG" in capsys.readouterr().out


def test_an_interrupted_bench_keeps_its_rows(bench, monkeypatch):

    def bind(self, case, inputs):
        raise KeyboardInterrupt if isinstance(case, ConvCase) else ImportError("half installed")

    monkeypatch.setattr(Peer, "bind", bind)
    status, run = bench("--peers", "transformers")
    assert status == 130
    (row,) = run.rows
    assert row.entries[0].time
    assert row.entries[-1].failure == "ImportError: half installed"


class SpinningClock:
    """Stands in for `time`, with threads that spin after a call and slow the next contender."""

    def __init__(self):
        self.now = self.cpu = self.spin_left = 0.0
        self.spinner = None

    def perf_counter(self):
        return self.now

    def process_time(self):
        return self.cpu

    def sleep(self, seconds):
        spun = min(seconds, self.spin_left)
        self.now, self.cpu, self.spin_left = (
            self.now + seconds,
            self.cpu + spun,
            self.spin_left - spun,
        )

    def contender(self, seconds, spin):
        def call():
            self.now += seconds * (2 if self.spin_left and self.spinner is not call else 1)
            if spin:
                self.spin_left, self.spinner = spin, call

        return [call]


@pytest.mark.parametrize(("spin", "first"), [(0.07, 1e-3), (float("inf"), 2e-3)])
def test_a_turn_waits_for_spinning_threads_but_not_for_ever(monkeypatch, spin, first):
    clock = SpinningClock()
    monkeypatch.setattr(timing, "time", clock)
    times = timing.interleaved_times([clock.contender(1e-3, 0), clock.contender(3e-3, spin)], 0.1)
    assert times == pytest.approx([first, 3e-3])
