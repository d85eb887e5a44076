"""DGDA: the delta rule with a decay, an erase gate and a write gate per channel."""

import math

import torch
from torch import Tensor

from deltakern._errors import REFUSALS, respell
from deltakern.compat._checks import require, require_shape
from deltakern.torch import delta_rule
from deltakern.torch._dense_rows import dense_rows


def dgda_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    alpha: Tensor | None = None,
    b: Tensor | None = None,
    w: Tensor | None = None,
    chunk_size: int = 16,
    initial_state: Tensor | None = None,
    log_alpha: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Per token: `S = alpha * S`, `S = S + k (w * v - S^T (b * k))^T`, `o = S^T q`.

    Args:
        q, k, alpha, b: [B, H, T, K]. alpha may be 0, where its gradient is 0.
        v, w: [B, H, T, V].
        chunk_size: Accepted; it only tunes the original.
        initial_state: [B, H, K, V], which is left as it is. None is 0.
        log_alpha: ln(alpha), which takes its place.

    Returns:
        o, [B, H, T, V], and the final state. They and all the inputs have one dtype.
    """
    tokens = {"q": q, "k": k, "v": v, "alpha": alpha, "log_alpha": log_alpha, "b": b, "w": w}
    given = _given("dgda_prefill", tokens, "initial_state", initial_state)
    _check_shapes("dgda_prefill", given, "B, H, T")
    by_token = {name: dense_rows(x).transpose(1, 2) for name, x in given.items()}
    o, state = _run("dgda_prefill", by_token, "initial_state", initial_state)
    return o.transpose(1, 2), state


def dgda_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    alpha: Tensor | None = None,
    b: Tensor | None = None,
    w: Tensor | None = None,
    state: Tensor | None = None,
    log_alpha: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`dgda_prefill` for one token, as [B, H, D] or [B, H, 1, D]. o is [B, H, V]."""
    tokens = {"q": q, "k": k, "v": v, "alpha": alpha, "log_alpha": log_alpha, "b": b, "w": w}
    given = _given("dgda_step", tokens, "state", state)
    given = {name: x.squeeze(2) if x.ndim == 4 else x for name, x in given.items()}
    _check_shapes("dgda_step", given, "B, H")
    by_token = {name: dense_rows(x).unsqueeze(1) for name, x in given.items()}
    o, state = _run("dgda_step", by_token, "state", state)
    return o.squeeze(1), state


def _given(
    function: str, tokens: dict[str, Tensor | None], state_name: str, state: Tensor | None
) -> dict[str, Tensor]:
    """Those of `tokens` that are there. The original refuses mixed dtypes, which the op takes."""
    for name in "qkv":
        require(function, name, tokens[name])
    for name in ("alpha" if tokens["log_alpha"] is None else "log_alpha", "b", "w"):
        if tokens[name] is None:
            other = " or log_alpha" if name == "alpha" else ""
            raise ValueError(f"{function}: {name}: expected a tensor{other}, got none")
    given = {name: x for name, x in tokens.items() if x is not None}
    q = given["q"]
    for name, x in (given if state is None else {**given, state_name: state}).items():
        require(function, name, x)
        if x.device != q.device:
            raise RuntimeError(
                f"{function}: {name}: expected the device of q, {q.device}, got {x.device}"
            )
        if x.dtype != q.dtype:
            raise TypeError(
                f"{function}: {name}: expected the dtype of q, {q.dtype}, got {x.dtype}"
            )
    return given


def _check_shapes(function: str, tokens: dict[str, Tensor], leading: str) -> None:
    q, v = tokens["q"], tokens["v"]
    require(function, "q", q, f"{leading}, K")
    require(function, "v", v, f"{leading}, V")
    for name, x in tokens.items():
        axis, size = ("V", v.shape[-1]) if name in ("v", "w") else ("K", q.shape[-1])
        require_shape(function, name, x, f"{leading}, {axis}", *q.shape[:-1], size)


def _run(
    function: str, tokens: dict[str, Tensor], state_name: str, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    q = tokens["q"]
    if isinstance(state, Tensor) and state.dtype in (torch.float16, torch.bfloat16):
        state = state.float()  # The tuned kernels want the dtype of the state that they write.
    try:
        o, state = delta_rule(
            q,
            tokens["k"],
            tokens["v"],
            tokens["log_alpha"] if "log_alpha" in tokens else _logarithm(tokens["alpha"]),
            erase=tokens["b"],
            write=tokens["w"],
            scale=1.0,
            initial_state=state,
        )
    except REFUSALS as error:
        names = {"delta_rule": function, "initial_state": state_name, "slots, Hv": "B, H"}
        respell(error, names)
        raise
    assert state is not None
    return o, state.to(q.dtype)


def _logarithm(alpha: Tensor) -> Tensor:
    """In float32 or wider, as a rounded logarithm would be another decay."""
    alpha = alpha.to(torch.promote_types(alpha.dtype, torch.float32))
    if not alpha.requires_grad:
        return alpha.log()
    zero = alpha == 0  # There the logarithm's gradient would be 0 / 0.
    return alpha.masked_fill(zero, 1).log().masked_fill(zero, -math.inf)
