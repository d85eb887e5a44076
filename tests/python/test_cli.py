"""The command line and `info`."""

import subprocess
import sys

import pytest

import deltakern
from deltakern.cli import devices, main


def command(*arguments, hidden=()):
    """Runs `python -m deltakern` as if the `hidden` packages were not installed."""
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({list(hidden)}));"
        "runpy.run_module('deltakern', run_name='__main__')"
    )
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=120
    )


def test_info_needs_no_framework():
    result = command("info", hidden=["torch", "numpy", "rich", "transformers"])
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(f"deltakern {deltakern.__version__}\n")
    devices.start_webgpu()
    for backend in deltakern.status().backends.values():
        assert backend.reason in result.stdout
    for kernel in deltakern.kernels():
        assert kernel.name in result.stdout


def test_listing_rows_needs_no_framework():
    result = command("bench", "--list", "--device", "cuda", hidden=["torch", "rich", "fla"])
    assert result.returncode == 0, result.stderr
    assert "gdn-1x8192-h16/32" in result.stdout
    assert "pip install fla-core" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "hidden", "extra"),
    [
        (["check"], "torch", "torch"),
        (["bench"], "rich", "bench"),
        (["bench", "--plot", "x.png"], "matplotlib", "bench"),
        (["generate", "--demo"], "transformers", "transformers"),
    ],
)
def test_a_missing_extra_names_the_pip_command(arguments, hidden, extra):
    result = command(*arguments, hidden=[hidden])
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert hidden in line
    assert line.endswith(f"pip install 'deltakern[{extra}]'")


def test_a_bad_variable_is_a_one_line_error(monkeypatch):
    monkeypatch.setenv("DELTAKERN_BACKEND", "abacus")
    result = command("info")
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert "abacus" in line


@pytest.mark.parametrize("name", ["info", "check", "bench", "generate"])
def test_help(capsys, name):
    with pytest.raises(SystemExit) as stop:
        main([name, "--help"])
    assert stop.value.code == 0
    assert f"usage: deltakern {name}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "COMMAND"),
        ("frobnicate", "invalid choice"),
        ("check --kernels nope", "no kernel 'nope'"),
        ("bench --rows nope", "no row matches 'nope'"),
        ("bench --rows gdn,", "separated by commas"),
        ("bench --peers nope", "no peer 'nope'"),
        ("bench --kernels nope --peers none", "no kernel 'nope'"),
        ("bench --decays weak", "mild, zero, strong"),
        ("bench --threads 0", "above 0"),
        ("bench --threads 99999", "cores"),
        ("bench --seconds nan", "number of seconds"),
        ("bench --json missing/x.json", "there is no folder missing"),
        ("bench --json .", "it is a folder"),
        ("bench --plot x.txt", ".png"),
        ("bench --from x.json", "x.json"),
        ("bench --from x.json --peers fla", "--peers"),
        ("generate", "MODEL and a PROMPT"),
        ("generate some/model", "MODEL and a PROMPT"),
        ("generate --demo some/model hello", "takes the place of MODEL"),
        ("generate some/model hello --layers 2", "--demo only"),
        ("generate --demo --layers 3", "4 or more"),
        ("generate ./missing hello", "there is no folder"),
        ("generate . hello", "no config.json"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(
    tmp_path, monkeypatch, capsys, arguments, expected
):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    (line,) = err.splitlines()
    assert line.startswith("deltakern: ")
    assert expected in line
    assert not out
    assert not list(tmp_path.iterdir())


def test_an_unavailable_device_gives_the_reason(capsys):
    cuda = deltakern.status().backends["cuda"]
    if cuda.available:
        pytest.skip("needs a machine where CUDA is unavailable")
    assert main(["check", "--device", "cuda"]) == 2
    assert cuda.reason in capsys.readouterr().err
