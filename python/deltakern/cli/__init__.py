"""The `deltakern` command."""

import importlib
import os
import sys
from collections.abc import Sequence

import deltakern
from deltakern.cli.errors import UsageError, require
from deltakern.cli.options import build_parser

__all__ = ["main"]

_EXTRAS = {"check": ("torch", "torch"), "generate": ("transformers", "torch", "transformers")}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for a wrong result of ours, 2 for a command that cannot run."""
    try:
        options = build_parser(deltakern.__version__).parse_args(argv)
        _check_environment()
        if options.command in _EXTRAS:
            require(options.command, *_EXTRAS[options.command])
        status: int = importlib.import_module(f"deltakern.cli.{options.command}").run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # Piped into `head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, OSError, deltakern.FallbackError, deltakern.UnsupportedError) as error:
        print(f"deltakern: {error}", file=sys.stderr)
        return 2
    return status


def _check_environment() -> None:
    """A bad DELTAKERN_ variable would otherwise surface as a traceback from the first call."""
    try:
        deltakern.status()
        deltakern.get_strict()
    except ValueError as error:
        raise UsageError(str(error)) from None
