"""Timing several contenders in turn. Each is a list of calls, one per batch, and a sample is whole passes over it."""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Calls = Sequence[Callable[[], Any]]
Sampler = Callable[[], float]
"""Takes one sample, in seconds per call."""

_SAMPLE_SECONDS = 0.002  # Long enough that reading the clock and changing contender do not show.
_LEAST_ROUNDS = 3
_HOPELESS = 3  # A contender this many times slower than the runner-up stops after the least rounds.


def medians(samplers: Mapping[str, Sampler], seconds: float) -> dict[str, float]:
    """Sample in rounds for about `seconds`, each in a new order, since a contender leaves its mark on the caches."""
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    running, rounds, deadline = list(samplers), 0, time.perf_counter() + seconds
    shuffler = random.Random(0)
    gc.disable()
    try:
        while rounds < _LEAST_ROUNDS or time.perf_counter() < deadline:
            for name in running:
                samples[name].append(samplers[name]())
            rounds += 1
            shuffler.shuffle(running)
            if rounds == _LEAST_ROUNDS:
                limit = _HOPELESS * sorted(map(min, samples.values()))[:3][-1]
                running = [name for name in running if min(samples[name]) <= limit]
    finally:
        gc.enable()
    return {name: statistics.median(values) for name, values in samples.items()}


def plain_sampler(calls: Calls, device: torch.device) -> Sampler:
    """Wall time, which on a GPU is the longer of the host's time and the device's."""
    on_gpu = device.type == "cuda"
    repeated = list(calls)

    def sample() -> float:
        calls[-1]()  # So that the allocator is in this contender's steady state, not the last one's.
        if on_gpu:
            _flush_cache(device)
            torch.cuda.synchronize(device)
        start = time.perf_counter()
        for call in repeated:
            call()
        if on_gpu:
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / len(repeated)

    once = sample() * len(calls)  # Also the warm-up.
    if not on_gpu and once < 10 * _SAMPLE_SECONDS:
        repeated *= math.ceil(_SAMPLE_SECONDS / (sample() * len(calls)))
    return sample


def graph_sampler(calls: Calls, device: torch.device) -> Sampler | None:
    """Device time of a replayed CUDA graph, or None for calls that wait for the device and so cannot be captured."""
    stream, graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    torch.cuda.synchronize(device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            calls[0]()
    except RuntimeError:
        return None
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, stream=stream):
        for call in calls:
            call()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def sample() -> float:
        _flush_cache(device)  # It also keeps the device busy while the host launches the graph.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / len(calls)

    sample()
    return sample


def _flush_cache(device: torch.device) -> None:
    """A pass reads each batch once, so after this every input comes from memory. Reading leaves no dirty lines."""
    torch.empty(torch.cuda.get_device_properties(device).L2_cache_size, device=device).sum()
