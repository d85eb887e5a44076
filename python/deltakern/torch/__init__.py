"""deltakern's operations on PyTorch tensors."""

from deltakern import _extras

_extras.require(__name__, "torch", "torch")

from deltakern.torch._affine_linear import AffineLinear
from deltakern.torch._affine_matmul import affine_matmul
from deltakern.torch._block_centroids import block_centroids
from deltakern.torch._block_topk import block_topk
from deltakern.torch._causal_conv import causal_conv1d
from deltakern.torch._delta_rule import delta_rule
from deltakern.torch._gated_norm import gated_rms_norm
from deltakern.torch._layer import GatedDeltaLayer
from deltakern.torch._linear_attention import linear_attention
from deltakern.torch._mixer import gated_delta_mixer
from deltakern.torch._state import MixerState
from deltakern.torch._summary import delta_rule_summary
from deltakern.torch._superposition import superposition

__all__ = [
    "AffineLinear",
    "GatedDeltaLayer",
    "MixerState",
    "affine_matmul",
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
