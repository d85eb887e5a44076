"""A layer's projections, with dense or quantised weights."""

import math

from torch import Tensor

from deltakern.torch._operation import Operation


def _new_output(x: Tensor | None, weight: Tensor | None) -> Tensor | None:
    if x is None or weight is None:
        return None
    # The library names a wrong rank, once it has an output to look at.
    return x.new_empty((*x.shape[:1], *weight.shape[:1]))


_OPERATION = Operation(
    "affine_matmul",
    inputs="x weight scales biases",
    options="int bits, int group_size, bool constant_weights",
    results={"out": (_new_output, "x weight")},
)


def _as_matrix(out: Tensor | None, leading: tuple[int, ...]) -> Tensor | None:
    if not isinstance(out, Tensor):
        return out
    prefix = "affine_matmul: out: expected"
    if out.shape[:-1] != leading or out.ndim == 0:
        raise ValueError(f"{prefix} the leading axes of x, {list(leading)}, got {list(out.shape)}")
    try:
        return out.view(math.prod(leading), out.shape[-1])
    except RuntimeError:
        raise ValueError(f"{prefix} leading axes that merge, got strides {out.stride()}") from None


def affine_matmul(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None = None,
    biases: Tensor | None = None,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    constant_weights: bool = False,
    out: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`x @ W.T`, where W is `weight` or, with `scales`, affine-quantised in MLX's format.

        W[n, k] = scales[n, k // group_size] * code(n, k) + biases[n, k // group_size]

    It is for inference: it has no gradient, and autocast leaves it alone.

    Args:
        x: [..., K]. It is copied if its leading axes do not merge into one.
        weight: [N, K] in any floating dtype, or the codes: [N, K * bits / 32] in uint32 or int32.
        scales, biases: [N, K / group_size], in one floating dtype. A GPU is fastest when that, or
            the dtype of a dense weight, is the 16-bit dtype of x.
        bits: 2, 3, 4, 5, 6 or 8. With `scales` the default is 4, as in MLX.
        group_size: 32, 64 or 128. With `scales` the default is 64.
        constant_weights: A promise that no unfinished work on the stream writes `weight`, `scales`
            or `biases`. A GPU may then read them while the previous kernel still runs.
        out: Where to write the result, in any floating dtype.
        kernel: Run this kernel or fail.

    Returns:
        [..., N], in the dtype of x.
    """
    if bits is None:
        bits = 0 if scales is None else 4
    if group_size is None:
        group_size = 0 if bits == 0 else 64
    matrix, target, leading = x, out, None
    if isinstance(x, Tensor) and x.ndim not in (0, 2):
        leading = x.shape[:-1]
        matrix, target = x.reshape(math.prod(leading), x.shape[-1]), _as_matrix(out, leading)
    y, _ = _OPERATION.call(
        (matrix, weight, scales, biases),
        (bits, group_size, constant_weights),
        (out is None,),
        (target, None),
        kernel,
    )
    assert y is not None
    if out is not None:
        return out
    return y if leading is None else y.view(*leading, y.shape[1])
