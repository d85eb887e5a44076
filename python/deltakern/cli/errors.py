"""Mistakes that the user can mend, reported in one line."""

from deltakern import _extras


class UsageError(Exception):
    """The command cannot run as asked. The message says what to change."""


def require(purpose: str, extra: str, *modules: str) -> None:
    """Raises UsageError, naming the extra to install, unless all `modules` are there."""
    try:
        _extras.require(purpose, extra, *modules)
    except ImportError as error:
        raise UsageError(str(error)) from None


def one_line(error: BaseException, limit: int = 400) -> str:
    """Another library's exception, short enough for a table's note."""
    text = f"{type(error).__name__}: {' '.join(str(error).split())}"
    return text if len(text) <= limit else text[: limit - 3] + "..."
