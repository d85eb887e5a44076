"""deltakern's operations on PyTorch tensors."""

from deltakern.torch._causal_conv import causal_conv1d
from deltakern.torch._delta_rule import delta_rule

__all__ = ["causal_conv1d", "delta_rule"]
