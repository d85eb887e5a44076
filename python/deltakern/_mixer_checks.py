"""The shapes and checks of a mixer's states, of which the library sees only the memory."""

from typing import Any

from deltakern import _native
from deltakern._errors import REFUSALS, respell

Shape = tuple[int, ...]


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


def state_shapes(
    batch: int,
    sizes: tuple[int, int, int, int, int],
    journal_length: int,
    layout: str,
    decay_per_channel: bool,
) -> tuple[Shape, Shape, Shape]:
    """Those of the recurrent state, the history and the journal. `sizes` is Hk, Hv, K, V and W."""
    key_heads, value_heads, key_dim, value_dim, conv_width = sizes
    try:
        width = _native.journal_width(key_heads, value_heads, key_dim, value_dim, decay_per_channel)
    except REFUSALS as error:
        respell(error, {"mixer_journal_width": "state"})
        raise
    for name, size, least in (
        ("batch", batch, 0),
        ("conv_width", conv_width, 1),
        ("journal_length", journal_length, 0),
    ):
        if size < least:
            raise ValueError(f"state: {name}: expected {least} or more, got {size}")
    matrix = (value_dim, key_dim) if layout == "vk" else (key_dim, value_dim)
    return (
        (batch, value_heads, *matrix),
        (batch, 2 * key_heads * key_dim + value_heads * value_dim, conv_width - 1),
        (batch, key_heads, journal_length, width),
    )
