"""Runs the docs' quick `deltakern` commands, and checks what can be checked of all others."""

import argparse
import itertools
import os
import re
import runpy
import shlex
import sys

import pytest
import torch

from deltakern.cli import check, main
from deltakern.cli.bench.peers import PEERS
from deltakern.cli.bench.rows import select_rows
from deltakern.cli.generate import demo
from deltakern.cli.options import build_parser
from manual import PAGES, ROOT, blocks_of, each, run, source_words

BLOCKS = blocks_of("sh")
# These have nothing of ours to check but the paths that they are given.
OTHER_PROGRAMS = {"cc", "cd", "compute-sanitizer", "export", "run_sharded", "source"}


def commands_of(script):
    """Each command's words, without the variables that are set for it."""
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        for is_operator, group in itertools.groupby(words, lambda word: word in ("&&", "|")):
            command = list(itertools.dropwhile(re.compile(r"[A-Z_]+=").match, group))
            if command and not is_operator:
                yield command


def check_deltakern(arguments):
    options = build_parser("").parse_args(arguments)
    for kernel in getattr(options, "kernels", None) or []:
        assert kernel == "auto" or kernel in source_words(), kernel
    if options.command == "bench":
        device = options.device or "cuda"
        assert select_rows(device, options.rows, [])
        peers = {peer.name for peer in PEERS if peer.device == device}
        assert {*(options.peers or [])} <= {"none", *peers}


def check_cmake(arguments):
    files = [ROOT / "CMakeLists.txt", *ROOT.glob("cmake/*"), *ROOT.glob("tests/*/CMakeLists.txt")]
    text = "".join(path.read_text(encoding="utf-8") for path in files)
    for option in re.findall(r"DELTAKERN_\w+", " ".join(arguments)):
        assert re.search(rf"\b{option}\b", text), option


def check_pip(arguments):
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    for extras in re.findall(r"(?:\.|deltakern|\.whl)\[(.*?)\]", " ".join(arguments)):
        for extra in extras.split(","):
            assert f"\n{extra} = [" in project, extra
    check_cmake(arguments)


def check_cargo(arguments):
    crate = ROOT / "bindings" / "rust"
    for flag, value in itertools.pairwise(arguments):
        if flag in ("--example", "--test"):
            assert (crate / f"{flag[2:]}s" / f"{value}.rs").is_file(), value
        elif flag == "--features":
            assert f"\n{value} = [" in (crate / "Cargo.toml").read_text(encoding="utf-8"), value


class ParsedError(Exception):
    """Ends a script once it has accepted its arguments."""


def check_python(arguments):
    if arguments[:2] == ["-m", "deltakern"] and arguments[2:]:
        check_deltakern(arguments[2:])
    arguments = list(itertools.dropwhile(lambda word: not word.endswith(".py"), arguments))
    if not arguments or arguments[0].startswith("tests/"):
        return
    script, parse = ROOT / arguments[0], argparse.ArgumentParser.parse_args
    if "import jax" in script.read_text(encoding="utf-8"):
        import jax_cases  # noqa: F401 (It sets JAX up, or skips.)

    def parse_and_stop(*given):
        raise ParsedError(parse(*given))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        patch.setattr(sys, "argv", arguments)
        patch.setattr(os, "environ", dict(os.environ))
        patch.syspath_prepend(script.parent)
        with pytest.raises(ParsedError):
            runpy.run_path(str(script), run_name="__main__")


CHECKS = {
    "cargo": check_cargo,
    "cmake": check_cmake,
    "deltakern": check_deltakern,
    "pip": check_pip,
    "python": check_python,
    "torchrun": check_python,
}


def check_command(program, *arguments):
    for word in (program, *arguments):
        if "/" in word and word.partition("/")[0] in {*os.listdir(ROOT)} - {"", "build", "dist"}:
            assert (ROOT / word.partition("::")[0]).exists(), word
    if program in CHECKS:
        CHECKS[program](list(arguments))
    elif program not in OTHER_PROGRAMS and not program.startswith(("./", "build/")):
        assert os.access(ROOT / program, os.X_OK), f"no test knows the program {program}"


@each("block", BLOCKS)
def test_commands_are_valid(block):
    run("bash", "-n", input=block.code)
    for command in commands_of(block.code):
        check_command(*command)


@each("page", PAGES)
def test_commands_in_the_text_are_valid(page):
    for span in page.spans:
        program, _, rest = span.partition(" ")
        if program in CHECKS and rest and "COMMAND" not in rest:
            check_command(*shlex.split(span))


@pytest.mark.parametrize(
    "command",
    [
        "deltakern bench --rows no_such_row",
        "deltakern bench --peers no-such-peer",
        "deltakern check --kernels cuda_no_such",
        "deltakern info --no-such-flag",
        "pip install .[no_such_extra]",
        "cmake -DDELTAKERN_NO_SUCH=ON",
        "cargo run --example no_such",
        "python examples/dragon.py --no-such-flag",
        "cc examples/c/no_such.c",
        "no_such_program",
    ],
)
def test_a_stale_command_is_noticed(command):
    with pytest.raises(
        (AssertionError, SystemExit, check.UsageError), match=r"no.such|NO_SUCH|^2$"
    ):
        check_command(*command.split())


@pytest.fixture
def _shrunk(monkeypatch):
    cases = [next(case for case in check.all_cases() if case[0].dtype == "bfloat16")]
    monkeypatch.setattr(check, "all_cases", lambda: cases)
    for size in ("hidden_size", "intermediate_size"):
        monkeypatch.setitem(demo._LAYER_SIZES, size, 64)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def is_quick(program, *arguments):
    """All of ours but a real benchmark, or the report of one."""
    if program != "deltakern":
        return False
    options = build_parser("").parse_args(arguments)
    if options.command == "bench":
        return options.list or options.seconds == 0 or len(options.sources or []) == 1
    return not getattr(options, "prompt_tokens", None)


QUICK = [
    pytest.param(commands, id=str(block))
    for block in BLOCKS
    if (commands := [words[1:] for words in commands_of(block.code) if is_quick(*words)])
]


@pytest.mark.usefixtures("readers_folder", "_shrunk")
@pytest.mark.parametrize("commands", QUICK)
def test_deltakern_commands_run(commands, capsys):
    reasons = []
    for arguments in commands:
        status, printed = main(arguments), capsys.readouterr()
        if status == 2 and re.search("is unavailable|no kernel 'cuda_", printed.err):
            reasons.append(f"`{shlex.join(arguments)}` did not run: {printed.err.strip()}")
        else:
            assert (status, bool(printed.out)) == (0, True), printed
    if reasons:
        pytest.skip("; ".join(reasons))
