"""Drop-in replacements for other libraries' functions: one module for each library."""

__all__: list[str] = []
