"""The packages that only parts of deltakern need, and the extras that install them."""

import importlib.metadata
import importlib.util
import re

# As in pyproject.toml. pip enforces these only for the extras that it is asked for.
OLDEST = {"jax": "0.10.2", "torch": "2.8"}


def installed(module: str) -> bool:
    """Whether a top-level module is there, without paying for its import."""
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def require(purpose: str, extra: str, *modules: str) -> None:
    """Raises ImportError, naming the extra to install, if any of `modules` is missing or old."""
    advice = f"pip install 'deltakern[{extra}]'"
    if missing := [module for module in modules if not installed(module)]:
        needs = " and ".join(missing)
        raise ModuleNotFoundError(f"{purpose} needs {needs}: {advice}", name=missing[0])
    for module in OLDEST.keys() & modules:
        version = _version(module)
        if version and _numbers(version) < _numbers(OLDEST[module]):
            raise ImportError(
                f"{purpose} needs {module} {OLDEST[module]} or later, not {version}: {advice}"
            )


def _version(distribution: str) -> str | None:
    """Without importing it: the benchmark sets torch's environment first."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
