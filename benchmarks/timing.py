"""How calls are timed. A timer runs one round and returns its samples, in milliseconds."""

import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import TypeVar

import torch

from sdpa_ext._measure import milliseconds, synchronize

Call = Callable[[], object]
Scope = Callable[[], AbstractContextManager[object]]
Timer = Callable[[], list[float]]
Key = TypeVar("Key", bound=Hashable)

ROUNDS = 3
SAMPLES_PER_ROUND = 7
PAUSE_SECONDS = 0.02  # Lets the clocks recover, so that no contender pays for another's heat.
SUSTAINED_MILLISECONDS = 1400
EAGER_SAMPLE_MILLISECONDS = 2  # Of calls in a row, as in a model, so that the host may run ahead.
CALLS_PER_HOST_SAMPLE = 50  # Few enough that the launch queue never fills.


def median_times(timers: Mapping[Key, Timer], rounds: int = ROUNDS) -> dict[Key, float]:
    """Interleaves the timers' rounds, and returns each one's median."""
    samples: dict[Key, list[float]] = {key: [] for key in timers}
    for _ in range(rounds):
        for key, timer in timers.items():
            samples[key] += timer()
    return {key: statistics.median(values) for key, values in samples.items()}


def _then_pause(timer: Timer) -> Timer:
    def run_round() -> list[float]:
        samples = timer()
        time.sleep(PAUSE_SECONDS)
        return samples

    return run_round


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@cache
def _larger_than_l2() -> torch.Tensor:
    return torch.empty(256 << 18, dtype=torch.int32, device="cuda")


def _capture(call: Call) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        call()
        torch.cuda.synchronize()
        # Not `torch.cuda.graph`, which empties the allocator's cache on every capture.
        graph.capture_begin()
        try:
            call()
        finally:
            graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()
    return graph


def graph_timer(call: Call) -> Timer:
    """Captures `call` now. The timer replays it between events, from a flushed L2 cache."""
    graph = _capture(call)

    def run_round(_holds_the_inputs: Call = call) -> list[float]:
        starts, ends = (
            [torch.cuda.Event(enable_timing=True) for _ in range(SAMPLES_PER_ROUND)]
            for _ in range(2)
        )
        for start, end in zip(starts, ends, strict=True):
            _larger_than_l2().zero_()
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in zip(starts, ends, strict=True)]

    return _then_pause(run_round)


def sustained_timer(call: Call) -> Timer:
    """Replays back to back, until power limits the clocks. Only the second half counts."""
    graph, device = _capture(call), torch.device("cuda")
    replays = math.ceil(SUSTAINED_MILLISECONDS / 2 / milliseconds(graph.replay, device, 3))

    def run_round(_holds_the_inputs: Call = call) -> list[float]:
        milliseconds(graph.replay, device, replays)
        return [milliseconds(graph.replay, device, replays)]

    return _then_pause(run_round)


def wall_timer(call: Call, scope: Scope, device: torch.device, samples: int) -> Timer:
    """Times eager calls until the device has finished."""

    def run_round() -> list[float]:
        with scope():
            return [milliseconds(call, device) for _ in range(samples)]

    return _then_pause(run_round)


def eager_timer(call: Call, scope: Scope, device: torch.device) -> Timer:
    """Times calls in a row, after a few that warm the host's caches.

    A model wakes autograd's thread once for its whole backward, and not for each attention call.
    So that noisy wait is left out, by running the backward on this thread.
    """
    single_threaded = partial(torch.autograd.set_multithreading_enabled, False)
    with single_threaded():
        fastest = min(milliseconds(call, device) for _ in range(2))
    repeats = max(math.ceil(EAGER_SAMPLE_MILLISECONDS / fastest), 3)

    def run_round() -> list[float]:
        with scope(), single_threaded():
            milliseconds(call, device, repeats // 3)
            return [milliseconds(call, device, repeats)]

    return run_round


def host_timer(call: Call, scope: Scope, device: torch.device) -> Timer:
    """Times eager calls until they return, which is before the device has finished."""

    def sample() -> float:
        synchronize(device)
        return milliseconds(call, torch.device("cpu"), CALLS_PER_HOST_SAMPLE)

    def run_round() -> list[float]:
        with scope():
            return [sample() for _ in range(SAMPLES_PER_ROUND)]

    return _then_pause(run_round)


def rounds_for(clock: str, rounds: int) -> int:
    """The host's noise comes in bursts, so eager calls take many short turns."""
    return {"sustained": 1, "eager": 3 * rounds}.get(clock, rounds)


def timer_for(clock: str, call: Call, scope: Scope, device: torch.device) -> Timer:
    """`clock` is one of a Case's. Call this within the scope, since a graph is captured now."""
    if clock == "host":
        return host_timer(call, scope, device)
    if device.type == "cpu":
        return wall_timer(call, scope, device, samples=3)
    if clock == "eager":
        return eager_timer(call, scope, device)
    return sustained_timer(call) if clock == "sustained" else graph_timer(call)


def kernel_microseconds(call: Call) -> dict[str, float]:
    """The GPU kernels that one call launches, and the time in each."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    kernels: dict[str, float] = {}
    for event in profile.events() or ():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            kernels[event.name] = kernels.get(event.name, 0.0) + event.device_time_total
    return kernels
