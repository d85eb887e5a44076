"""The depthwise causal convolution."""

import torch
from torch import Tensor

from deltakern import _native
from deltakern.torch._operation import Operation, count_sequences, prepare_output

_OPERATION = Operation(
    "causal_conv",
    _native.causal_conv,
    inputs="x weight bias residual seq_idx ring_positions "
    "cu_seqlens read_slots write_slots fresh initial_state",
    options="str activation, int first_valid_slot",
)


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
        read_slots, write_slots, fresh, first_valid_slot, error_flag, kernel: As in `delta_rule`.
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
    state = None if isinstance(final_state, bool) else final_state
    run = _OPERATION.choose_runner(inputs, (out, state, error_flag))
    # Where x is missing or has the wrong rank, the library says so before it needs an output.
    if out is None and x is not None and weight is not None:
        out = prepare_output(torch.empty_like(x))
    if final_state is True and x is not None and x.ndim == 3:
        has_slots = read_slots is not None or write_slots is not None
        rows = count_sequences("causal_conv", x, cu_seqlens, has_slots)
        if initial_state is not None and initial_state.ndim == 3:
            shape = (rows, x.shape[2], initial_state.shape[2])
            state = x.new_empty(shape, dtype=initial_state.dtype)
        elif weight is not None and weight.ndim == 2:
            state = x.new_empty((rows, x.shape[2], max(weight.shape[1] - 1, 0)))
    run(inputs, (activation, first_valid_slot), (out, state, error_flag), kernel)
    return x if out is None else out, state
