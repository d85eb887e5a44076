"""The block index."""

from torch import Tensor

from deltakern._errors import REFUSALS, respell
from deltakern.torch import block_centroids, block_topk, superposition

_CENTROIDS_NAMES = {"block_centroids": "compute_centroids", "keys": "k_idx"}
_TOPK_NAMES = {"block_topk": "index_topk", "q": "q_idx", "distance_penalty": "lambda_dist"}
_SUPERPOSITION_NAMES = {
    "superposition": "stream_superposition",
    "local": "o_local",
    "sparse": "o_sparse",
    "compressed": "o_hca",
    "logits": "gate_logits",
    "weights": "gate_weights",
}


def compute_centroids(k_idx: Tensor, block_size: int = 64) -> Tensor:
    """(mean + max) / 2 of each block of k_idx, [B, T, d]. A partial block is padded with zeros."""
    try:
        return block_centroids(k_idx, block_size, pad_zeros=True, final_state=False)[0]
    except REFUSALS as error:
        respell(error, _CENTROIDS_NAMES)
        raise


def index_topk(
    q_idx: Tensor,
    centroids: Tensor,
    lambda_dist: float = 0.5,
    top_k: int = 32,
    block_size: int = 64,
    return_scores: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The best min(top_k, N) of centroids, [B, N, d], for each of q_idx, [B, T, d].

    Slots that no block is eligible for hold distinct future blocks. With `return_scores`, all
    scores follow, as [B, T, N].
    """
    try:
        result: Tensor | tuple[Tensor, Tensor] = block_topk(  # type: ignore[call-overload]
            q_idx,
            centroids,
            top_k,
            block_size,
            distance_penalty=lambda_dist,
            fill_future=True,
            scores=bool(return_scores),
        )
    except REFUSALS as error:
        respell(error, _TOPK_NAMES)
        raise
    return result


def stream_superposition(
    o_local: Tensor,
    o_sparse: Tensor,
    o_hca: Tensor,
    gate_logits: Tensor | None = None,
    gate_weights: Tensor | None = None,
) -> Tensor:
    """Mixes three [B, H, T, D] streams by gate_weights, or else by the softmax of gate_logits.

    The gates are [B, T, 3] or [B, H, T, 3].
    """
    if gate_logits is None and gate_weights is None:
        raise ValueError(
            "stream_superposition: gate_logits: expected a tensor or gate_weights, got none"
        )
    logits = gate_logits if gate_weights is None else None
    try:
        return superposition(o_local, o_sparse, o_hca, logits, weights=gate_weights)
    except REFUSALS as error:
        respell(error, _SUPERPOSITION_NAMES)
        raise
