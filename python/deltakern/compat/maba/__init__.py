"""The kernels of maba_sparse, whose heads lie outside their tokens."""

from deltakern.compat.maba._dgda import dgda_prefill, dgda_step
from deltakern.compat.maba._index import compute_centroids, index_topk, stream_superposition

__all__ = ["compute_centroids", "dgda_prefill", "dgda_step", "index_topk", "stream_superposition"]
