"""What a whole model gains by `fuse`, and the most that it could."""

import statistics
import time
import timeit

import keras
import tensorflow as tf

from benchmarks.common.timing import Runner
from tf_normops._runtime.nested_layers import all_layers


def leave_out_normalizations(model: keras.Model) -> None:
    """keras.layers.Normalization stays, which only prepares a model's input."""
    for layer in all_layers(model):
        if "Norm" in type(layer).__name__ and type(layer) is not keras.layers.Normalization:
            layer.call = lambda x, *_, **__: tf.identity(x)
            layer.trainable = False


def gains(runs: dict[str, Runner], seconds: float = 6, min_rounds: int = 9) -> dict[str, float]:
    """The time of the run "Keras" over each one's.

    A gain may be small beside the machine's drift, so each call is held to its neighbour.
    """
    for run in runs.values():
        run()
    rounds: list[dict[str, float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < min_rounds or time.perf_counter() < end:
        rounds.append({name: timeit.timeit(run, number=1) for name, run in runs.items()})
    return {
        name: statistics.median(times["Keras"] / times[name] for times in rounds) for name in runs
    }


def gain_and_limit(runs: dict[str, Runner]) -> str:
    """That of "fused", and in brackets that of "none"."""
    return "{fused:.2f} ({none:.2f})".format(**gains(runs))
