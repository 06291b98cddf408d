"""Times rivals against each other on a noisy machine."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

Runner = Callable[[], object]


@dataclass(frozen=True)
class Timing:
    """Seconds for one call."""

    median: float
    spread: float  # the interquartile range over the rounds, as a share of the median


def _time(runner: Runner, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        runner()
    return (time.perf_counter() - start) / calls


def interleaved(runners: dict[str, Runner], rounds: int, turn: float = 0.02) -> dict[str, Timing]:
    """Gives each runner a turn of about `turn` seconds in every round, so drift hits all alike.

    A turn opens with an untimed call, which warms the caches that the rival before it cooled,
    unless a call is too long for that to matter.
    """
    once = {name: min(_time(runner, 1), _time(runner, 1)) for name, runner in runners.items()}
    samples: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            if once[name] < 0.1:
                runner()
            samples[name].append(_time(runner, max(1, round(turn / once[name]))))
    timings = {}
    for name, seconds in samples.items():
        low, median, high = statistics.quantiles(seconds, n=4)
        timings[name] = Timing(median, (high - low) / median)
    return timings
