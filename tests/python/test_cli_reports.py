"""Benchmark results: their arithmetic, their files, and `bench --from`."""

import json

import pytest

from deltakern.cli import main
from deltakern.cli.bench import report, results
from deltakern.cli.bench.published import figures_for
from deltakern.cli.bench.results import Entry, Machine, RowResult, Run, Trial
from deltakern.cli.bench.rows import all_rows, select_rows

H100 = Machine("cuda", "NVIDIA H100", 3e12)


def entry(name, wrong=(), **microseconds):
    trials = {d: Trial(1e-3, d not in wrong, t * 1e-6) for d, t in microseconds.items()}
    return Entry(name, name == "deltakern", trials=trials)


def row(name, *entries, baseline=None):
    return RowResult(name, name, 10e-6, 5e-3, baseline, list(entries))


def run(*rows, machine=H100):
    return Run(machine, "2026-01-01 00:00 UTC", {"deltakern": "0.1.0"}, list(rows))


def test_time_is_the_worst_and_speedup_the_least_over_decays():
    ours, peer = entry("deltakern", mild=10, strong=20), entry("fla", mild=25, strong=80)
    assert ours.time == pytest.approx(20e-6)
    assert ours.speedup_over(peer) == pytest.approx(2.5)


def test_a_wrong_result_enters_no_speedup():
    ours, peer = entry("deltakern", mild=10, strong=10), entry("fla", mild=30, strong=5)
    peer.trials["strong"].correct = False
    assert ours.speedup_over(peer) == pytest.approx(3)
    ours.trials["strong"].correct = False
    assert ours.speedup_over(peer) is None


def test_the_floor_is_the_slower_of_memory_and_arithmetic():
    cpu = Machine("cpu", "CPU", bytes_per_second=10, flops_per_second=100)
    assert cpu.floor(moved_bytes=20, flops=100) == 2
    assert cpu.floor(moved_bytes=20, flops=500) == 5


@pytest.mark.parametrize(
    ("name", "megabytes"),
    [
        ("gdn-1x8192-h16/32", 201.3 + 1.6 + 2.1),  # q, k, v, o; gates; state
        ("kda-1x8192-h32/32", 5 * 67.1 + 0.5 + 2.1),
        ("gdn2-1x8192-h32/32", 7 * 67.1 + 2.1),
        ("step-64-h16/32", 2 * 134.2 + 1.6),
        ("conv-8192-last", 2 * 134.2),
    ],
)
def test_moved_bytes(name, megabytes):
    (found,) = select_rows("cuda", [name], [])
    assert found.case.moved_bytes / 1e6 == pytest.approx(megabytes, rel=1e-3)


def test_row_selection():
    def names(patterns, suites=()):
        return [found.name for found in select_rows("cuda", patterns, suites)]

    assert len(names(["gdn"])) == 7
    assert names(["kda-1x8192", "*update"]) == ["kda-1x8192-h32/32", "conv-update"]
    assert names(["uneven-kda"]) == ["even-kda", "uneven-kda"]
    assert len(names(["scaling-gdn-1024000"])) == 3
    assert not any("scaling" in name or "even" in name for name in names([]))
    assert len(names([], ["scaling", "uneven"])) == len(all_rows("cuda"))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_uneven_batch_has_the_tokens_of_its_baseline(device):
    even, uneven = (found.case for found in select_rows(device, ["uneven-gdn"], []))
    assert (uneven.tokens, len(uneven.lengths)) == (even.tokens, len(even.lengths))
    assert max(uneven.lengths) >= uneven.tokens / 2


