"""The plan of a batch."""

from collections.abc import Sequence

from jax import Array

from deltakern.jax.distributed._layout import Layout


class SequencePlan:
    """How one batch is split along its tokens. Make it inside `shard_map`, once for all layers.

    Args:
        tokens: How many tokens this device holds. Shards have one shape, so any beyond are padding.
            It may be traced, and differ between devices, only if B = 1.
        cu_seqlens: [N + 1] boundaries of sequences packed into B = 1, counted over all devices
            without that padding, and the same on each. They may be traced.
        axis_name: The mesh axis along which the tokens are split.

    Traced values cannot raise: if they are invalid, every device's results are NaN.

    Attributes:
        lengths: The tokens of each device.
        offset: The position of this device's first token.
    """

    def __init__(
        self,
        tokens: int | Array,
        cu_seqlens: Array | Sequence[int] | None = None,
        *,
        axis_name: str,
    ) -> None:
        self._layout = Layout(tokens, cu_seqlens, axis_name)
        self.lengths, self.offset = self._layout.lengths, self._layout.offset


def begin(op: str, plan: object, final_state: object) -> Layout:
    if not isinstance(plan, SequencePlan):
        raise TypeError(f"{op}: plan: expected a SequencePlan, got {type(plan).__name__}")
    if not isinstance(final_state, bool):
        kind = type(final_state).__name__
        raise TypeError(f"{op}: final_state: expected True or False, got {kind}")
    return plan._layout
