"""The block index in plain torch."""

import math
from functools import partial

import torch
from torch import Tensor

from deltakern.cli.cases import Case, CentroidsCase, SuperpositionCase, TopkCase
from deltakern.cli.contender import Call, DeclinedError, output_alone
from deltakern.cli.inputs import Tensors

# The query blocks that are scored at once: the fastest of the counts tried.
_SLAB_BLOCKS = {"cpu": 32, "cuda": 128}


def bind(case: Case, inputs: Tensors) -> Call:
    """Autograd differentiates it."""
    if isinstance(case, SuperpositionCase):
        return Call(partial(_superposition, **inputs), output_alone)
    assert isinstance(case, CentroidsCase | TopkCase)
    if case.length % case.block_size:
        raise DeclinedError("its adapter covers whole blocks only")
    if isinstance(case, CentroidsCase):
        return Call(partial(_centroids, case, **inputs), output_alone)
    return Call(partial(_topk, case, **inputs), output_alone)


def _superposition(local: Tensor, sparse: Tensor, compressed: Tensor, logits: Tensor) -> Tensor:
    first, second, third = logits[:, None].softmax(-1).chunk(3, -1)
    return (local * first).addcmul_(sparse, second).addcmul_(compressed, third)


def _centroids(case: CentroidsCase, keys: Tensor) -> Tensor:
    blocks = keys.view(case.batch, case.blocks, case.block_size, -1)
    return (blocks.mean(2) + blocks.amax(2)) / 2


def _topk(case: TopkCase, q: Tensor, centroids: Tensor) -> Tensor:
    """Slabs of queries skip the future blocks. One table holds the penalty and the mask."""
    blocks = torch.arange(case.blocks, device=q.device)
    distances = blocks[:, None] - blocks
    bias = (-case.distance_penalty * distances.log1p()).masked_fill_(distances < 0, -math.inf)
    slab, count = _SLAB_BLOCKS[q.device.type], min(case.top_k, case.blocks)
    chosen = []
    for first in range(0, case.blocks, slab):
        seen = slice(max(first + slab, count))
        queries = q[:, first * case.block_size : (first + slab) * case.block_size]
        scores = _wide_product(queries, centroids[:, seen].mT).unflatten(1, (-1, case.block_size))
        torch.add(bias[first : first + slab, None, seen], scores, alpha=case.size**-0.5, out=scores)
        chosen.append(scores.flatten(1, 2).topk(count).indices)
    return torch.cat(chosen, 1)


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    """In float32, as ours are: scores in 16 bits would choose other blocks."""
    if a.is_cuda and a.dtype != torch.float32:
        return torch.bmm(a, b, out_dtype=torch.float32)
    return a.float() @ b.float()
