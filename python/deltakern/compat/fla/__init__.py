"""The delta rules of flash-linear-attention 0.6 and what their layers use, with its signatures."""

from deltakern.compat.fla._backend import register_backend, unregister_backend
from deltakern.compat.fla._conv import causal_conv1d, causal_conv1d_update
from deltakern.compat.fla._gates import fused_gdn_gate, fused_kda_gate
from deltakern.compat.fla._norm import FusedRMSNormGated, FusedRMSNormSwishGate, rms_norm_gated
from deltakern.compat.fla._rules import (
    chunk_gated_delta_rule,
    chunk_gdn2,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn2,
    fused_recurrent_kda,
)
from deltakern.compat.fla._short_convolution import ShortConvolution

chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule

__all__ = [
    "FusedRMSNormGated",
    "FusedRMSNormSwishGate",
    "ShortConvolution",
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_gdn2",
    "chunk_kda",
    "fused_gdn_gate",
    "fused_kda_gate",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_gdn2",
    "fused_recurrent_kda",
    "register_backend",
    "rms_norm_gated",
    "unregister_backend",
]
