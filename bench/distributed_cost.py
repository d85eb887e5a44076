"""Times the steps of sequence parallelism on one GPU, and prints a model of its cost on many.

    python bench/distributed_cost.py --network 40 --network-latency 25

The kernels are measured, as medians of CUDA-graph replays on rotating inputs. The links are not:
their figures are this script's options. docs/distributed.md explains the model.
"""

import argparse
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from deltakern.cli.bench.timing import graph_time
from deltakern.distributed._delta_rule import summarise, summarise_backwards
from deltakern.distributed._scan import compose
from deltakern.torch import delta_rule

HEADS, SIZE, CHANNELS, HALO = 32, 128, 8192, 3
STATE_BYTES = 4 * HEADS * SIZE * SIZE
SHARDS = (("GDN", 2048), ("GDN", 8192), ("GDN", 32768), ("KDA", 8192))  # Tokens on each GPU.
GPUS = (8, 16, 32, 64, 128, 256, 512)
OPTIONS: dict[str, Any] = {"normalize_qk": True}


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def measure(step: Callable[[Any], object], inputs: Sequence[Any]) -> float:
    """Microseconds."""
    return 1e6 * graph_time([functools.partial(step, x) for x in inputs], len(inputs), 0.02)


def both_passes(op: Callable[..., Any], inputs: dict[str, Any], gradient: Tensor) -> object:
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items() if x is not None}
    return torch.autograd.grad(op(**leaves)[0], [*leaves.values()], gradient)


def time_rule(kind: str, tokens: int) -> tuple[float, float, float]:
    """Both passes on one GPU, the summary, and the backward summary."""
    keys, values = (1, tokens, 16 if kind == "GDN" else HEADS, SIZE), (1, tokens, HEADS, SIZE)

    def make() -> dict[str, Any]:
        raw = normal(*values[: 3 if kind == "GDN" else 4], dtype=torch.float32)
        gates = {"g": -0.1 * torch.nn.functional.softplus(raw), "write": None}
        gates["beta"] = normal(*values[:3]).sigmoid()
        return {"q": normal(*keys), "k": normal(*keys), "v": normal(*values), **gates}

    inputs = [make() for _ in range(max(2, 16384 // tokens))]
    state = {"initial_state": normal(1, HEADS, SIZE, SIZE, dtype=torch.float32)}
    rule, gradient = functools.partial(delta_rule, **OPTIONS), normal(*values)
    return (
        measure(lambda x: both_passes(rule, x | state, gradient), inputs),
        measure(lambda x: summarise(x, OPTIONS), inputs),
        measure(lambda x: summarise_backwards(x, OPTIONS, gradient), inputs),
    )


def transfer(size: int, gpus: int, links: argparse.Namespace) -> float:
    """Past one node, some pair of every round crosses the network, and sets the pace."""
    if gpus <= links.node:
        return float(links.nvlink_latency + size / links.nvlink / 1e3)
    return float(links.network_latency + size / links.network / 1e3)


def exchanges(gpus: int, links: argparse.Namespace, combine: float) -> list[float]:
    """One direction by a log-step scan, and the transfers alone of an all-gather and a relay."""
    rounds = (gpus - 1).bit_length()
    # The first round and the last combine once, and the last sends a state alone.
    scan = (rounds - 1) * (transfer(2 * STATE_BYTES, gpus, links) + 2 * combine)
    scan += transfer(STATE_BYTES, gpus, links)
    # At best, a node's network cards together keep up with NVLink.
    gather = transfer(0, gpus, links) + (gpus - 1) * 2 * STATE_BYTES / links.nvlink / 1e3
    nodes = -(-gpus // links.node)
    relay = (gpus - nodes) * transfer(STATE_BYTES, 1, links)
    relay += (nodes - 1) * transfer(STATE_BYTES, gpus, links)
    return [scan, gather, relay]


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{x:.0f}" if isinstance(x, float) else str(x) for x in cells), "|")


def print_model(
    times: Mapping[str, Sequence[float]], combine: float, links: argparse.Namespace
) -> None:
    print("Modelled: one direction's exchange; then both passes, and the speed-up over one GPU")
    print_row("GPUs", "Scan", "All-gather", "Relay", "Halo", *times)
    for gpus in GPUS:
        ways = exchanges(gpus, links, combine)
        totals = [(sum(row) + 2 * ways[0], row[0]) for row in times.values()]
        cells = [f"{total:.0f} ({gpus * alone / total:.1f}x)" for total, alone in totals]
        print_row(gpus, *ways, transfer(4 * CHANNELS * HALO, gpus, links), *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--node", type=int, default=8, help="GPUs in a node")
    parser.add_argument("--nvlink", type=float, default=300, help="GB/s each way, in a node")
    parser.add_argument("--nvlink-latency", type=float, default=10, help="in microseconds")
    parser.add_argument("--network", type=float, default=40, help="GB/s each way, for each GPU")
    parser.add_argument("--network-latency", type=float, default=25, help="in microseconds")
    links = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("expected a CUDA device, got none")

    print(f"Measured on one {torch.cuda.get_device_name()}, in microseconds")
    print_row("Shard", "Forward plus backward", "Summary", "Backward summary")
    times = {f"{kind} {tokens}": time_rule(kind, tokens) for kind, tokens in SHARDS}
    for name, row in times.items():
        print_row(name, *row)
    summaries = normal(4, 2, 1, HEADS, SIZE, 2 * SIZE, dtype=torch.float32).unbind()
    combine = measure(lambda pair: compose(*pair), summaries)
    print(f"Combining two summaries: {combine:.0f}\n")
    print_model(times, combine, links)


if __name__ == "__main__":
    main()
