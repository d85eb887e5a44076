"""Trains DGDA layers beside three-stream attention, then decodes with the same logits as prefill.

    python examples/hybrid.py

deltakern runs the recurrence, chooses the blocks and mixes the streams. torch's own attention
computes each stream under a mask, which is simple but skips no work.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, normalize, pad, scaled_dot_product_attention

from byte_model import VOCABULARY, Cache, run
from deltakern.compat.maba import dgda_prefill, dgda_step
from deltakern.torch import block_centroids, block_topk, superposition

WIDTH, HEADS = 128, 2
# Scaled to short sequences. maba_sparse has 64, 32, 128 and 4.
BLOCK, TOP_K, WINDOW, SINKS = 8, 3, 16, 4


def split_heads(x: Tensor) -> tuple[Tensor, ...]:
    """[B, T, n * WIDTH] as n tensors of [B, H, T, D]."""
    return x.view(*x.shape[:2], -1, HEADS, WIDTH // HEADS).permute(2, 0, 3, 1, 4).unbind()


class Dgda(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(WIDTH, 6 * WIDTH)

    def forward(self, x: Tensor, cache: Cache) -> Tensor:
        q, k, v, decay, erase, write = split_heads(self.project(x))
        q, k = normalize(q, dim=-1), normalize(k, dim=-1)
        inputs = (q, k, v, None, erase.sigmoid(), write.sigmoid())
        g, state = logsigmoid(decay + 1), cache.get(self)
        if x.shape[1] == 1:
            o, cache[self] = dgda_step(*inputs, state=state, log_alpha=g)
            return o[:, :, None]
        o, cache[self] = dgda_prefill(*inputs, initial_state=state, log_alpha=g)
        return o


class ThreeStreams(nn.Module):
    """Attends to recent tokens, to the chosen blocks, and to each complete block's mean."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.gate = nn.Linear(WIDTH, 3)

    def forward(self, x: Tensor, cache: Cache) -> Tensor:
        q, k, v = split_heads(self.project(x))
        keys, values, table, state = cache.get(self, (k[:, :, :0], v[:, :, :0], k[:, 0, :0], None))
        start, end = keys.shape[2], keys.shape[2] + x.shape[1]
        with torch.no_grad():  # A choice has no gradient. The heads share one.
            table = pad(table, (0, 0, 0, -(-end // BLOCK) - table.shape[1]))
            _, state = block_centroids(
                k.mean(1), BLOCK, offset=start, initial_state=state, out=table
            )
            # Without `strict`, prefill would let a block's later tokens sway its earlier ones.
            chosen = block_topk(q.mean(1), table, TOP_K, BLOCK, strict=True, offset=start)
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        cache[self] = (keys, values, table, state)

        seen = torch.arange(end, device=x.device)
        seer = seen[start:, None]
        near = (seer - seen < WINDOW) | (seen < SINKS)
        in_chosen = (chosen[:, None, :, :, None] == seen // BLOCK).any(3)
        local, sparse = (
            scaled_dot_product_attention(q, keys, values, mask & (seen <= seer))
            for mask in (near, in_chosen)
        )
        block_ends = BLOCK * torch.arange(end // BLOCK + 1, device=x.device) - 1
        compressed = scaled_dot_product_attention(
            q, block_means(keys), block_means(values), block_ends <= seer
        )
        return superposition(local, sparse, compressed, self.gate(x))


def block_means(x: Tensor) -> Tensor:
    """Of the complete blocks, after a row of zeros that gives the first tokens something to see."""
    count = x.shape[2] // BLOCK
    return pad(x[:, :, : count * BLOCK].unflatten(2, (count, BLOCK)).mean(3), (0, 0, 1, 0))


class Layer(nn.Module):
    def __init__(self, mixer: nn.Module) -> None:
        super().__init__()
        self.norm, self.mixer = nn.LayerNorm(WIDTH), mixer
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, cache: Cache) -> Tensor:
        x = x + self.out(self.mixer(self.norm(x), cache).transpose(1, 2).flatten(2))
        y: Tensor = x + self.mlp(x)
        return y


class Hybrid(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer(kind()) for kind in (Dgda, Dgda, ThreeStreams))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor, cache: Cache) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, cache)
        logits: Tensor = self.head(x)
        return logits


def main(argv: Sequence[str] | None = None) -> tuple[list[float], float]:
    return run(Hybrid, __doc__, argv)


if __name__ == "__main__":
    main()
