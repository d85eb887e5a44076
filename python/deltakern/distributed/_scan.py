"""Passes a state along the ranks of a sequence, in a logarithmic number of rounds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deltakern.distributed._transport import Transport


def compose(later: Tensor, earlier: Tensor) -> Tensor:
    """One summary after another, each as [N | M]. Of a state, N alone, it makes a state."""
    width = later.shape[-1] - later.shape[-2]
    # Neither autocast nor TF32 touches float64.
    product = (later[..., width:].double() @ earlier.double()).to(later.dtype)
    product[..., :width] += later[..., :width]
    return product


def scan(
    transport: Transport,
    own: Tensor | None,
    sources: Sequence[int],
    targets: Sequence[int],
    like: Tensor,
) -> Tensor | None:
    """Returns the state that reaches this rank from `sources`, with the shape and dtype of `like`.

    Ranks are listed nearest first. `own` is for `targets`: the state itself, if their sequence
    begins here, or else this rank's summary. In the round of distance d, a rank sends the summary
    of the d ranks that end with it. Once those include the sequence's first, it is a mere state.
    """
    rows, width = like.shape[-2:]
    received: Tensor | None = None
    outgoing = own
    distance = 1
    while distance <= max(len(sources), len(targets)):
        send = receive = None
        if outgoing is not None and distance <= len(targets):
            send = (outgoing, targets[distance - 1])
        if distance <= len(sources):
            columns = width if len(sources) < 2 * distance else width + rows
            receive = (like.new_empty((*like.shape[:-1], columns)), sources[distance - 1])
        transport.exchange(send, receive)
        distance *= 2
        if receive is None:
            continue
        received = receive[0] if received is None else compose(received, receive[0])
        if own is not None and own.shape[-1] > width and distance <= len(targets):
            outgoing = compose(own, received)
    return received


def join(transition: Tensor, offset: Tensor) -> Tensor:
    return torch.cat([offset, transition], dim=-1)
