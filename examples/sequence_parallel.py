"""Trains a small Gated DeltaNet on packed documents whose tokens are spread over the ranks.

    torchrun --nproc-per-node 4 examples/sequence_parallel.py
    torchrun --nproc-per-node 8 examples/sequence_parallel.py --device cuda --tokens 262144

The losses do not depend on the number of ranks, but for rounding. The text is the Python language
reference that ships with Python as `pydoc_data.topics` (copyright Python Software Foundation, under
the PSF License).
"""

import argparse
import os
import random
from collections.abc import Sequence
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from deltakern.distributed import SequencePlan, causal_conv1d, delta_rule
from deltakern.torch import gated_rms_norm

HEADS, HEAD_DIM = 2, 64
WIDTH = HEADS * HEAD_DIM


class Block(nn.Module):
    """Only the convolution and the rule look at other tokens, so only they take the plan."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.project_in = nn.Linear(WIDTH, 4 * WIDTH + 2 * HEADS, bias=False)
        self.conv_weight = nn.Parameter(torch.randn(3 * WIDTH, 4) / 2)
        self.dt_bias = nn.Parameter(torch.linspace(-6, -2, HEADS))
        self.project_out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, plan: SequencePlan) -> Tensor:
        qkv, z, a, b = self.project_in(self.norm(x)).split([3 * WIDTH, WIDTH, HEADS, HEADS], -1)
        qkv, _ = causal_conv1d(
            qkv, self.conv_weight, activation="silu", plan=plan, final_state=False
        )
        q, k, v = qkv.unflatten(-1, (3, HEADS, HEAD_DIM)).unbind(2)
        o, _ = delta_rule(
            *(q, k, v, a, b),
            plan=plan,
            normalize_qk=True,
            decay_form="softplus",
            dt_bias=self.dt_bias,
            gate_form="sigmoid",
            final_state=False,
        )
        y: Tensor = self.project_out(gated_rms_norm(o, z.unflatten(-1, o.shape[2:])).flatten(2))
        return x + y


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)  # One token for each byte.
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens: Tensor, plan: SequencePlan) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, plan)
        logits: Tensor = self.head(x)
        return logits


def pack(count: int, seed: int) -> tuple[Tensor, list[int]]:
    """[2, count] tokens and their successors, and the documents' boundaries."""
    source, documents = random.Random(seed), sorted(topics.values())
    pieces, boundaries = [], [0]
    while (room := count - boundaries[-1]) > 0:
        text = torch.tensor(list(source.choice(documents).encode()[: room + 1]))
        pieces.append(torch.stack([text[:-1], text[1:]]))
        boundaries.append(boundaries[-1] + len(text) - 1)
    return torch.cat(pieces, 1), boundaries


def train(options: argparse.Namespace, group: dist.ProcessGroup | None = None) -> list[float]:
    """Returns each step's loss over all ranks."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    torch.manual_seed(0)
    model = Model().to(options.device)
    parallel = nn.parallel.DistributedDataParallel(model, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    losses = []
    for step in range(options.steps):
        batch, boundaries = pack(options.tokens, step)
        tokens, targets = batch.tensor_split(ranks, 1)[rank].to(options.device)
        # Later steps repeat the first one's calls, so only that one checks that the ranks agree.
        plan = SequencePlan(len(tokens), boundaries, group=group, check=step == 0)
        with torch.autocast("cuda", torch.bfloat16, enabled=options.device == "cuda"):
            logits = parallel(tokens[None], plan)[0]
            share = F.cross_entropy(logits, targets, reduction="sum") / options.tokens
        optimizer.zero_grad()
        (share * ranks).backward()  # The ranks' gradients add up, and DDP takes their mean.
        optimizer.step()
        total = share.detach()
        dist.all_reduce(total, group=group)
        losses.append(total.item())
        if rank == 0:
            print(f"step {step}: loss {losses[-1]:.5f}", flush=True)
    return losses


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tokens", type=int, default=8192, help="in a step, over all ranks")
    parser.add_argument("--steps", type=int, default=30)
    return parser.parse_args(arguments)


def main() -> None:
    options = parse()
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # With gloo beside NCCL, plans and checks run on the hosts, and never wait for a GPU.
    dist.init_process_group("cpu:gloo,cuda:nccl" if options.device == "cuda" else "gloo")
    train(options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
