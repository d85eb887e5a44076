"""deltakern's operations on JAX arrays, with the signatures of `deltakern.torch`.

The CPU and CUDA run the library's kernels, and other devices a form written in plain JAX.
"""

from deltakern import _extras

_extras.require(__name__, "jax", "jax")

from deltakern.jax._block_index import block_centroids, block_topk, superposition
from deltakern.jax._causal_conv import causal_conv1d
from deltakern.jax._delta_rule import delta_rule, delta_rule_summary
from deltakern.jax._gated_norm import gated_rms_norm
from deltakern.jax._linear_attention import linear_attention
from deltakern.jax._mixer import gated_delta_mixer
from deltakern.jax._state import MixerState

__all__ = [
    "MixerState",
    "block_centroids",
    "block_topk",
    "causal_conv1d",
    "delta_rule",
    "delta_rule_summary",
    "gated_delta_mixer",
    "gated_rms_norm",
    "linear_attention",
    "superposition",
]
