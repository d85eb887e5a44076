"""Drop-in replacements for other libraries' functions: one module for each library."""

from deltakern import _extras

_extras.require(__name__, "torch", "torch")

__all__: list[str] = []
