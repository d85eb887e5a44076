"""Mistakes that the user can mend, reported in one line."""

import importlib.util


class UsageError(Exception):
    """The command cannot run as asked. The message says what to change."""


def installed(module: str) -> bool:
    """Whether a top-level module is there, without paying for its import."""
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def require(purpose: str, extra: str, *modules: str) -> None:
    """Raises UsageError, naming the extra to install, unless all `modules` are there."""
    missing = [module for module in modules if not installed(module)]
    if missing:
        raise UsageError(
            f"{purpose} needs {' and '.join(missing)}: pip install 'deltakern[{extra}]'"
        )


def one_line(error: BaseException, limit: int = 400) -> str:
    """Another library's exception, short enough for a table's note."""
    text = f"{type(error).__name__}: {' '.join(str(error).split())}"
    return text if len(text) <= limit else text[: limit - 3] + "..."
