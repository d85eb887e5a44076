"""The delta rule on a sequence that is split over ranks.

A piece maps the state as S_out = M S_in + N, and its gradient as dS_in = M^T dS_out + D, where D
is what the piece's own outputs ask of S_in. A scan over the ranks finds each S_in, and one the
other way each dS_out. With those, the single-device kernels give every result.
"""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import deltakern.torch as local
from deltakern._kernels import explain
from deltakern.distributed._calls import Arguments, begin, uncompiled
from deltakern.distributed._layout import Layout, Piece
from deltakern.distributed._plan import SequencePlan
from deltakern.distributed._scan import compose, join, scan
from deltakern.torch._delta_rule import _OPERATION
from deltakern.torch._native_op import Tensors, wide_dtype


@uncompiled
def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    plan: SequencePlan,
    erase: Tensor | None = None,
    write: Tensor | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    qk_eps: float | None = None,
    decay_form: Literal["log", "softplus", "bounded"] = "log",
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    gate_form: Literal["activated", "sigmoid", "twice_sigmoid"] = "activated",
    head_order: Literal["grouped", "tiled"] = "grouped",
    initial_state: Tensor | None = None,
    final_state: bool = True,
    state_layout: Literal["kv", "vk"] = "kv",
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`deltakern.torch.delta_rule` on this rank's tokens of the batch that `plan` describes.

    `beta` is per head. `initial_state` has a row for every sequence of all ranks, which is read
    where the sequence begins. The gradients of it, `A_log` and `dt_bias` are this rank's share.

    Returns:
        o for this rank's tokens, and the final state or None. That has zeros in the rows of
        sequences that end on other ranks, so its sum over the ranks is the whole.
    """
    # fmt: off
    tokens: dict[str, Any] = {
        "q": q, "k": k, "v": v, "g": g, "beta": beta, "erase": erase, "write": write,
    }
    options: dict[str, Any] = {
        "scale": scale, "normalize_qk": normalize_qk, "qk_eps": qk_eps,
        "decay_form": decay_form, "A_log": A_log, "dt_bias": dt_bias, "lower_bound": lower_bound,
        "gate_form": gate_form, "head_order": head_order, "kernel": kernel,
    }
    # fmt: on

    def rehearse(layout: Layout) -> None:
        placed = {"cu_seqlens": layout.local_boundaries(q.device), "state_layout": state_layout}
        start = layout.select(initial_state)
        explain(local.delta_rule, **tokens, **options, **placed, initial_state=start)
        explain(summarise, tokens, options)

    others: dict[str, Any] = {"initial_state": initial_state, "final_state": final_state}
    others |= {"state_layout": state_layout, "backward_kernel": backward_kernel}
    layout = begin("delta_rule", plan, tokens, options | others, rehearse)

    tokens |= dict(zip("qkv", _OPERATION.cast((q, k, v), (None,)), strict=True))
    states = layout.select(initial_state)
    if states is not None and state_layout == "vk":
        states = states.mT
    if layout.head is not None or layout.tail is not None:
        states = _starting_states(layout, tokens, options, states)
    o, final = local.delta_rule(
        **tokens,
        **options,
        cu_seqlens=layout.local_boundaries(q.device),
        initial_state=None if states is None else states.contiguous(),
        backward_kernel=backward_kernel,
    )
    assert final is not None
    if o.requires_grad and (layout.head is not None or layout.tail is not None):
        o, final = _ReturnGradients.apply(o, final, layout, tokens | options)
    if not final_state:
        return o, None
    return o, layout.spread(final.mT if state_layout == "vk" else final)


def _cut(tokens: Arguments, piece: Piece) -> dict[str, Any]:
    return {name: None if x is None else x[:, piece.tokens] for name, x in tokens.items()}


def summarise(tokens: Arguments, options: Arguments) -> Tensor:
    arguments = {name: x for name, x in {**tokens, **options}.items() if name not in ("q", "scale")}
    return join(*local.delta_rule_summary(**arguments))


def _starting_states(
    layout: Layout, tokens: Arguments, options: Arguments, initial: Tensor | None
) -> Tensor | None:
    """`initial` with the state from earlier ranks put in. That row's gradient goes nowhere."""
    head, tail, k, v = layout.head, layout.tail, tokens["k"], tokens["v"]
    matrices = (v.shape[2], k.shape[3], v.shape[3])
    with torch.no_grad():
        own = None
        if tail is not None and tail.before:
            own = summarise(_cut(tokens, tail), options)
        elif tail is not None:
            start = None if initial is None else initial[tail.rows]
            _, own = local.delta_rule(**_cut(tokens, tail), **options, initial_state=start)
        like = k.new_empty((len(k), *matrices), dtype=wide_dtype(k))
        sources, targets = head.before if head else (), tail.after if tail else ()
        incoming = scan(layout.transport, own, sources, targets, like)
    if head is None or incoming is None:
        return initial
    if initial is None:
        states = incoming.new_zeros((len(layout.rows(len(k))), *matrices))
    else:
        states = initial.to(incoming.dtype, copy=True)
    states[head.rows] = incoming
    return states


