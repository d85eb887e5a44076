"""Tables as aligned text or Markdown. They never wrap or cut a cell, so they survive a pipe."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Table:
    """A header ending in ">" marks a right-aligned column."""

    headers: Sequence[str]
    lines: list[Sequence[str]] = field(default_factory=list)

    def add(self, *cells: str) -> None:
        """Appends a line, padding it with empty cells."""
        self.lines.append([*cells, *[""] * (len(self.headers) - len(cells))])

    def text(self) -> str:
        """The table for a terminal."""
        columns = self._columns()
        padded = []
        for right, cells in columns:
            width = max(map(len, cells))
            ruled = [cells[0], "-" * width, *cells[1:]]
            padded.append([cell.rjust(width) if right else cell.ljust(width) for cell in ruled])
        return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))

    def markdown(self) -> str:
        """The table in GitHub's Markdown."""
        ruled = [
            [cells[0], "--:" if right else "---", *(c.replace("|", r"\|") for c in cells[1:])]
            for right, cells in self._columns()
        ]
        return "\n".join(f"| {' | '.join(line)} |" for line in zip(*ruled, strict=True))

    def _columns(self) -> list[tuple[bool, list[str]]]:
        """(right-aligned, title and cells) of each column that has anything in it."""
        return [
            (header.endswith(">"), [header.rstrip(">"), *(line[i] for line in self.lines)])
            for i, header in enumerate(self.headers)
            if not self.lines or any(line[i] for line in self.lines)
        ]
