"""Bad input gets an error that names the cause, from Python and straight from the raw ops."""

import numpy as np
import pytest
import tensorflow as tf

from tf_normops import (
    cosine_similarity,
    cross_channel_norm,
    l2_distance,
    l2_normalize,
    nearest_neighbors,
    pairwise_distance,
    squared_l2_distance,
)
from tf_normops._runtime.library import ops

X = tf.ones((2, 3))


def ones(*shape, dtype=tf.float32):
    return tf.ones(shape, dtype)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: l2_normalize([3, 4]), TypeError, "l2_normalize: x has dtype int32, but must be"),
        (lambda: l2_normalize(["a"]), TypeError, "x has dtype string"),
        (lambda: l2_normalize(X, 2), ValueError, r"axis is 2, but .*\(2, 3\).* in \[-2, 2\)"),
        (lambda: l2_normalize(X, [0, -3]), ValueError, "axis is -3"),
        (lambda: l2_normalize(1.0), ValueError, "axis is -1, but .* no axis"),
        (lambda: l2_normalize(X, [1, -1]), ValueError, r"axis is \[1, -1\], but .* twice"),
        (lambda: l2_normalize(X, 1.0), TypeError, "axis is 1.0, but must be an int"),
        (lambda: l2_normalize(X, True), TypeError, "axis is True"),
        (lambda: l2_normalize(X, ""), TypeError, "axis is ''"),
        (lambda: l2_normalize(X, [[0]]), TypeError, r"axis is \[\[0\]\]"),
        (lambda: l2_normalize(X, 1, -1.0), ValueError, "epsilon is -1.0"),
        (lambda: l2_normalize(ones(2, dtype=tf.int32)), TypeError, "x has dtype int32"),
        (lambda: l2_normalize(X, 1, -1), ValueError, "epsilon is -1, but must be a finite"),
        (lambda: l2_normalize(X, 1, np.nan), ValueError, "epsilon is nan"),
        (lambda: l2_normalize(X, 1, np.inf), ValueError, "epsilon is inf"),
        (lambda: l2_normalize(X, 1, "1"), TypeError, "epsilon is '1'"),
        (lambda: l2_normalize(X, epsilon_mode="max"), ValueError, "is 'max', but .*'max_norm'"),
        (lambda: cross_channel_norm(X, ones(2)), ValueError, r"scale has shape \(2,\).*\(3,\)"),
        (lambda: cross_channel_norm(X, ones(1)), ValueError, r"scale has shape \(1,\)"),
        (lambda: cross_channel_norm(X, ones(1, 3)), ValueError, r"scale has shape \(1, 3\)"),
        (lambda: cross_channel_norm(X, ones(3, dtype=tf.half)), TypeError, "must be float32"),
        (lambda: cross_channel_norm(X, 1.0, [1]), TypeError, r"cross_channel_norm: axis is \[1\]"),
        (lambda: cross_channel_norm(X, 1.0, None), TypeError, "axis is None"),
        (lambda: cross_channel_norm(X, 1.0, 5), ValueError, "axis is 5"),
        (lambda: l2_distance(X, ones(3, 2)), ValueError, r"l2_distance: x has shape \(2, 3\)"),
        (lambda: cosine_similarity(X, X[:, :1]), ValueError, "must be equal along axis -1"),
        (lambda: cosine_similarity(X, ones(3, 3)), ValueError, "broadcast along the others"),
        (lambda: cosine_similarity(X, X, 2), ValueError, "cosine_similarity: axis is 2"),
        (lambda: pairwise_distance(X, ones(3, 2)), ValueError, r"\(2, 3\) .*\(3, 2\).* last axes"),
        (lambda: pairwise_distance(X[0]), ValueError, "rank 2 or more"),
        (lambda: pairwise_distance(ones(2, 1, 1), ones(3, 1, 1)), ValueError, "batch axes"),
        (lambda: pairwise_distance(X, metric="l1"), ValueError, "metric is 'l1', but .*'cosine'"),
        (lambda: nearest_neighbors(X, X, 3), ValueError, "k is 3, but .* candidates, 2"),
        (lambda: nearest_neighbors(X, k=2), ValueError, "k is 2, but .* candidates, 1"),
        (lambda: nearest_neighbors(X, k=0), ValueError, "k is 0"),
        (lambda: nearest_neighbors(X, k=1.0), TypeError, "k is 1.0"),
        (lambda: nearest_neighbors(X[None]), ValueError, "must have rank 2"),
        (lambda: squared_l2_distance(X[0], X[0]), ValueError, "rank 2 or more"),
        (lambda: squared_l2_distance(X, ones(2, 4)), ValueError, r"\(2, 3\) .*\(2, 4\).* equally"),
        (lambda: squared_l2_distance(X, ones(3, 3)), ValueError, "first axes must be equal"),
        (lambda: squared_l2_distance([[1]], [[2]]), TypeError, "has dtype int32"),
        (
            lambda: squared_l2_distance(ones(2, 3), ones(2, 3, dtype=tf.half)),
            TypeError,
            "x has dtype float32 and y has dtype float16",
        ),
    ],
)
def test_known_at_trace_time(call, error, message, traced):
    with pytest.raises(error, match=message):
        tf.function(call, autograph=False).get_concrete_function() if traced else call()


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        (lambda x: l2_normalize(x, 2), [X], r"l2_normalize: axis is 2, but .* in \[-2, 2\)"),
        (lambda x: l2_normalize(x, [1, 2]), [X], "axis is 1 with the next 1"),
        (lambda x: l2_normalize(x, [1, -1]), [X], "must name distinct axes"),
        (lambda x: l2_normalize(x, [0, -3]), [X], "must name distinct axes"),
        (cross_channel_norm, [X, X[:, 0]], r"cross_channel_norm: scale has shape \[2\].* or \[3\]"),
        (cross_channel_norm, [X[0, 0], X[0, 0]], "axis is -1"),
        (
            squared_l2_distance,
            [X, ones(3, 2)],
            r"squared_l2_distance: x has shape \[2,3\].*\[3,2\]",
        ),
        (cosine_similarity, [X, X[:, :1]], r"y has shape \[2,1\]"),
        (pairwise_distance, [X, X[:, :1]], "last axes must be equal"),
        (lambda x: nearest_neighbors(x, k=2), [X], "k is 2, but .* candidates, 1"),
        (squared_l2_distance, [X, X[0]], "rank 2 or more"),
    ],
)
def test_known_only_at_run_time(function, inputs, message):
    traced = tf.function(function).get_concrete_function(*[tf.TensorSpec(None)] * len(inputs))
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        traced(*map(tf.constant, inputs))