def test_tables_give_ratios_means_and_failures():
    broken = Entry("cudnn", False, failure="RuntimeError: a | b")
    short, long = entry("deltakern", mild=10), entry("deltakern", mild=95)
    short.workspace_bytes, long.workspace_bytes = 1 << 20, 3 << 20
    short.trials["mild"].peak_bytes, long.trials["mild"].peak_bytes = 2 << 20, 10 << 20
    measured = run(
        row("gdn-a", short, entry("fla", mild=20), broken),
        row("gdn-b", long, entry("fla", mild=760), broken, baseline="gdn-a"),
    )
    text = report.render([measured], markdown=True)
    assert "| gdn | deltakern | fla | 2 | 2.00x | 4.00x |" in text
    assert "9.50x the time of gdn-a; workspace 3.0 MiB (3.00x); 5.00x its peak memory" in text
    assert "| 10.0 MiB |" in text
    assert r"| cudnn | gdn-a and 1 more | RuntimeError: a \| b |" in text


def test_a_published_figure_is_labelled_and_gives_way_to_a_measured_one():
    result = row("gdn-1x8192-h16/32", entry("deltakern", mild=123))
    assert figures_for(result, Machine("cuda", "NVIDIA A100", 1.5e12)) == []
    result.not_run_here = figures_for(result, H100)
    (line,) = (line for line in report.render([run(result)]).splitlines() if "flashinfer" in line)
    assert "not run here" in line
    assert "2.00x" not in line
    result.entries.append(entry("flashinfer", mild=200))
    assert figures_for(result, H100) == []


def test_json_round_trip(tmp_path):
    result = row("gdn-1x8192-h16/32", entry("deltakern", mild=10), entry("fla", mild=20))
    result.entries[1].trials["mild"].error = None
    result.not_run_here = figures_for(result, H100)
    results.save(run(result), tmp_path / "run.json")
    assert results.load(tmp_path / "run.json") == run(result)
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_a_later_row_replaces_an_earlier_one_whole():
    first = run(row("a", entry("deltakern", mild=1), entry("fla", mild=2)), row("b"))
    second = run(row("a", entry("deltakern", mild=3)))
    other = run(row("a"), machine=Machine("cpu", "CPU", 1e10, threads=2))
    gpu, cpu = results.merge([first, other, second])
    assert gpu.rows == [second.rows[0], first.rows[1]]
    assert cpu == other


def test_from_renders_several_files(tmp_path, capsys):
    cpu = Machine("cpu", "Some CPU", 1e10, 5e10, threads=2, pinned=True)
    pair = (entry("deltakern", mild=20), entry("fla", wrong=["mild"], mild=5))
    results.save(run(row("gdn-a", *pair), row("conv-b", *pair)), tmp_path / "gpu.json")
    results.save(run(row("gdn-c", *pair), machine=cpu), tmp_path / "cpu.json")
    sources = [str(tmp_path / "gpu.json"), str(tmp_path / "cpu.json")]
    outputs = ["--markdown", str(tmp_path / "t.md"), "--plot", str(tmp_path / "p.png")]
    assert main(["bench", "--from", *sources, "--rows", "gdn", *outputs]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "t.md").read_text(encoding="utf-8")):
        assert "NVIDIA H100" in text
        assert "Some CPU, 2 pinned threads" in text
        assert "WRONG under mild decay" in text
        assert "conv-b" not in text
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("content", ["", "[1]", "{}", json.dumps({"format": 2})])
def test_from_refuses_other_files(tmp_path, capsys, content):
    (tmp_path / "x.json").write_text(content)
    assert main(["bench", "--from", str(tmp_path / "x.json")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "x.json" in line


@pytest.mark.parametrize(("key", "value"), [("floor", None), ("limit", "n/a"), ("name", 3)])
def test_from_names_a_value_of_the_wrong_type(tmp_path, capsys, key, value):
    path = tmp_path / "x.json"
    results.save(run(row("gdn-a", entry("deltakern", mild=10))), path)
    document = json.loads(path.read_text())
    document["rows"][0][key] = value
    path.write_text(json.dumps(document))
    assert main(["bench", "--from", str(path)]) == 2
    assert f"{key} is {value!r}" in capsys.readouterr().err
