"""The choice of blocks for each query."""

from typing import Literal, overload

import torch
from torch import Tensor

from deltakern._index_checks import check_penalty, check_slots, count_slots, require_count
from deltakern._spellings import TOPK_SPELLINGS
from deltakern.torch._native_op import (
    Flags,
    Options,
    Results,
    Tensors,
    wide_dtype,
    with_huge_pages,
)
from deltakern.torch._operation import BackwardChoice, Operation


def _new_indices(
    q: Tensor | None, centroids: Tensor | None, top_k: int, strict: bool
) -> Tensor | None:
    if q is None or centroids is None or q.ndim != 3 or centroids.ndim != 3:
        return None
    shape = (*q.shape[:2], count_slots(top_k, centroids.shape[1], strict, torch.sym_min))
    return with_huge_pages(q.new_empty(shape, dtype=torch.int64))


def _new_scores(q: Tensor | None, centroids: Tensor | None) -> Tensor | None:
    if q is None or centroids is None or q.ndim != 3 or centroids.ndim != 3:
        return None
    return with_huge_pages(q.new_empty((*q.shape[:2], centroids.shape[1]), dtype=wide_dtype(q)))


_OPERATION = Operation(
    "block_topk",
    inputs="q centroids offsets",
    options="int top_k, int block_size, SymInt offset, float distance_penalty, float? scale, "
    "bool strict, bool fill_future",
    results={
        "out": (_new_indices, "q centroids top_k strict"),
        "scores": (_new_scores, "q centroids"),
    },
)


def _gradients(
    inputs: Tensors, options: Options, incoming: Tensors, needed: Flags, choice: BackwardChoice
) -> Results:
    """Those of the scores. A caller who asks for all of them can afford two dense products."""
    (q, centroids, offsets), gradient = inputs, incoming[1]
    if q is None or centroids is None or gradient is None:
        return [None] * len(inputs)
    _, block_size, offset, _, scale, strict, _ = options
    positions = torch.arange(q.shape[1], device=q.device)[None] + offset
    if offsets is not None:
        positions = (positions + offsets[:, None]).where(offsets[:, None] >= 0, -1)
    last = positions // block_size - int(strict)
    scored = torch.arange(centroids.shape[1], device=q.device) <= last[..., None]
    dtype = wide_dtype(q)
    gradient = gradient.to(dtype).where(scored, 0) * (
        q.shape[2] ** -0.5 if scale is None else scale
    )
    # What enters no score may hold anything.
    gradients: Results = [None] * len(inputs)
    if needed[0]:
        used = centroids.to(dtype).where(scored.any(1)[..., None], 0)
        gradients[0] = (gradient @ used).to(q.dtype)
    if needed[1]:
        used = q.to(dtype).where(last[..., None] >= 0, 0)
        gradients[1] = (gradient.mT @ used).to(centroids.dtype)
    return gradients


_OPERATION.spellings = TOPK_SPELLINGS
_OPERATION.backward = _gradients


@overload
def block_topk(
    q: Tensor,
    centroids: Tensor,
    top_k: int = ...,
    block_size: int = ...,
    *,
    distance_penalty: float = ...,
    scale: float | None = ...,
    strict: bool = ...,
    fill_future: bool = ...,
    offset: int = ...,
    offsets: Tensor | None = ...,
    scores: Literal[False] = ...,
    out: Tensor | None = ...,
    kernel: str | None = ...,
) -> Tensor: ...


@overload
def block_topk(
    q: Tensor,
    centroids: Tensor,
    top_k: int = ...,
    block_size: int = ...,
    *,
    distance_penalty: float = ...,
    scale: float | None = ...,
    strict: bool = ...,
    fill_future: bool = ...,
    offset: int = ...,
    offsets: Tensor | None = ...,
    scores: Tensor | Literal[True],
    out: Tensor | None = ...,
    kernel: str | None = ...,
) -> tuple[Tensor, Tensor]: ...


def block_topk(
    q: Tensor,
    centroids: Tensor,
    top_k: int = 32,
    block_size: int = 64,
    *,
    distance_penalty: float = 0.5,
    scale: float | None = None,
    strict: bool = False,
    fill_future: bool = False,
    offset: int = 0,
    offsets: Tensor | None = None,
    scores: Tensor | bool = False,
    out: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each query's best blocks, best first. Ties go to the lower index.

    For a query in block m, the blocks n <= m are eligible, and in float32 or wider:

        score(n) = scale * dot(q, centroids[n]) - distance_penalty * ln(1 + m - n)

    Args:
        q: [B, T, D]. Query t of row b has the position `offset + offsets[b] + t`.
        centroids: [B, N, D], from position 0. Those that are not eligible may hold anything.
        top_k: The result has K = min(top_k, N) slots, or K = top_k if `strict`.
        block_size: The positions in a block.
        scale: None is D ** -0.5.
        strict: The query's own block comes first, with the score +inf, and needs no centroid. No
            later token can then sway the choice, so decode agrees with prefill.
        fill_future: Slots that no block is eligible for hold the first future blocks, not -1.
        offset, offsets: A number, and [B] integers of which a negative one marks padding.
        scores: Asks for all scores, [B, T, N], with -inf where a block is not eligible. True makes
            them in float32 (float64 for float64 queries), and a tensor is written to. They have
            gradients.
        out: Where to write the indices, in int32 or int64.
        kernel: Run this kernel or fail.

    Returns:
        The indices, [B, T, K] in int64, or the indices and the scores if those are asked for.
    """
    require_count(_OPERATION.name, "top_k", top_k, torch.SymInt)
    check_penalty(distance_penalty)
    if isinstance(out, Tensor) and isinstance(centroids, Tensor) and centroids.ndim == 3:
        check_slots(out.shape, count_slots(top_k, centroids.shape[1], strict, torch.sym_min))
    if scores is False:
        q, centroids = _constant(q), _constant(centroids)
    options = (top_k, block_size, offset, distance_penalty, scale, strict, fill_future)
    given = (out, None if isinstance(scores, bool) else scores, None)
    out, table, _ = _OPERATION.call(
        (q, centroids, offsets), options, (out is None, scores is True), given, kernel
    )
    assert out is not None
    return out if table is None else (out, table)


def _constant(tensor: Tensor) -> Tensor:
    """Indices have no gradient, so autograd need keep nothing for them."""
    return tensor.detach() if isinstance(tensor, Tensor) and tensor.requires_grad else tensor
