"""The states between chunks, which no kernel stores: they come from running chunk by chunk."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from deltakern.torch import delta_rule

_PER_TOKEN = ("q", "k", "v", "g", "beta", "erase", "write")


def intermediate_states(arguments: dict[str, Any], step: int) -> Tensor:
    """The state before each chunk of a valid call, as [B, chunks, Hv, K, V] in the dtype of k."""
    k, v, initial_state = arguments["k"], arguments["v"], arguments["initial_state"]
    matrix = (k.shape[3], v.shape[3])
    shape = (
        k.shape[0],
        v.shape[2],
        *(matrix if arguments["state_layout"] == "kv" else matrix[::-1]),
    )
    packed = arguments["cu_seqlens"] is not None
    boundaries = arguments["cu_seqlens"].tolist() if packed else [0, k.shape[1]]
    states = [k.new_empty((shape[0], 0, *shape[1:]))]
    for sequence, (begin, end) in enumerate(pairwise(boundaries)):
        if initial_state is None:
            state = k.new_zeros(shape, dtype=torch.float32)
        else:
            state = initial_state[sequence : sequence + 1] if packed else initial_state
        for start in range(begin, end, step):
            states.append(state.to(k.dtype).unsqueeze(1))
            if start + step < end:
                chunk = {
                    name: arguments[name][:, start : start + step]
                    for name in _PER_TOKEN
                    if arguments.get(name) is not None
                }
                chunk.update(cu_seqlens=None, initial_state=state, final_state=True)
                _, state = delta_rule(**{**arguments, **chunk})
    return torch.cat(states, dim=1)
