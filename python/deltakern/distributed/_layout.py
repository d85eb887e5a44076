"""Where the sequences of a batch lie among the ranks, as one rank sees it."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from deltakern._boundaries import check_boundaries
from deltakern.distributed._transport import Transport, digest


@dataclass(frozen=True)
class Piece:
    """This rank's part of a sequence that lies on several. Without packing, of every row."""

    tokens: slice
    rows: slice  # Among this rank's states.
    before: Sequence[int]  # The ranks that hold its earlier tokens, nearest first.
    after: Sequence[int]


class Layout:
    def __init__(
        self, transport: Transport, lengths: Sequence[int], boundaries: list[int] | None
    ) -> None:
        self.transport = transport
        self._offsets = [0, *accumulate(lengths)]
        self.tokens, self.offset = lengths[transport.rank], self._offsets[transport.rank]
        self._holders = [rank for rank, length in enumerate(lengths) if length] or [0]
        self._packed = boundaries is not None
        self._boundaries = boundaries or [0, sum(lengths)]
        check_boundaries(self._boundaries, sum(lengths))
        self.fingerprint = f"{digest((lengths, boundaries)):x}"

        # The sequences that are on this rank. An empty one lies with the token that follows it.
        rank, every = self.transport.rank, range(len(self._boundaries) - 1)
        first = bisect_left(every, rank, key=lambda n: self._span(n)[1])
        stop = bisect_right(every, rank, key=lambda n: self._span(n)[0])
        self._here = every[first:stop] if rank in self._holders else every[:0]
        self._local = [
            min(max(position - self.offset, 0), self.tokens)
            for position in self._boundaries[self._here.start : self._here.stop + 1]
        ]
        self._on_device: dict[torch.device, Tensor] = {}

        # The piece that continues an earlier rank's, and the one that a later rank continues.
        head, tail = (
            (self._piece(0), self._piece(len(self._here) - 1)) if self._here else (None,) * 2
        )
        self.head = head if head is not None and head.before else None
        self.tail = tail if tail is not None and tail.after else None

    def local_boundaries(self, device: torch.device) -> Tensor | None:
        """The `cu_seqlens` of this rank's tokens."""
        if not self._packed:
            return None
        if device not in self._on_device:
            with torch.inference_mode(False):  # A later call may save it for a backward pass.
                local = torch.tensor(self._local, device="cpu", pin_memory=device.type == "cuda")
                self._on_device[device] = local.to(device, non_blocking=True)
        return self._on_device[device]

    def count(self, batch: int) -> int:
        """The number of sequences on all ranks."""
        return len(self._boundaries) - 1 if self._packed else batch

    def rows(self, batch: int) -> range:
        """The sequences that this rank has a state for."""
        return self._here if self._packed else range(batch)

    def select(self, states: Tensor | None) -> Tensor | None:
        """This rank's rows, of those for all sequences."""
        if states is None or not self._packed:
            return states
        return states[self._here.start : self._here.stop]

    def spread(self, states: Tensor) -> Tensor:
        """A row for every sequence: that of `states` if it ends on this rank, or else zeros."""
        rows = self.rows(len(states))
        if not self._here or self.tail is not None:
            rows = rows[:-1] if self._packed else rows[:0]
        whole = states.new_zeros((self.count(len(states)), *states.shape[1:]))
        whole[rows.start : rows.stop] = states[: len(rows)]
        return whole

    def _span(self, sequence: int) -> tuple[int, int]:
        """The first and the last rank of a sequence."""
        begin, end = self._boundaries[sequence : sequence + 2]
        first, last = (
            min(bisect_right(self._offsets, position) - 1, self._holders[-1])
            for position in (begin, max(end - 1, begin))
        )
        return first, last

    def _piece(self, row: int) -> Piece:
        first, last = self._span(self._here[row])
        own = self.transport.rank
        return Piece(
            tokens=slice(*self._local[row : row + 2]),
            rows=slice(row, row + 1) if self._packed else slice(None),
            before=[rank for rank in reversed(self._holders) if first <= rank < own],
            after=[rank for rank in self._holders if own < rank <= last],
        )
