"""The gated RMS norm."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from deltakern.jax._call import Outline, outline
from deltakern.jax._operation import Operation, Target
from deltakern.jax._plain import gated_norm as plain

NORM = Operation(
    "gated_norm",
    plain.gated_norm,
    weights="weight bias",
    advances={"out": "x", "sum": "residual"},
    required_gradients="x z",
)


def _sum_target(given: Any, x: Array) -> Target:
    if isinstance(given, Array | np.ndarray):
        return NORM.array("sum", given)
    try:
        return Outline(x.shape, np.dtype(jax.dtypes.canonicalize_dtype(np.dtype(given))))
    except TypeError:
        raise TypeError(f"gated_norm: sum: expected a dtype or an array, got {given!r}") from None


def gated_rms_norm(
    x: Array,
    z: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
    weight_shift: float = 0.0,
    residual: Array | None = None,
    sum: Array | DTypeLike | None = None,
    out: Array | None = None,
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> Any:
    """The gated RMS norm over the last axis, as `deltakern.torch.gated_rms_norm`.

    Returns:
        y in the dtype of x. If `sum` is given, y and x + residual in its dtype.
    """
    inputs = NORM.arrays("x z", x=x, z=z, weight=weight, bias=bias, residual=residual)
    targets = {"out": NORM.output(out, outline(inputs["x"]))}
    if sum is not None:
        targets["sum"] = _sum_target(sum, inputs["x"])
    activation = "silu" if activation == "swish" else activation
    options = {"eps": eps, "activation": activation, "weight_shift": weight_shift}
    results = NORM.call(inputs, options, targets, kernel, backward_kernel)
    return results["out"] if sum is None else (results["out"], results["sum"])
