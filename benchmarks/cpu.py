"""Ours beside stock TensorFlow and a threaded copy. Prints Markdown."""

import argparse
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import tensorflow as tf

import tf_normops
from benchmarks.cases import OPS, Case, all_cases
from benchmarks.timing import Runner, Timing, interleaved

Step = Callable[..., list[tf.Tensor]]

# How far ours may be from the stock formula in float64, as a share of the result's size.
TOLERANCES = {"float32": 1e-5, "bfloat16": 8e-3, "float16": 1e-3}
# A peer further off than this is marked. Stock TensorFlow sums 16-bit values in 16 bits.
PEER_TOLERANCE = 0.05


@dataclass(frozen=True)
class Result:
    case: Case
    backward: bool
    timings: dict[str, Timing]
    inaccurate: set[str]

    def ratio(self, peer: str, ours: str = "ours") -> float:
        return self.timings[peer].median / self.timings[ours].median


def step(function: Callable[..., tf.Tensor], backward: bool) -> Step:
    def run(output_gradient: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        if not backward:
            return [function(*inputs)]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = function(*inputs)
        return [output, *tape.gradient(output, inputs, output_gradient)]

    return run


def error(results: list[tf.Tensor], truths: list[tf.Tensor]) -> float:
    return max(
        float(np.nan_to_num(tf.norm(tf.cast(result, tf.float64) - truth) / tf.norm(truth), nan=1))
        for result, truth in zip(results, truths, strict=True)
    )


def measure(case: Case, backward: bool, rounds: int) -> Result:
    inputs = case.inputs()
    arguments = [case.output_gradient(), *inputs]
    ours, stock = step(case.ours(), backward), step(case.stock(), backward)
    steps = {
        "ours": tf.function(ours),
        "ours eager": ours,
        "ours XLA": tf.function(ours, jit_compile=True),
        "eager": stock,
        "graph": tf.function(stock),
        "XLA": tf.function(stock, jit_compile=True),
    }
    runners: dict[str, Runner] = {name: partial(run, *arguments) for name, run in steps.items()}

    truths = stock(*(tf.cast(argument, tf.float64) for argument in arguments))
    errors = {name: error(run(*arguments), truths) for name, run in steps.items()}
    for name, found in errors.items():
        if name.startswith("ours") and not found <= TOLERANCES[case.dtype]:
            raise AssertionError(f"{case}: {name} is off by {found:.1e}")
    del truths

    runners["copy"] = lambda: tf.raw_ops.Snapshot(input=inputs[0])
    inaccurate = {name for name, found in errors.items() if found > PEER_TOLERANCE}
    return Result(case, backward, interleaved(runners, rounds), inaccurate)


def row(result: Result) -> str:
    cells = [f"{result.case}{', with backward' if result.backward else ''}"]
    for name, timing in result.timings.items():
        cells.append(f"{timing.median * 1e3:.2f}{'*' if name in result.inaccurate else ''}")
    cells += [f"{result.ratio(peer):.2f}" for peer in ("graph", "XLA")]
    cells.append(f"{max(result.timings[name].spread for name in ('ours', 'XLA')):.0%}")
    return "| " + " | ".join(cells) + " |"


def summarize(results: list[Result]) -> None:
    """Each ratio's geometric mean over the cases, and its least value."""
    ratios = [("graph", "ours"), ("XLA", "ours"), ("XLA", "ours XLA"), ("eager", "ours eager")]
    print("\n| Op | Pass | " + " | ".join(f"{peer} / {ours}" for peer, ours in ratios) + " |")
    print("|---|---|" + "--:|" * len(ratios))
    for op in OPS:
        for backward in (False, True):
            if chosen := [r for r in results if r.case.op == op and r.backward == backward]:
                columns = [[result.ratio(*pair) for result in chosen] for pair in ratios]
                cells = [f"{statistics.geometric_mean(c):.1f} ({min(c):.2f})" for c in columns]
                name = "with backward" if backward else "forward"
                print(f"| {op} | {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression that picks cases by name")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    cases = [case for case in all_cases() if re.search(options.only, str(case))]
    if not cases or options.rounds < 2:
        parser.error("--only must match a case, and --rounds must be 2 or more")

    print(f"{tf_normops.build_info()}\n\nMilliseconds; * marks a result that is over 5 % off.\n")
    results: list[Result] = []
    for case in cases:
        for backward in (False, True):
            results.append(measure(case, backward, options.rounds))
            if len(results) == 1:
                columns = [*results[0].timings, "graph / ours", "XLA / ours", "spread"]
                print("| Case | " + " | ".join(columns) + " |\n|---|" + "--:|" * len(columns))
            print(row(results[-1]), flush=True)
    summarize(results)


if __name__ == "__main__":
    main()
