"""Exact sequence parallelism along one axis of a `shard_map`, as in `deltakern.distributed`."""

from deltakern.jax.distributed._causal_conv import causal_conv1d
from deltakern.jax.distributed._delta_rule import delta_rule
from deltakern.jax.distributed._plan import SequencePlan

__all__ = ["SequencePlan", "causal_conv1d", "delta_rule"]
