"""What the front ends check of a mixer's states, as the library sees only their memory."""

from typing import Any


def check_journal(state: Any, gate_axes: int, head_order: str) -> None:
    """A commit reads the journal by what the state says."""
    if head_order != state.head_order:
        raise ValueError(
            f"mixer: head_order: expected the journal's, {state.head_order!r}, got {head_order!r}"
        )
    if (gate_axes == 4) != state.decay_per_channel:
        raise ValueError(
            f"mixer: a: expected {3 + state.decay_per_channel} axes for a journal with "
            f"decay_per_channel={state.decay_per_channel}, got {gate_axes}"
        )


def check_checkpoint_state(state: Any, layout: str) -> None:
    prefix = "mixer: checkpoint_state: expected"
    if state.journal is not None:
        raise ValueError(f"{prefix} no journal, got one")
    if state.state_layout != layout:
        raise ValueError(f"{prefix} the layout of state, {layout!r}, got {state.state_layout!r}")


def check_state_sizes(batch: int, conv_width: int, journal_length: int) -> None:
    for name, size, least in (
        ("batch", batch, 0),
        ("conv_width", conv_width, 1),
        ("journal_length", journal_length, 0),
    ):
        if size < least:
            raise ValueError(f"state: {name}: expected {least} or more, got {size}")
