"""The index of block-sparse attention: centroids, the choice of blocks, and superposition."""

from numbers import Integral
from typing import Any

import jax
import numpy as np
from jax import Array

from deltakern._index_checks import (
    check_penalty,
    check_slots,
    count_slots,
    refuse_new_table,
    require_count,
)
from deltakern._spellings import CENTROIDS_SPELLINGS, SUPERPOSITION_SPELLINGS, TOPK_SPELLINGS
from deltakern.jax._call import Call, Outline, outline, wide_dtype
from deltakern.jax._operation import Operation
from deltakern.jax._plain import block_index as plain


class _Centroids(Operation):
    def objection(self, call: Call) -> str | None:
        if {*call.inputs} <= {"keys", "old_error_flag"}:
            return None
        return (
            "a call that resumes or extends given arrays has no gradient. "
            "Pool all the keys in one call, without `out`"
        )


_CENTROIDS = _Centroids(
    "block_centroids",
    plain.centroids,
    advances={"final_state": "initial_state"},
    spellings=CENTROIDS_SPELLINGS,
)
_TOPK = Operation("block_topk", plain.topk, has_backward=False, spellings=TOPK_SPELLINGS)
_SUPERPOSITION = Operation(
    "superposition",
    plain.superposition,
    advances={"out": "local"},
    spellings=SUPERPOSITION_SPELLINGS,
)


def block_centroids(
    keys: Array,
    block_size: int = 64,
    *,
    pad_zeros: bool = False,
    offset: int = 0,
    offsets: Array | None = None,
    initial_state: Array | None = None,
    final_state: Array | bool = True,
    out: Array | None = None,
    error_flag: jax.Ref | None = None,
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> tuple[Array, Array | None]:
    """Each block's centroid, as `deltakern.torch.block_centroids`.

    keys is [B, T, D]. `offset` is static, so a position that changes belongs in `offsets`.

    Returns:
        `out` with the blocks of `keys` put in, or else [B, ceil(T / block_size), D]; and the state
        or None.
    """
    require_count(_CENTROIDS.name, "block_size", block_size)
    size = int(block_size)
    inputs = _CENTROIDS.arrays("keys", keys=keys, offsets=offsets, initial_state=initial_state)
    if out is None and (offsets is not None or (isinstance(offset, Integral) and offset)):
        refuse_new_table()
    keys, table, state = inputs["keys"], None, None
    if keys.ndim == 3:
        batch, tokens, channels = keys.shape
        table = Outline((batch, -(-tokens // size), channels), keys.dtype)
        state = Outline((batch, 2, channels), wide_dtype(keys))
    if final_state is True and offsets is not None:  # A padding row's is not written.
        final_state = inputs.get("initial_state", True)
    targets = {
        "out": _CENTROIDS.output(out, table),
        "final_state": _CENTROIDS.target("final_state", final_state, state),
    }
    options = {"block_size": size, "offset": offset, "pad_zeros": pad_zeros}
    results = _CENTROIDS.call(inputs, options, targets, kernel, backward_kernel, error_flag)
    return results["out"], jax.lax.stop_gradient(results.get("final_state"))


def block_topk(
    q: Array,
    centroids: Array,
    top_k: int = 32,
    block_size: int = 64,
    *,
    distance_penalty: float = 0.5,
    scale: float | None = None,
    strict: bool = False,
    fill_future: bool = False,
    offset: int = 0,
    offsets: Array | None = None,
    scores: Array | bool = False,
    out: Array | None = None,
    kernel: str | None = None,
) -> Any:
    """Each query's best blocks, as `deltakern.torch.block_topk`.

    q is [B, T, D], and centroids is [B, N, D].

    Returns:
        The indices, [B, T, K] in JAX's default integer dtype, or the indices and the scores if
        those are asked for.
    """
    require_count(_TOPK.name, "top_k", top_k)
    check_penalty(distance_penalty)
    inputs = _TOPK.arrays("q centroids", q=q, centroids=centroids, offsets=offsets)
    q, centroids = inputs["q"], inputs["centroids"]
    indices = table = None
    if q.ndim == centroids.ndim == 3:
        slots = count_slots(int(top_k), centroids.shape[1], strict)
        indices = Outline((*q.shape[:2], slots), np.dtype(jax.dtypes.canonicalize_dtype(int)))
        table = Outline((*q.shape[:2], centroids.shape[1]), wide_dtype(q))
    chosen = _TOPK.output(out, indices)
    if indices and chosen is not None:
        check_slots(chosen.shape, indices.shape[2])
    # fmt: off
    options = {
        "block_size": block_size, "offset": offset, "distance_penalty": distance_penalty,
        "scale": scale, "strict": strict, "fill_future": fill_future,
    }
    # fmt: on
    targets = {"out": chosen, "scores": _TOPK.target("scores", scores, table)}
    results = _TOPK.call(inputs, options, targets, kernel)
    return (results["out"], results["scores"]) if "scores" in results else results["out"]


def superposition(
    local: Array,
    sparse: Array,
    compressed: Array,
    logits: Array | None = None,
    *,
    weights: Array | None = None,
    out: Array | None = None,
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> Array:
    """The gated sum of three [B, H, T, D] streams, as `deltakern.torch.superposition`."""
    streams = {"local": local, "sparse": sparse, "compressed": compressed}
    inputs = _SUPERPOSITION.arrays(" ".join(streams), **streams, logits=logits, weights=weights)
    targets = {"out": _SUPERPOSITION.output(out, outline(inputs["local"]))}
    return _SUPERPOSITION.call(inputs, {}, targets, kernel, backward_kernel)["out"]