EPSILON = {"epsilon": "1e-6", "epsilon_mode": "max_norm"}
L2 = {"x": X, "axis": 1, "num_axes": 1, **EPSILON}
CROSS = {"x": X, "scale": X[0], "axis": 1, **EPSILON}
VALID = {
    "l2_normalize": {**L2, "Tnorm": []},
    "l2_normalize_grad": {**L2, "dy": X, "dnorm": [X[:, :1]]},
    "cross_channel_norm": CROSS,
    "cross_channel_norm_grad": {**CROSS, "dy": X, "num_dx": 1, "num_dscale": 1},
    "squared_l2_distance": {"x": X, "y": X, "num_differences": 0, "Tout": tf.float32},
    "squared_l2_distance_grad": {
        **{"x": X, "y": X[:1], "dout": X[:, :1], "ddifference": [X]},
        **{"num_dx": 1, "num_dy": 1},
    },
}
# Each is tried on every op that has that argument.
INVALID = [
    ("axis", 2, "axis is 2"),
    ("axis", -(2**63), "axis is -9223372036854775808"),
    ("axis", 2**32 + 1, "axis is 4294967297"),
    ("num_axes", 2**63 - 1, "axis is 1 with the next"),
    ("num_axes", -2, "num_axes is -2"),
    ("epsilon", "-1", "epsilon is '-1'"),
    ("epsilon", "nan", "epsilon is 'nan'"),
    ("epsilon", "1e999", "epsilon is '1e999'"),
    ("epsilon", "tiny", "epsilon is 'tiny'"),
    ("epsilon_mode", "other", "other"),
    ("Tnorm", [tf.float64], "the norm has type double"),
    ("Tnorm", [tf.float32] * 2, "Tnorm has 2 types"),
    ("Tout", tf.float16, "Tout differs from T"),
    ("x", X[0, 0], r"x has shape \[\]"),
    ("y", ones(3, 2), r"y has shape \[3,2\]"),
    ("y", np.ones((3, 3), np.float32), "first axes"),
    ("scale", X, r"scale has shape \[2,3\]"),
    ("scale", X[0, :0], r"scale has shape \[0\]"),
    ("scale", np.ones(3), "scale has type double"),
    ("dy", ones(3, 2), r"dy has shape \[3,2\], but must have shape \[2,3\]"),
    ("dnorm", [X], r"dnorm has shape \[2,3\]"),
    ("dnorm", [np.ones((2, 1))], "the norm has type double"),
    ("dout", X[:1, :1], r"dout has shape \[1,1\]"),
    ("dout", np.ones((2, 1)), "Tout differs from T"),
    ("ddifference", [X[:1]], r"ddifference has shape \[1,3\]"),
    ("ddifference", [X, X], "num_differences is 2"),
    ("num_differences", 2, "num_differences is 2"),
    ("num_dx", 2, "num_dx is 2"),
]


