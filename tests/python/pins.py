"""The lists in tests/api, which hold every released name. docs/stability.md has the policy.

A list is made of headings, each with indented facts. Any line may be added, and none may change.
"""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]


def render(listing):
    lines = ([heading, *(f"  {fact}" for fact in facts)] for heading, facts in listing.items())
    return "".join(f"{line}\n" for group in lines for line in group)


def _facts(text):
    heading = None
    for line in text.splitlines():
        if not line.startswith(" "):
            heading = line
        yield heading if line is heading else f"{heading} -> {line.strip()}"


def _absent(text, *, from_text):
    there = set(_facts(from_text))
    return "".join(f"\n  {fact}" for fact in _facts(text) if fact not in there)


def check(name, listing, folder=ROOT / "tests/api"):
    """`listing` maps each heading to its facts. DELTAKERN_PIN=1 records additions."""
    path = folder / f"{name}.txt"
    pinned, current = path.read_text(), render(listing)
    if lost := _absent(pinned, from_text=current):
        raise AssertionError(
            f"Released programs rely on these lines of {path.name}, which no longer hold. "
            f"Restore them; docs/stability.md says how to add in place of changing.{lost}"
        )
    if added := _absent(current, from_text=pinned):
        if os.environ.get("DELTAKERN_PIN") != "1":
            raise AssertionError(
                f"These are public, but not in {path.name}. If they can be kept for good, run this "
                f"test with DELTAKERN_PIN=1 and commit the list.{added}"
            )
        path.write_text(current)
