"""Linear attention and the block index in float64, written from the formulas."""

import math

import torch

from oracles import spans


def _widen(tensor):
    return tensor.to("cpu", torch.float64)


def attention(
    q,
    k,
    v,
    g=None,
    *,
    decay=None,
    scale=None,
    strict=False,
    decay_last=False,
    cu_seqlens=None,
    initial_state=None,
    history=False,
):
    q, k = _widen(q), _widen(q if k is None else k)
    v = _widen(v).expand(*q.shape[:3], -1)
    gamma = _widen(g).exp() if g is not None else torch.ones(()) if decay is None else _widen(decay)
    gamma = gamma.expand(q.shape[:3])[..., None, None]
    q = q * (q.shape[3] ** -0.5 if scale is None else scale)
    sequences = spans(q, cu_seqlens)
    states = q.new_zeros(len(sequences), *q.shape[2:], v.shape[3])
    if initial_state is not None:
        states = states + _widen(initial_state)
    o, found, finals = q.new_zeros(v.shape), q.new_zeros(*q.shape, v.shape[3]), []
    for state, (row, begin, end) in zip(states, sequences, strict=True):
        for t in range(begin, end):
            found[row, t] = state
            before = state if decay_last else gamma[row, t] * state
            after = before + k[row, t, :, :, None] * v[row, t, :, None, :]
            o[row, t] = (q[row, t, :, :, None] * (before if strict else after)).sum(1)
            state = gamma[row, t] * after if decay_last else after
        finals.append(state)
    final = torch.stack(finals) if finals else states
    return (o, final, found) if history else (o, final)


def centroids(keys, block_size=64, pad_zeros=False):
    keys = _widen(keys)
    if pad_zeros:
        keys = torch.nn.functional.pad(keys, (0, 0, 0, -keys.shape[1] % block_size))
    blocks = keys.split(block_size, 1)
    return torch.stack([(block.mean(1) + block.amax(1)) / 2 for block in blocks], 1)


def scores(q, centroids, block_size, *, distance_penalty=0.5, scale=None, strict=False, offset=0):
    """`offset` is a number or has one for each row."""
    q, centroids = _widen(q), _widen(centroids)
    positions = torch.as_tensor(offset).cpu().view(-1, 1) + torch.arange(q.shape[1])
    distance = (positions // block_size)[..., None] - torch.arange(centroids.shape[1])
    table = q @ centroids.mT * (q.shape[2] ** -0.5 if scale is None else scale)
    table = table - distance_penalty * distance.double().clamp(min=0).log1p()
    table = table.masked_fill(distance < 0, -math.inf)
    return table.masked_fill(distance == 0, math.inf) if strict else table


def best(table, count, fill_future=False):
    """Ties, those of the future blocks too, go to the lower index."""
    values, indices = (x[..., :count] for x in table.sort(descending=True, stable=True))
    return indices if fill_future else indices.masked_fill(values == -math.inf, -1)


def mixed(local, sparse, compressed, logits=None, *, weights=None):
    weights = _widen(logits).softmax(-1) if weights is None else _widen(weights)
    streams = torch.stack([_widen(x) for x in (local, sparse, compressed)], -1)
    return (streams * (weights[:, None] if weights.ndim == 3 else weights)[..., None, :]).sum(-1)
