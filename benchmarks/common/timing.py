"""Times rivals against each other on a noisy machine.

glibc returns large blocks to the system, so each call that makes one pays for page faults. To time
without those, set MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=68719476736 MALLOC_ARENA_MAX=1.
"""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

THREADS = len(os.sched_getaffinity(0))

Runner = Callable[[], object]
Turn = Callable[[], float]  # runs a rival for a moment, and returns the seconds of one call


@dataclass(frozen=True)
class Timing:
    """Seconds for one call."""

    median: float
    spread: float  # the interquartile range over the rounds, as a share of the median


def wait_until_idle() -> None:
    """Pools spin after their work, ONNX Runtime's for 60 ms, taking a core from the next rival."""
    for _ in range(500):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.002:
            return
    raise RuntimeError("a thread is still spinning after 5 s; is OMP_WAIT_POLICY set to active?")


def turn(runner: Runner, seconds: float = 0.05) -> float:
    """The median call of a short turn.

    The first call only warms the caches that the rival before has cooled, unless it is too long for
    that to matter.
    """

    def once() -> float:
        start = time.perf_counter()
        runner()
        return time.perf_counter() - start

    calls = [once()]
    if calls[0] < 0.1:
        end, calls = time.perf_counter() + seconds, [once()]
        while time.perf_counter() < end:
            calls.append(once())
    wait_until_idle()
    return statistics.median(calls)


def take_turns(turns: dict[str, Turn], rounds: int) -> dict[str, Timing]:
    """Gives each rival a turn in every round, so that drift hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(rounds):
        for name, one_turn in turns.items():
            samples[name].append(one_turn())
    timings = {}
    for name, seconds in samples.items():
        low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
        timings[name] = Timing(median, (high - low) / median)
    return timings


def interleaved(runners: dict[str, Runner], rounds: int) -> dict[str, Timing]:
    """The same for rivals in this process, after a call of each that may trace or compile."""
    for runner in runners.values():
        runner()
    wait_until_idle()
    return take_turns({name: lambda r=runner: turn(r) for name, runner in runners.items()}, rounds)
