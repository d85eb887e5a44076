"""The plan of a batch, which all ranks make together."""

import operator
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from deltakern.distributed._layout import Layout
from deltakern.distributed._transport import Transport, digest


class SequencePlan:
    """How one batch is split along its tokens. Make it once, on every rank, for all layers.

    Args:
        tokens: How many tokens this rank holds, along T. It may be 0.
        cu_seqlens: [N + 1] boundaries of sequences packed into B = 1, counted over all ranks and
            the same on each. They are read on the host. Without them, each row is one sequence.
        group: None is the default group.
        check: Whether each call first makes sure that all ranks' arguments are valid and agree.
            Without that, a fault on one rank leaves others waiting.

    Attributes:
        lengths: The tokens of each rank.
        offset: The position of this rank's first token.
    """

    def __init__(
        self,
        tokens: int,
        cu_seqlens: Tensor | Sequence[int] | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        check: bool = True,
    ) -> None:
        transport = Transport(group)
        transport.agree(
            "SequencePlan", lambda: _inspect(tokens, cu_seqlens) | {"check": bool(check)}
        )
        self.lengths: tuple[int, ...] = tuple(transport.gather(operator.index(tokens)))
        boundaries = None if cu_seqlens is None else _read_boundaries(cu_seqlens)
        self._layout, self._check = Layout(transport, self.lengths, boundaries), check
        self.offset = self._layout.offset


def _read_boundaries(cu_seqlens: Any) -> list[int]:
    try:
        entries = cu_seqlens.tolist() if isinstance(cu_seqlens, Tensor) else cu_seqlens
        boundaries = [operator.index(entry) for entry in entries]
    except TypeError:
        raise TypeError(
            f"SequencePlan: cu_seqlens: expected one axis of integers, got {cu_seqlens!r}"
        ) from None
    if not boundaries:
        raise ValueError("SequencePlan: cu_seqlens: expected N + 1 entries, got none")
    return boundaries


def _inspect(tokens: Any, cu_seqlens: Any) -> dict[str, object]:
    if not hasattr(tokens, "__index__"):
        raise TypeError(f"SequencePlan: tokens: expected an integer, got {tokens!r}")
    if operator.index(tokens) < 0:
        raise ValueError(f"SequencePlan: tokens: expected 0 or more, got {tokens}")
    if cu_seqlens is None:
        return {"cu_seqlens": None}
    entries = _read_boundaries(cu_seqlens)
    return {"cu_seqlens": entries if len(entries) <= 16 else f"entries of hash {digest(entries):x}"}
