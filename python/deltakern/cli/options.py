"""The command line. Building it imports nothing heavy, so `--help` is instant."""

import argparse
import math
from pathlib import Path
from typing import NoReturn

from deltakern.cli.cases import DECAYS, ELEMENT_BYTES
from deltakern.cli.errors import UsageError

_BENCH_EXAMPLES = """examples:
  deltakern bench --json run.json --plot run.png
  deltakern bench --rows gdn,kda-1x8192 --peers fla --kernels auto,cuda_chunked
  deltakern bench --from cpu.json gpu.json --markdown table.md --plot both.png"""

_GENERATE_EXAMPLES = """examples:
  deltakern generate Qwen/Qwen3.5-0.8B "Why is the sky blue?"
  deltakern generate --demo --compare
  deltakern generate --demo --layers 24 --compare --prompt-tokens 4096"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see '{self.prog} --help')")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got '{text}'")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds, got '{text}'")


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise argparse.ArgumentTypeError(f"expected names separated by commas, got '{text}'")
    return list(dict.fromkeys(names))


def _decays(text: str) -> list[str]:
    if not set(_names(text)) <= DECAYS.keys():
        raise argparse.ArgumentTypeError(f"choose from {', '.join(DECAYS)}, not '{text}'")
    return _names(text)


def build_parser(version: str) -> argparse.ArgumentParser:
    """Each command's name is that of the module whose `run` takes the parsed options."""
    parser = _Parser(
        prog="deltakern",
        description="Kernels for linear-recurrent attention, on CPUs and GPUs.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"deltakern {version}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, examples: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=examples,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    command("info", "show the version, the back ends and the kernels")
    _add_check(command("check", "test every available kernel against the float64 reference"))
    _add_bench(command("bench", "time the kernels beside other libraries", _BENCH_EXAMPLES))
    _add_generate(command("generate", "run a transformers model on deltakern", _GENERATE_EXAMPLES))
    return parser


def _add_device(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], help=f"default: {default}")


def _add_check(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda", "webgpu"], help="default: cpu and cuda")
    add("--kernels", type=_names, metavar="NAMES", help="only these, separated by commas")
    add("-v", "--verbose", action="store_true", help="show every case, not only the worst")


def _add_bench(parser: argparse.ArgumentParser) -> None:
    _add_device(parser, "cuda if there is one")
    add = parser.add_argument_group("what to run").add_argument
    add("--list", action="store_true", help="list the rows and peers, and run nothing")
    add(
        "--rows",
        type=_names,
        default=[],
        metavar="PATTERNS",
        help="names, beginnings of names up to a '-', or globs, separated by commas",
    )
    add("--scaling", action="store_true", help="add rows of up to a million tokens")
    add("--uneven", action="store_true", help="add one long sequence among hundreds of short ones")
    add("--large", action="store_true", help="add rows that take a CPU minutes and 16 GB")
    add(
        "--peers",
        type=_names,
        metavar="NAMES",
        help="these peers, or 'none'; default: all installed",
    )
    add(
        "--kernels",
        type=_names,
        default=["auto"],
        metavar="NAMES",
        help="our kernels to time side by side; 'auto', the default, is the one a user gets",
    )
    add = parser.add_argument_group("method").add_argument
    add(
        "--decays",
        type=_decays,
        default=list(DECAYS),
        metavar="NAMES",
        help=f"default: {','.join(DECAYS)}",
    )
    add("--threads", type=_count, metavar="N", help="CPU threads of every contender; default: 2")
    add(
        "--seconds",
        type=_seconds,
        help="to spend on a figure, past its five samples; default: 0.5 on a CPU, 0.02 on a GPU",
    )
    add = parser.add_argument_group("reports").add_argument
    add("--json", type=Path, metavar="FILE", help="write every figure, after each row")
    add("--markdown", type=Path, metavar="FILE", help="write the tables")
    add("--plot", type=Path, metavar="FILE", help="draw a chart: .png, .svg or .pdf")
    add(
        "--from",
        dest="sources",
        type=Path,
        nargs="+",
        metavar="JSON",
        help="report these earlier runs, and run nothing",
    )


def _add_generate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a hub name or a folder; left out with --demo")
    add("prompt", nargs="?", metavar="PROMPT", help="put in the chat template, if there is one")
    _add_device(parser, "cuda if there is one")
    add("--dtype", choices=list(ELEMENT_BYTES), help="default: float32 on a CPU, else bfloat16")
    add("--max-new-tokens", type=_count, default=32, metavar="N", help="default: 32")
    add("--raw", action="store_true", help="skip the chat template")
    add = parser.add_argument_group("without a download").add_argument
    add("--demo", action="store_true", help="random weights at Qwen3.5-0.8B's layer sizes")
    add("--layers", type=_count, metavar="N", help="of the demo; default: 4 of the real model's 24")
    add = parser.add_argument_group("measuring").add_argument
    add("--compare", action="store_true", help="also run without deltakern: speed, logits, tokens")
    add("--prompt-tokens", type=_count, metavar="N", help="repeat the prompt to N tokens")
    add("--repeat", type=_count, default=1, metavar="N", help="report the median speed of N runs")
    add("--threads", type=_count, metavar="N", help="CPU threads; default: torch's")
