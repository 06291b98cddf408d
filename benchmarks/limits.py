"""The cost of a call, peak memory, the next op, growth with size, and a second thread's gain."""

import ctypes
import sys
from collections.abc import Callable
from functools import partial

import tensorflow as tf

import tf_normops
from benchmarks.cases import CROSS_CHANNEL_NORM, DISTANCE, L2_NORMALIZE, Case
from benchmarks.rivals import Process, Rival, ours, stock
from benchmarks.steps import MEMORY_SHOWS, peak_growth
from benchmarks.table import Table
from benchmarks.timing import interleaved, take_turns

ROUNDS = 15
HEAPS = ("default", "kept")


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")


def call_cost() -> None:
    x = tf.random.normal((32, 128))
    functions = {
        "stock": partial(tf.math.l2_normalize, axis=-1),
        "ours": tf_normops.l2_normalize,
        "least": tf.negative,
    }

    def recorded(function: Callable[[tf.Tensor], tf.Tensor], calls: int) -> None:
        with tf.GradientTape() as tape:
            tape.watch(x)
            for _ in range(calls):
                function(x)

    # From a function to a runner, and how many calls that makes.
    ways = {
        "eager": (lambda f: partial(f, x), 1),
        "one of 20 under a tape": (lambda f: partial(recorded, f, 20), 20),
        "under a tape of its own": (lambda f: partial(recorded, f, 1), 1),
        "with its gradient": (lambda f: partial(stock.step(f, True), x, x), 1),
        "in a tf.function": (lambda f: partial(tf.function(lambda x: f(x)), x), 1),
    }
    columns = "tf.math.l2_normalize", "ours", "tf.negative", "stock / ours", "spread"
    heading("One call on 32x128, in microseconds.", "Call", *columns)
    for way, (runner, calls) in ways.items():
        timings = interleaved({name: runner(f) for name, f in functions.items()}, ROUNDS)
        cells = " | ".join(f"{timing.median / calls * 1e6:.0f}" for timing in timings.values())
        ratio = timings["stock"].median / timings["ours"].median
        print(f"| {way} | {cells} | {ratio:.1f} | {timings['ours'].spread:.0%} |", flush=True)


def memory(case: Case, use_ours: bool = True) -> tuple[int, int]:
    """The peak bytes that a forward and backward pass adds, and those of its results."""
    run = partial(
        tf.function(stock.step(ours.function(case) if use_ours else stock.formula(case), True)),
        *stock.tensors(case),
    )
    grown, results = peak_growth(run)
    return grown, sum(result.shape.num_elements() * result.dtype.size for result in results)


def peak_memory() -> None:
    title = (
        "Peak memory with backward, beyond the output and the gradients, as a share of an input."
    )
    heading(title, "Case", "ours", "TF graph")
    for case in [
        Case(L2_NORMALIZE, (32768, 768), -1, "float32"),
        Case(L2_NORMALIZE, (2**24, 3), -1, "bfloat16"),
        Case(L2_NORMALIZE, (1, 2**25), -1, "float16"),
        Case(CROSS_CHANNEL_NORM, (32, 38, 38, 512), -1, "float32"),
        Case(CROSS_CHANNEL_NORM, (1, 512, 256, 256), 1, "bfloat16"),
        Case(CROSS_CHANNEL_NORM, (1, 32768, 1024), 1, "bfloat16"),
        Case(CROSS_CHANNEL_NORM, (16, 2**21), -1, "bfloat16"),
        Case(DISTANCE, (32768, 768), -1, "float32"),
    ]:
        found = [memory(case, use_ours) for use_ours in (True, False)]
        shares = [f"{(peak - results) / case.bytes:.1%}" for peak, results in found]
        print(f"| {case} | {' | '.join(shares)} |", flush=True)


