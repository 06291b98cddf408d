"""Values and gradients that other libraries computed. Each case names its source."""

import json
from functools import partial
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from harness import with_gradients

import tf_normops

CASES = json.loads(Path(__file__).with_name("peer_cases.json").read_text())
EMBEDDING_CASES = json.loads(Path(__file__).with_name("embedding_cases.json").read_text())


def load(entry):
    return tf.constant(entry["data"], entry.get("dtype", "float64"), entry["shape"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['function']}: {case['source']}")
def test_agrees_with_peer(case):
    def function(x, *others):
        options = dict(case["kwargs"])
        groups = (
            [options.pop("groups")] if "groups" in options else []
        )  # which precedes the weights
        return attrgetter(case["function"])(tf_normops)(x, *groups, *others, **options)

    inputs = [load(entry) for entry in case["inputs"]]
    if "output_gradient" in case:
        results = with_gradients(function, inputs, [load(case["output_gradient"])])
    else:
        results = [function(*inputs).numpy()]
    expected = [case["output"], *case.get("input_gradients", [])]
    for result, entry in zip(results, expected, strict=True):
        assert list(result.shape) == entry["shape"]
        np.testing.assert_allclose(result, load(entry), case["tolerance"], case["tolerance"])


@pytest.mark.parametrize("case", EMBEDDING_CASES, ids=lambda case: case["source"])
def test_losses_and_scores_agree_with_peer(case, form):
    function = partial(attrgetter(case["function"])(tf_normops), **case["kwargs"])
    inputs, tolerances = [load(entry) for entry in case["inputs"]], [case["tolerance"]] * 2
    if "scores" in case:
        assert function(*inputs) == pytest.approx(case["scores"], *tolerances)
        return
    labels = [item for item in inputs if item.dtype.is_integer]
    results = with_gradients(
        lambda *floats: tf.reduce_mean(function(*labels, *floats)), inputs[len(labels) :], None
    )
    for result, expected in zip(
        results, [case["mean"], *map(load, case["gradients"])], strict=True
    ):
        np.testing.assert_allclose(result, expected, *tolerances)
