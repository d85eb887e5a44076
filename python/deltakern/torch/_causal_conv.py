"""The depthwise causal convolution."""

from torch import Tensor

from deltakern._errors import refuse_new_pool
from deltakern.torch._backward import Backward, without
from deltakern.torch._native_op import (
    Flags,
    Options,
    Results,
    Tensors,
    count_sequences,
    new_in_same_order,
)
from deltakern.torch._operation import BackwardChoice, Operation


def _new_output(x: Tensor | None, weight: Tensor | None) -> Tensor | None:
    return None if weight is None else new_in_same_order(x)


def _new_state(
    x: Tensor | None, weight: Tensor | None, cu_seqlens: Tensor | None, initial: Tensor | None
) -> Tensor | None:
    if x is None or x.ndim != 3:
        return None
    rows = count_sequences(x, cu_seqlens)
    if initial is not None and initial.ndim == 3:
        return x.new_empty((rows, x.shape[2], initial.shape[2]), dtype=initial.dtype)
    if weight is not None and weight.ndim == 2:
        return x.new_empty((rows, x.shape[2], max(weight.shape[1] - 1, 0)))
    return None


_OPERATION = Operation(
    "causal_conv",
    inputs="x weight bias residual seq_idx ring_positions "
    "cu_seqlens read_slots write_slots fresh initial_state",
    options="str activation, int first_valid_slot",
    results={
        "out": (_new_output, "x weight"),
        "final_state": (_new_state, "x weight cu_seqlens initial_state"),
    },
    advances={"initial_state": "final_state"},
    autocast="x residual",
)
_BACKWARD = Backward(_OPERATION, "x weight bias residual initial_state", in_order="x residual")
_RESIDUAL = _OPERATION.inputs.index("residual")
_MASKS = ("seq_idx", "cu_seqlens", "read_slots", "write_slots")


def _gradients(
    inputs: Tensors, options: Options, incoming: Tensors, needed: Flags, choice: BackwardChoice
) -> Results:
    if not needed[_RESIDUAL] or any(_OPERATION.find(name, inputs) is not None for name in _MASKS):
        return _BACKWARD.gradients(inputs, options, incoming, needed, choice)
    # Every token counts, so the residual's gradient is that of y.
    gradients = _BACKWARD.gradients(inputs, options, incoming, without(needed, _RESIDUAL), choice)
    gradients[_RESIDUAL] = incoming[0]
    return gradients


_OPERATION.backward = _gradients


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_state: Tensor | None = None,
    final_state: Tensor | bool = True,
    ring_positions: Tensor | None = None,
    read_slots: Tensor | None = None,
    write_slots: Tensor | None = None,
    fresh: Tensor | None = None,
    first_valid_slot: int = 0,
    out: Tensor | None = None,
    error_flag: Tensor | None = None,
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The depthwise causal convolution, for prefill and decode alike.

        y[t] = activation(bias + sum_j weight[j] * x[t - W + 1 + j]) + residual[t]

    Args:
        x: [B, T, D]. For channel-first memory, pass its transpose: nothing is copied.
        weight: [D, W]. With None, only the final state is computed, and y is x itself.
        bias: [D].
        activation: None or "identity", "silu" or "swish", or "relu".
        residual: [B, T, D].
        cu_seqlens: [N + 1] boundaries of sequences packed into B = 1. Without it, N = B.
        seq_idx: [B, T] ids. A tap counts only where its id is that of the output position, and a
            negative id gives zero.
        initial_state: [N or slots, D, S]: the last S >= W - 1 inputs, newest last. None is 0.
        final_state: True makes a new one like `initial_state`, or else of W - 1 columns in the
            dtype of x, and False none. A tensor is written to; pass `initial_state` to advance
            it in place.
        ring_positions: [N] positions p that make the states rings: token i goes to (p + i) mod S.
        read_slots, write_slots, fresh, first_valid_slot, error_flag, kernel, backward_kernel: As
            in `delta_rule`.
        out: Where to write y. A new y has the memory order of x.

    Returns:
        y, [B, T, D] in the dtype of x, and the final state or None.
    """
    # fmt: off
    inputs = (x, weight, bias, residual, seq_idx, ring_positions,
              cu_seqlens, read_slots, write_slots, fresh, initial_state)
    # fmt: on
    if activation is None:
        activation = "identity"
    elif activation == "swish":
        activation = "silu"
    options = (activation, first_valid_slot)
    if final_state is True and (read_slots is not None or write_slots is not None):
        refuse_new_pool(_OPERATION.name)
    new = (out is None and weight is not None, final_state is True)
    given = (out, None if isinstance(final_state, bool) else final_state, error_flag)
    out, state, _ = _OPERATION.call(inputs, options, new, given, kernel, backward_kernel)
    return x if out is None else out, state
