"""Exact sequence parallelism over a `torch.distributed` process group.

Each rank holds a run of the tokens, in rank order. Every rank of the group makes the same calls
in the same order, and runs the backward pass of each.
"""

from deltakern import _extras

_extras.require(__name__, "torch", "torch")

from deltakern.distributed._causal_conv import causal_conv1d
from deltakern.distributed._delta_rule import delta_rule
from deltakern.distributed._plan import SequencePlan

__all__ = ["SequencePlan", "causal_conv1d", "delta_rule"]
