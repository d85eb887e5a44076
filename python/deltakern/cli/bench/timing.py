"""Clocks. Each takes the calls of one rotation, and gives the median seconds of a single call."""

import contextlib
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

Rotation = Sequence[Callable[[], Any]]

MIN_SAMPLES = 5
_MAX_SAMPLES = 200

_NAP_SECONDS = 0.02  # Several scheduler ticks, by which other threads' CPU time is counted.
_MAX_NAPS = 25  # Threads can be told to spin for ever.


def _settle() -> None:
    """Waits for idle OpenMP and ONNX Runtime threads to stop spinning on the contenders' cores."""
    for _ in range(_MAX_NAPS):
        start = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - start < _NAP_SECONDS / 20:
            return


def _wall_time(calls: Rotation) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    return time.perf_counter() - start


def _cycled(calls: Rotation, at_least: int) -> Rotation:
    return [*calls] * max(1, -(-at_least // len(calls)))


def interleaved_times(rotations: Sequence[Rotation], seconds: float) -> list[float]:
    """Times CPU contenders in turns, so that the machine's noise falls on all alike."""

    def time_per_call(calls: Rotation) -> float:
        if len(rotations) > 1:
            _settle()
        if len(calls) > 1:
            # Short calls would show the cores waking, and the last contender's data in the cache.
            _wall_time(calls)
        return _wall_time(calls) / len(calls)

    # A sample lasts 10 ms or more, which hides the cost of waking the threads.
    batches = [_cycled(calls, int(0.01 / time_per_call(calls))) for calls in rotations]
    samples: list[list[float]] = [[] for _ in batches]
    deadline = time.perf_counter() + seconds * len(batches)
    for turn in range(_MAX_SAMPLES):
        if turn >= MIN_SAMPLES and time.perf_counter() > deadline:
            break
        for batch, times in zip(batches, samples, strict=True):
            times.append(time_per_call(batch))
    return [statistics.median(times) for times in samples]


def eager_time(calls: Rotation, seconds: float) -> float:
    """Wall time of GPU calls issued back to back: the slower of host and device sets the pace."""

    def timed(batch: Rotation) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        _wall_time(batch)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / len(batch)

    count = max(1, int(seconds / MIN_SAMPLES / timed(calls[:8])))
    stream = itertools.cycle(calls)
    return statistics.median(
        timed(list(itertools.islice(stream, count))) for _ in range(MIN_SAMPLES)
    )


def graph_time(calls: Rotation, launches: int, seconds: float) -> float:
    """Device time in replays of one CUDA graph that holds at least `launches` calls."""
    batch = _cycled(calls, launches)
    graph = _capture(batch, len(calls))
    first = min(_replay(graph, 2))
    count = min(max(int(seconds / first), MIN_SAMPLES), _MAX_SAMPLES)
    return statistics.median(_replay(graph, count)) / len(batch)


def _capture(batch: Rotation, rotation: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        batch[0]()  # Libraries set up each stream on first use, which a capture forbids.
        _refuse_synchronising(batch[-1])
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # The graph's pool cannot borrow cached memory.
        # A freed output would be reused by the next call, and so never leave L2.
        outputs: list[Any] = [None] * rotation
        graph.capture_begin(pool=pool)
        try:
            for i, call in enumerate(batch):
                outputs[i % rotation] = None
                outputs[i % rotation] = call()
            graph.capture_end()
        except Exception:
            _abandon(graph, pool)
            raise
    return graph


def _refuse_synchronising(call: Callable[[], Any]) -> None:
    """Raises for the commonest reason that a capture breaks, while nothing needs cleaning up."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that this mode misses some cases.
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")


def _abandon(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """Leaves the stream and the allocator usable after a call broke the capture."""
    try:
        graph.capture_end()
    except RuntimeError:
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)


def _replay(graph: torch.cuda.CUDAGraph, count: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for event in events:
        graph.replay()  # The first is untimed: it keeps the device busy while the host gets ahead.
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(events)]
