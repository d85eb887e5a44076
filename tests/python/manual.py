"""The README and the pages under docs/, taken apart for the tests that check them."""

import functools
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
SOURCE_FOLDERS = (
    ".ci",
    "bench",
    "bindings",
    "cmake",
    "examples",
    "include",
    "python",
    "scripts",
    "src",
    "tests",
)


@dataclass
class Block:
    """A block of code. The words after its language are its options, as in `needs=fla`."""

    page: Path
    line: int
    language: str
    options: dict[str, str]
    code: str
    output: str | None = None  # What the page says that it prints.

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def kind(self):
        return "excerpt" if "from" in self.options else " ".join([self.language, *self.options])


@dataclass
class Page:
    path: Path
    blocks: list[Block] = field(default_factory=list)
    headings: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    spans: list[str] = field(default_factory=list)  # Code within a line.

    def __str__(self):
        return self.path.name


def parse(path):
    page = Page(path)
    tokens = MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type in ("fence", "code_block"):
            language, *words = token.info.split() or [""]
            if (language, words) == ("text", ["output"]) and page.blocks:
                page.blocks[-1].output = token.content
                continue
            options = dict(word.partition("=")[::2] for word in words)
            page.blocks.append(Block(path, token.map[0] + 1, language, options, token.content))
        elif token.type == "inline":
            parts = token.children
            page.spans += [part.content for part in parts if part.type == "code_inline"]
            page.links += [part.attrs["href"] for part in parts if part.type == "link_open"]
            page.links += [part.attrs["src"] for part in parts if part.type == "image"]
            if before.type == "heading_open":
                page.headings.append("".join(part.content for part in parts))
    return page


PAGES = [parse(path) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))]
BLOCKS = [block for page in PAGES for block in page.blocks]


def each(name, items):
    return pytest.mark.parametrize(name, items, ids=str)


def blocks_of(*kinds, page=None):
    return [block for block in (page.blocks if page else BLOCKS) if block.kind in kinds]


@functools.cache
def source_files():
    """Every file of the project but the docs."""
    found = (ROOT.glob(f"{folder}/**/*") for folder in SOURCE_FOLDERS)
    return [
        path
        for paths in (ROOT.glob("*.t*"), *found)
        for path in paths
        if path.is_file() and not {"__pycache__", "target"} & {*path.relative_to(ROOT).parts}
    ]


@functools.cache
def source_words():
    """The docs' tests are left out, as they have names that must not be found."""
    paths = [path for path in source_files() if not path.name.startswith("test_docs_")]
    return {
        word for path in paths for word in re.findall(r"\w+", path.read_text("utf-8", "ignore"))
    }


def run(*command, **options):
    """What a program prints. It must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
