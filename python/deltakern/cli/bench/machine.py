"""Names the hardware and measures what it can do, which gives each row its floor."""

import contextlib
import platform
import timeit
from collections.abc import Callable
from pathlib import Path

import torch

from deltakern.cli.bench.results import Machine
from deltakern.cli.bench.timing import graph_time


def measure_machine(device: str, pinned: bool) -> Machine:
    """Takes about a second."""
    if device == "cuda":
        return Machine(device, torch.cuda.get_device_name(), _cuda_bandwidth(), host=_cpu_name())
    return Machine(
        device, _cpu_name(), _cpu_bandwidth(), _cpu_flops(), torch.get_num_threads(), pinned
    )


def _cpu_name() -> str:
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines():
            if line.startswith("model name"):
                name = line.partition(":")[2].strip()
                break
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def _cuda_bandwidth() -> float:
    source = torch.empty(1 << 28, device="cuda")
    source.normal_(generator=torch.Generator("cuda").manual_seed(0))
    target = torch.empty_like(source)
    # Which of the copy engine and a kernel is faster depends on the card.
    copies = (lambda: target.copy_(source), lambda: torch.neg(source, out=target))
    return 2 * source.nbytes / min(graph_time([copy], 2, 0.02) for copy in copies)


def _best_time(*calls: Callable[[], object]) -> float:
    return min(min(timeit.repeat(call, number=1, repeat=6)) for call in calls)


def _cpu_bandwidth() -> float:
    source = torch.ones(1 << 26)
    target = torch.empty_like(source)
    # A pass in place is often the faster, as it fetches no line just to overwrite it.
    return 2 * source.nbytes / _best_time(lambda: target.copy_(source), source.neg_)


def _cpu_flops() -> float:
    size = 1024
    a = torch.rand(size, size, generator=torch.Generator().manual_seed(0))
    product = torch.empty_like(a)
    products: list[Callable[[], object]] = [lambda: torch.mm(a, a, out=product)]
    if torch.backends.mkldnn.is_available():  # MKL leaves some AMD processors half idle.
        blocked = a.to_mkldnn()
        products.append(lambda: torch.nn.functional.linear(blocked, blocked))
    return 2 * size**3 / _best_time(*products)
