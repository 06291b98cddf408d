"""Normalisation and row-wise distance beside every peer and a threaded copy. Prints Markdown."""

import argparse
import re
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.common.cases import Case, all_cases
from benchmarks.common.rivals import Process, Rival, Samples, sample
from benchmarks.common.timing import THREADS, Timing, take_turns

# Ratios are to the tf.function that `fit` runs. Each peer may use its best mode.
OURS = "ours graph"
OUR_MODES = ("ours eager", OURS, "ours XLA")
PEERS = ("TF eager", "TF graph", "TF XLA", "torch", "torch.compile", "ONNX Runtime")
CONTROLS = ("copy", "ReLU")
COLUMNS = (*OUR_MODES, *PEERS, *CONTROLS)

# How far ours may be from the stock formula in float64, as a share of the result's size.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "bfloat16": 8e-3, "float16": 1e-3}
# A peer further off than this is marked, but still competes. Some sum 16-bit values in 16 bits.
PEER_TOLERANCE = 0.05


@dataclass(frozen=True)
class Result:
    case: Case
    backward: bool
    timings: dict[str, Timing]
    inaccurate: set[str]

    def fastest(self, *columns: str) -> Timing:
        ran = (self.timings[column] for column in columns if column in self.timings)
        return min(ran, key=lambda timing: timing.median)

    def speedup(self, *peers: str) -> float:
        return self.fastest(*peers).median / self.timings[OURS].median


def truth_samples(case: Case) -> Samples:
    from benchmarks.common.rivals.stock import truth  # only a rival's process loads a framework

    return [sample(array) for array in truth(case)]


def error(results: Samples, truths: Samples) -> float:
    return max(
        np.nan_to_num(np.linalg.norm(result - truth) / np.linalg.norm(truth), nan=1)
        for result, truth in zip(results, truths, strict=True)
    )


def measure(
    case: Case, backward: bool, rivals: list[Rival], truths: Samples, rounds: int
) -> Result:
    turns, inaccurate = {}, set()
    for rival in rivals:
        for column, results in rival.prepare(case, backward).items():
            turns[column] = partial(rival.turn, column)
            found = 0 if column in CONTROLS else error(results, truths if backward else truths[:1])
            if column in OUR_MODES and found > TOLERANCES[case.dtype]:
                raise AssertionError(f"{case}: {column} is off by {found:.1e}")
            if found > PEER_TOLERANCE:
                inaccurate.add(column)
    return Result(case, backward, take_turns(turns, rounds), inaccurate)


def row(result: Result) -> str:
    cells = [f"{result.case}{', with backward' if result.backward else ''}"]
    for column in COLUMNS:
        timing, mark = result.timings.get(column), "*" * (column in result.inaccurate)
        cells.append(f"{timing.median * 1e3:.2f}{mark}" if timing else "")
    cells += [f"{result.speedup(*PEERS):.2f}", f"{1 / result.speedup('ReLU'):.2f}"]
    cells.append(f"{max(result.fastest(*side).spread for side in ([OURS], PEERS)):.0%}")
    return "| " + " | ".join(cells) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression that picks cases by name")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    cases = [case for case in all_cases() if re.search(options.only, str(case))]
    if not cases or options.rounds < 2:
        parser.error("--only must match a case, and --rounds must be 2 or more")

    print(f"Milliseconds on {THREADS} threads; * marks a result that is over 5 % off.\n")
    headings = [*COLUMNS, "fastest peer / ours", "ours / ReLU", "spread"]
    print(f"| Case | {' | '.join(headings)} |\n|---|{'--:|' * len(headings)}")
    rivals = [Rival(name) for name in ("ours", "stock", "pytorch", "onnx_runtime")]
    referee = Process()
    for case in cases:
        truths = referee.call(truth_samples, case)
        for backward in (False, True):
            print(row(measure(case, backward, rivals, truths, options.rounds)), flush=True)


if __name__ == "__main__":
    main()
