"""The Dragon Hatchling's attention in plain torch, as masked chunks and a state between them."""

import torch
from torch import Tensor

from deltakern.cli.bench.peers.torch_masked import attend, bind_form, decay_mask
from deltakern.cli.cases import Case
from deltakern.cli.contender import Call
from deltakern.cli.inputs import Tensors

_LONGEST_CHUNK = 256


def bind(case: Case, inputs: Tensors) -> Call:
    """Autograd differentiates it."""
    return bind_form(case, inputs, _chunked)


def _chunked(q: Tensor, v: Tensor, decay: Tensor) -> Tensor:
    """The first chunk reads no state, and the last writes none."""
    length = min(-(-q.shape[2] // 2), _LONGEST_CHUNK)
    queries, values = q.split(length, 2), v.split(length, 2)
    mask = decay_mask(decay, queries[0])
    steps = torch.arange(length, device=q.device)[:, None]
    reads, writes = ((decay[:, None, None] ** n).to(q.dtype) for n in (steps, length - steps))
    state, outputs = None, []
    for query, value in zip(queries, values, strict=True):
        count = query.shape[2]
        out = attend(query @ query.mT, value, mask[:, :count, :count])
        outputs.append(out if state is None else out.addcmul(query @ state, reads[:, :count]))
        if len(outputs) < len(queries):
            written = query.mT @ (value * writes)
            state = written if state is None else written.addcmul(state, writes[:, :1])
    return torch.cat(outputs, 2)