def summarise_backwards(tokens: Arguments, options: Arguments, grad_o: Tensor) -> Tensor:
    """[D | M^T], for less than half the work of a backward pass.

    From the identity, with nothing written, the final state is M, and each output is the vector r
    with which its token reads S_in. So D is the sum of r grad_o^T over the tokens.
    """
    k, write = tokens["k"], tokens["write"]
    batch, length, heads, _ = grad_o.shape
    identity = torch.eye(k.shape[3], dtype=wide_dtype(k), device=k.device)
    changes = {"v": k.new_zeros((batch, length, heads, k.shape[3]))}
    if write is not None and write.ndim == 4 and write.shape[3] != k.shape[3]:
        changes["write"] = write.new_zeros(changes["v"].shape)
    reads, transition = local.delta_rule(
        **{**tokens, **changes}, **options, initial_state=identity.repeat(batch, heads, 1, 1)
    )
    assert transition is not None
    return join(transition.mT, _sum_of_outer_products(reads, grad_o))


def _sum_of_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Over the tokens of [B, T, H, *] tensors, in float32 or wider."""
    if left.is_cuda and left.element_size() == 2 and len(left):
        pairs = zip(left.permute(0, 2, 3, 1), right.transpose(1, 2), strict=True)
        return torch.stack([torch.bmm(a, b, out_dtype=torch.float32) for a, b in pairs])
    # Slower than torch's product, but never in TF32.
    _, total = local.linear_attention(left, None, right)
    assert total is not None
    return total


class _ReturnGradients(torch.autograd.Function):
    """Changes nothing going forward. Going back, it fetches the gradient of the outgoing state."""

    @staticmethod
    def forward(
        ctx: Any, o: Tensor, final: Tensor, layout: Layout, arguments: Arguments
    ) -> Tensors:
        tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
        ctx.save_for_backward(*(tensor.detach() for tensor in tensors.values()))
        ctx.layout, ctx.names = layout, tuple(tensors)
        ctx.arguments = {name: x for name, x in arguments.items() if name not in tensors}
        return o.detach(), final.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_o: Tensor, grad_final: Tensor) -> Tensors:
        # On every rank before the scan: under checkpointing, this repeats the forward's exchange.
        options = ctx.arguments | dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        tokens = {
            name: options.pop(name) for name in ("q", "k", "v", "g", "beta", "erase", "write")
        }
        head, tail = ctx.layout.head, ctx.layout.tail
        own = None
        if head is not None:
            with torch.autocast(grad_o.device.type, enabled=False):
                own = summarise_backwards(_cut(tokens, head), options, grad_o[:, head.tokens])
            if not head.after:
                own = compose(own, grad_final[head.rows])
        sources, targets = tail.after if tail else (), head.before if head else ()
        incoming = scan(ctx.layout.transport, own, sources, targets, grad_final[: len(grad_o)])
        if incoming is not None:
            grad_final = grad_final.clone()
            grad_final[tail.rows] = incoming
        return grad_o, grad_final, None, None
