"""The Dragon Hatchling's attention in plain torch, as a masked T x T matrix."""

from collections.abc import Callable

import torch
from torch import Tensor

from deltakern.cli.cases import AttentionCase, Case
from deltakern.cli.contender import Call, DeclinedError, output_alone
from deltakern.cli.inputs import Tensors


def bind(case: Case, inputs: Tensors) -> Call:
    """Autograd differentiates it."""
    return bind_form(case, inputs, lambda q, v, decay: attend(q @ q.mT, v, decay_mask(decay, q)))


def bind_form(
    case: Case, inputs: Tensors, form: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Call:
    """`form` takes q, [B, H, T, N], v, [B, 1, T, E], and the decay, [H]."""
    if not isinstance(case, AttentionCase) or case.form != "dragon" or case.packed or case.resumes:
        raise DeclinedError("its adapter covers Dragon's form, unpacked and without a state")
    q, v, decay = inputs["q"], inputs["v"], inputs["decay"]
    return Call(
        lambda: form(q.transpose(1, 2), v.transpose(1, 2), decay).transpose(1, 2), output_alone
    )


def decay_mask(decay: Tensor, q: Tensor) -> Tensor:
    """[H, T, T] for the tokens of q, [..., T, N]: decay ** (t - s) where s < t, and else 0."""
    steps = torch.arange(q.shape[-2], device=q.device)
    return (decay[:, None, None] ** (steps[:, None] - steps).clamp(min=0)).tril(-1).to(q.dtype)


def attend(scores: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """With the heads stacked as rows, v is not copied and its gradient needs no extra sum."""
    return ((scores * mask).flatten(1, 2) @ v[:, 0]).view(*scores.shape[:3], -1)
