"""The gated sum of three attention streams."""

from torch import Tensor

from deltakern._spellings import SUPERPOSITION_SPELLINGS
from deltakern.torch._backward import Backward
from deltakern.torch._native_op import new_in_same_order
from deltakern.torch._operation import Operation

_STREAMS = "local sparse compressed"
_INPUTS = f"{_STREAMS} logits weights"
_OPERATION = Operation(
    "superposition",
    inputs=_INPUTS,
    options="",
    results={"out": (new_in_same_order, "local")},
    advances={"local": "out"},
)
_OPERATION.spellings = SUPERPOSITION_SPELLINGS
_OPERATION.backward = Backward(_OPERATION, _INPUTS, in_own_order=_STREAMS).gradients


def superposition(
    local: Tensor,
    sparse: Tensor,
    compressed: Tensor,
    logits: Tensor | None = None,
    *,
    weights: Tensor | None = None,
    out: Tensor | None = None,
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> Tensor:
    """`w[0] * local + w[1] * sparse + w[2] * compressed`, in float32 or wider.

    Args:
        local, sparse, compressed: [B, H, T, D], in one dtype.
        logits: [B, T, 3] or [B, H, T, 3], in any floating dtype. w is their softmax.
        weights: w itself, in place of `logits`. Without either, w is a third each.
        out: Where to write the result. It may be `local`. A new one has the memory order of that.
        kernel, backward_kernel: As in `delta_rule`.

    Returns:
        [B, H, T, D], in the dtype of the streams.
    """
    inputs = (local, sparse, compressed, logits, weights)
    out, _ = _OPERATION.call(inputs, (), (out is None,), (out, None), kernel, backward_kernel)
    assert out is not None
    return out