def call_raw(op, **changes):
    arguments = tf.nest.map_structure(
        lambda value: tf.constant(value) if isinstance(value, np.ndarray | np.generic) else value,
        VALID[op] | changes,
    )
    return getattr(ops, "normops_" + op)(**arguments)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("op", "argument", "value", "message"),
    [(op, *invalid) for op in VALID for invalid in INVALID if invalid[0] in VALID[op]],
)
def test_raw_ops(op, argument, value, message):
    call_raw(op)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        call_raw(op, **{argument: value})
    with pytest.raises(ValueError, match=message):
        tf.function(lambda: call_raw(op, **{argument: value})).get_concrete_function()


COSINE = {"x": X, "y": X, "axis": 1, "epsilon": "0"}
METRIC = {"metric": "cosine", "Tout": tf.float32}
VALID |= {
    "l2_distance": {"x": X, "y": X, "Tout": tf.float32},
    "cosine_similarity": {**COSINE, "Tout": tf.float32},
    "cosine_similarity_grad": {**COSINE, "dout": X[:, 0], "num_dx": 1, "num_dy": 1},
    "pairwise_distance": {"x": X, "y": X, **METRIC},
    "pairwise_pull": {"x": X, "y": X, "weights": X[:, :2]},
    "nearest_neighbors": {"queries": X, "keys": X, "k": 1, "exclude_self": True, **METRIC},
}


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("l2_distance", {"y": ones(3, 2)}, "equally many"),
        ("l2_distance", {"Tout": tf.float64}, "Tout differs"),
        ("cosine_similarity", {"y": X[:1]}, r"y has shape \[1,3\]"),
        ("cosine_similarity", {"axis": 2**32}, "axis is 4294967296"),
        ("cosine_similarity", {"Tout": tf.float64}, "Tout has type double"),
        ("cosine_similarity_grad", {"dout": X[0]}, r"dout has shape \[3\]"),
        ("pairwise_distance", {"y": X[None]}, "ranks must be equal"),
        ("pairwise_distance", {"x": X[None], "y": X[:, None]}, "batch axes"),
        ("pairwise_distance", {"x": X[0]}, "rank 2 or more"),
        ("pairwise_pull", {"weights": X}, r"weights has shape \[2,3\]"),
        ("nearest_neighbors", {"k": -1}, "k is -1"),
        ("nearest_neighbors", {"keys": X[:0]}, "candidates, 0"),
        ("nearest_neighbors", {"queries": X[None], "keys": X[None]}, "must have rank 2"),
    ],
)
def test_raw_ops_on_two_sets(op, changes, message):
    call_raw(op)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        call_raw(op, **changes)


@pytest.mark.kernels
def test_a_gradient_op_must_have_an_output():
    with pytest.raises(ValueError, match="num_dx and num_dy are both 0"):
        tf.function(lambda: call_raw("squared_l2_distance_grad", num_dx=0, num_dy=0))()


@pytest.mark.full
def test_an_output_too_large_to_allocate():
    with pytest.raises(tf.errors.ResourceExhaustedError):
        l2_normalize(tf.zeros([2**30, 2**20, 0]), return_norm=True)
