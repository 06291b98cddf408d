"""Prints a Markdown table of rivals that share a process. Import it before PyTorch and faiss."""

import os
import re
import sys

import numpy as np

from benchmarks.common.timing import Runner, interleaved

# Idle OpenMP threads would spin on the cores that the next rival needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def chosen(case: str) -> bool:
    """A benchmark's argument, if it has one, is a regular expression that picks its cases."""
    return all(re.search(pattern, case) for pattern in sys.argv[1:])


class Table:
    """Our milliseconds, and each rival's time over ours."""

    def __init__(self, title: str, *rivals: str) -> None:
        self._rivals = rivals
        # Printed with the first row, since a table may have none of the chosen cases.
        self._heading = (
            f"\n{title}: our milliseconds, and each rival's time over ours.\n\n"
            f"| Case | ours | {' | '.join(rivals)} | spread |\n|---|{'--:|' * (len(rivals) + 2)}\n"
        )

    def add(self, case: str, runners: dict[str, Runner], rounds: int = 7) -> dict[str, float]:
        """Returns the seconds of each runner."""
        print(self._heading, end="")
        self._heading = ""
        timings = interleaved(runners, rounds)
        ours = timings["ours"]
        ratios = [
            f"{timings[r].median / ours.median:.2f}" if r in timings else "" for r in self._rivals
        ]
        print(
            f"| {case} | {ours.median * 1e3:.2f} | {' | '.join(ratios)} | {ours.spread:.0%} |",
            flush=True,
        )
        return {name: timing.median for name, timing in timings.items()}


def _array(result: object) -> np.ndarray:
    """PyTorch's bfloat16 has no way to NumPy but through its own `double`."""
    return np.asarray(result.double() if hasattr(result, "double") else result, float)


def check_agreement(runners: dict[str, Runner], tolerance: float) -> None:
    """Every runner's result is ours, to within this share of its size."""
    expected = _array(runners["ours"]())
    for name, runner in runners.items():
        error = np.linalg.norm(_array(runner()) - expected) / np.linalg.norm(expected)
        if not error <= tolerance:
            raise AssertionError(f"{name} differs from ours by {error:.1e}")
