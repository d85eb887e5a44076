"""The depthwise causal convolution."""

import jax
from jax import Array

from deltakern.jax._call import Arrays, Outline, outline
from deltakern.jax._operation import Operation, count_sequences
from deltakern.jax._plain import causal_conv as plain

CONV = Operation(
    "causal_conv",
    plain.causal_conv,
    weights="weight bias",
    advances={"final_state": "initial_state"},
)


def _new_state(inputs: Arrays) -> Outline | None:
    x, weight, initial = inputs["x"], inputs.get("weight"), inputs.get("initial_state")
    if x.ndim != 3:
        return None
    rows = (count_sequences(x, inputs), x.shape[2])
    if initial is not None and initial.ndim == 3:
        return Outline((*rows, initial.shape[2]), initial.dtype)
    if weight is not None and weight.ndim == 2:
        return Outline((*rows, max(weight.shape[1] - 1, 0)), x.dtype)
    return None


def causal_conv1d(
    x: Array,
    weight: Array | None,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    residual: Array | None = None,
    cu_seqlens: Array | None = None,
    seq_idx: Array | None = None,
    initial_state: Array | None = None,
    final_state: Array | bool = True,
    ring_positions: Array | None = None,
    read_slots: Array | None = None,
    write_slots: Array | None = None,
    fresh: Array | None = None,
    first_valid_slot: int = 0,
    out: Array | None = None,
    error_flag: jax.Ref | None = None,
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> tuple[Array, Array | None]:
    """The depthwise causal convolution, as `deltakern.torch.causal_conv1d`.

    x is [B, T, D], the weight [D, W], and a state [N or slots, D, S]. An array as `final_state` is
    returned with the new rows put in; under `jit`, that happens in place if it is donated.

    Returns:
        y, [B, T, D] in the dtype of x, and the final state or None.
    """
    # fmt: off
    inputs = CONV.arrays(
        "x", x=x, weight=weight, bias=bias, residual=residual, cu_seqlens=cu_seqlens,
        seq_idx=seq_idx, initial_state=initial_state, ring_positions=ring_positions,
        read_slots=read_slots, write_slots=write_slots, fresh=fresh,
    )
    # fmt: on
    if activation is None:
        activation = "identity"
    elif activation == "swish":
        activation = "silu"
    options = {"activation": activation, "first_valid_slot": first_valid_slot}
    targets = {
        "out": CONV.output(out, None if weight is None else outline(inputs["x"])),
        "final_state": CONV.final_state(final_state, inputs, _new_state(inputs)),
    }
    results = CONV.call(inputs, options, targets, kernel, backward_kernel, error_flag)
    return results.get("out", inputs["x"]), results.get("final_state")