def with_a_reader() -> None:
    """An op that stores past the cache is fast alone, and makes the next op fetch its output."""
    table = Table("l2_normalize and then a matmul that reads it", "ReLU", "stock")
    weights = tf.random.normal((512, 16))
    functions = {
        "ours": tf_normops.l2_normalize,
        "ReLU": tf.nn.relu,
        "stock": partial(tf.math.l2_normalize, axis=-1),
    }
    for mebibytes in (4, 7.9, 8, 16, 23.9, 24, 48):
        x = tf.random.normal((int(mebibytes * 512), 512))
        steps = {
            name: tf.function(lambda x, f=f: tf.matmul(f(x), weights))
            for name, f in functions.items()
        }
        table.add(
            f"{mebibytes} MiB", {name: partial(step, x) for name, step in steps.items()}, ROUNDS
        )


def keep_heap() -> None:
    """Has glibc keep what is freed, so that an output takes no page faults after the first call."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    for option, value in [(trim_threshold, -1), (mmap_max, 0), (arena_max, 1)]:
        ctypes.CDLL(None).mallopt(option, value)


def new_rival(heap: str) -> Rival:
    rival = Rival("ours")
    if heap == "kept":
        rival.call(keep_heap)
    return rival


def ratios_of_growth(cases: list[Case]) -> list[float]:
    runners = {}
    for size, case in enumerate(cases):
        arguments = stock.tensors(case)
        step = tf.function(stock.step(ours.function(case), True))
        runners[f"ours{size}"] = partial(step, *arguments)
        runners[f"copy{size}"] = partial(ours.copy, arguments[1])
    timings = interleaved(runners, 7)
    return [timings[f"{n}1"].median / timings[f"{n}0"].median for n in ("ours", "copy")]


def growth() -> None:
    title = "With backward at ten times the size, in multiples of the smaller case."
    heading(title, "Smaller case", "heap", "time", "time of the copy")
    for heap in HEAPS:
        rival = new_rival(heap)
        for op, shape, axis, grown_axis in [
            (L2_NORMALIZE, (24576, 768), -1, 0),
            (L2_NORMALIZE, (1, 2**24), -1, 1),
            (CROSS_CHANNEL_NORM, (24, 512, 38, 38), 1, 0),
            (DISTANCE, (24576, 768), -1, 0),
        ]:
            larger = tuple(size * 10 if i == grown_axis else size for i, size in enumerate(shape))
            cases = [Case(op, item, axis, "float32") for item in (shape, larger)]
            cells = " | ".join(f"{ratio:.1f}" for ratio in rival.call(ratios_of_growth, cases))
            print(f"| {cases[0]} | {heap} | {cells} |", flush=True)


def use_threads(count: int) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(count)
    # Or the forward and the backward op would run side by side.
    tf.config.threading.set_inter_op_parallelism_threads(1)


def second_thread(heap: str) -> None:
    rivals = {count: new_rival(heap) for count in (1, 2)}
    for count, rival in rivals.items():
        rival.call(use_threads, count)
    for case in [
        Case(L2_NORMALIZE, (1, 2**22), -1, "float32"),
        Case(CROSS_CHANNEL_NORM, (1, 512, 38, 38), 1, "float32"),
        Case(CROSS_CHANNEL_NORM, (1, 512, 100, 100), 1, "float32"),
    ]:
        gains = []
        for backward, column in [(False, "ours eager"), (True, "ours graph"), (False, "copy")]:
            for rival in rivals.values():
                rival.prepare(case, backward)
            timings = take_turns({n: partial(r.turn, column) for n, r in rivals.items()}, ROUNDS)
            gains.append(f"{timings[1].median / timings[2].median:.2f}")
        print(f"| {case} | {heap} | {' | '.join(gains)} |", flush=True)


def main() -> None:
    if MEMORY_SHOWS:
        Process().call(peak_memory)
    if sys.argv[1:] == ["memory"]:
        return
    for measure in (call_cost, with_a_reader):
        Process().call(measure)  # each on a fresh heap
    growth()
    title = "Speed on two threads over that on one."
    heading(title, "Case", "heap", "forward", "with backward", "copy")
    for heap in HEAPS:
        second_thread(heap)


if __name__ == "__main__":
    main()
