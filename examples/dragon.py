"""Trains a small Dragon Hatchling (BDH) model, then decodes with the same logits as prefill.

    python examples/dragon.py

All of its memory of earlier tokens is one matrix, rho, for each layer and head.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from byte_model import VOCABULARY, Cache, run
from deltakern.compat.dragon import recurrent_attention


class Dragon(nn.Module):
    """Lifts each token to many sparse, positive neurons. The layers share their weights."""

    def __init__(self, width: int = 64, heads: int = 2, neurons: int = 256, depth: int = 2) -> None:
        super().__init__()
        self.depth = depth
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.lift_token = nn.Parameter(0.05 * torch.randn(heads, width, neurons))
        self.lift_context = nn.Parameter(0.05 * torch.randn(heads, width, neurons))
        self.decay_logits = nn.Parameter(torch.linspace(-1, 2, heads))
        self.lower = nn.Linear(heads * neurons, width, bias=False)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens: Tensor, cache: Cache) -> Tensor:
        x = self.norm(self.embedding(tokens))
        for layer in range(self.depth):
            value = x[:, None]  # [B, 1, T, E], for all heads
            neurons = (value @ self.lift_token).relu()  # [B, H, T, N]
            context, cache[layer] = recurrent_attention(
                neurons, value, cache.get(layer), self.decay_logits.sigmoid()
            )
            active = neurons * (self.norm(context) @ self.lift_context).relu()
            x = self.norm(x + self.norm(self.lower(active.transpose(1, 2).flatten(2))))
        logits: Tensor = self.head(x)
        return logits


def main(argv: Sequence[str] | None = None) -> tuple[list[float], float]:
    return run(Dragon, __doc__, argv)


if __name__ == "__main__":
    main()
