"""The masked form, with a backward pass of q q^T written by hand.

Autograd takes two products there, and then adds one to the other's transpose.
"""

from typing import Any

import torch
from torch import Tensor

from deltakern.cli.bench.peers.torch_masked import attend, bind_form, decay_mask
from deltakern.cli.cases import Case
from deltakern.cli.contender import Call
from deltakern.cli.inputs import Tensors


def bind(case: Case, inputs: Tensors) -> Call:
    """Autograd differentiates the rest."""
    return bind_form(
        case, inputs, lambda q, v, decay: attend(_Gram.apply(q), v, decay_mask(decay, q))
    )


class _Gram(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor) -> Tensor:
        ctx.save_for_backward(q)
        return q @ q.mT

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        q: Tensor = ctx.saved_tensors[0]
        return (gradients[0] + gradients[0].mT) @ q
