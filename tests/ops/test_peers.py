"""Values and gradients that Paddle, PyTorch, ONNX Runtime, TensorFlow and Addons computed."""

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


def load(entry):
    return tf.constant(entry["data"], entry.get("dtype", "float64"), entry["shape"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['function']}: {case['source']}")
def test_agrees_with_peer(case):
    function = partial(attrgetter(case["function"])(tf_normops), **case["kwargs"])
    inputs = [load(entry) for entry in case["inputs"]]
    if "output_gradient" in case:
        results = with_gradients(function, inputs, [load(case["output_gradient"])])
    else:
        results = [function(*inputs).numpy()]
    expected = [case["output"], *case.get("input_gradients", [])]
    for result, entry in zip(results, expected, strict=True):
        assert list(result.shape) == entry["shape"]
        np.testing.assert_allclose(result, load(entry), case["tolerance"], case["tolerance"])
