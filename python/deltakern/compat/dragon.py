"""The attention of the Dragon Hatchling (BDH) model, whose heads lie outside its tokens."""

from torch import Tensor

from deltakern._errors import REFUSALS, respell
from deltakern.compat._checks import require, require_shape
from deltakern.torch import linear_attention
from deltakern.torch._dense_rows import dense_rows

__all__ = ["recurrent_attention"]

_FUNCTION = "recurrent_attention"
_NAMES = {
    "linear_attention": _FUNCTION,
    "q": "query",
    "v": "value",
    "initial_state": "rho",
    "N, H, K, V": "B, H, N, E",
}


def recurrent_attention(
    query: Tensor,
    value: Tensor,
    rho: Tensor | None = None,
    decay: Tensor | None = None,
    return_history: bool = False,
) -> tuple[Tensor, ...]:
    """For each token: `context = rho^T query`, then `rho = decay * (rho + query value^T)`.

    Args:
        query: [B, H, T, N]. It is the key too.
        value: [B, 1 or H, T, E].
        rho: [B, H, N, E]. None is 0.
        decay: [H], a plain multiplier. None is 1.
        return_history: Also return rho as each token finds it, [B, H, T, N, E].

    Returns:
        The context, [B, H, T, E] in the dtype of query; the final rho; and the history, if asked
        for. The last two are in float32, or float64 for float64 inputs.

    Raises:
        MemoryError: The history would not fit. The message has its size.
    """
    require(_FUNCTION, "query", query, "B, H, T, N")
    require(_FUNCTION, "value", value, "B, 1 or H, T, E")
    require_shape(_FUNCTION, "query", query, "B, H, T, N", *query.shape)
    batch, heads, tokens, _ = query.shape
    sizes = (batch, 1 if value.shape[1] == 1 else heads, tokens, value.shape[3])
    require_shape(_FUNCTION, "value", value, "B, 1 or H, T, E", *sizes)
    try:
        context, rho, *history = linear_attention(  # type: ignore[call-overload]
            dense_rows(query).transpose(1, 2),
            None,
            dense_rows(value).transpose(1, 2),
            decay=decay,
            scale=1.0,
            strict=True,
            decay_last=True,
            initial_state=rho,
            history=bool(return_history),
        )
    except (*REFUSALS, MemoryError) as error:
        respell(error, _NAMES)
        raise
    assert rho is not None
    return context.transpose(1, 2), rho, *(states.transpose(1, 2) for states in history)
