"""Static shapes, dynamic shapes, and the kinds of value that the functions take."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import check_cross_channel, check_distance, check_l2, normal

import tf_normops


def traced_shapes(function, *shapes):
    concrete = tf.function(function).get_concrete_function(*map(tf.TensorSpec, shapes))
    return [None if t.shape.rank is None else t.shape.as_list() for t in concrete.outputs]


@pytest.mark.parametrize(
    ("shape", "axis", "norm_shape"),
    [
        ([None, 3, None], -1, [None, 3, 1]),
        ([None, 3, 5], [0, 2], [1, 3, 1]),
        ([None, 3], None, [1, 1]),
        ([None, 3], [], [None, 3]),
        ([], None, []),
        (None, 1, None),
    ],
)
def test_l2_normalize_keeps_what_is_known(shape, axis, norm_shape):
    shapes = traced_shapes(lambda x: tf_normops.l2_normalize(x, axis, return_norm=True), shape)
    assert shapes == [shape, norm_shape]


def test_cross_channel_norm_keeps_what_is_known():
    assert traced_shapes(tf_normops.cross_channel_norm, [None, 4], None) == [[None, 4]]
    assert traced_shapes(tf_normops.cross_channel_norm, [2, None], [4]) == [[2, 4]]


@pytest.mark.parametrize(
    ("x", "y", "rows", "length"),
    [
        ([None, 2, 3], [5, None], 5, 6),
        ([1, None], [None, 6], None, 6),
        ([1, 6], [1, 6], 1, 6),
        ([None, 6], [0, 6], 0, 6),
        (None, [5, 2, 3], 5, 6),
        (None, None, None, None),
    ],
)
def test_distance_keeps_what_is_known(x, y, rows, length):
    shapes = traced_shapes(
        lambda x, y: tf_normops.squared_l2_distance(x, y, return_difference=True), x, y
    )
    assert shapes == [[rows, 1], [rows, length]]


def with_unknown_rank(step):
    def run(*arguments):
        specs = tf.nest.map_structure(lambda t: tf.TensorSpec(None, t.dtype), arguments)
        return tf.function(step, input_signature=specs)(*arguments)

    return run


@pytest.mark.parametrize("axis", [-1, 1, [1, 2], [-1, -2], [0, 2], [1, -1], [-1, 0], None, []])
def test_l2_normalize_with_unknown_rank(axis):
    check_l2(normal((2, 3, 4), "float32"), "float32", axis, norm=True, run=with_unknown_rank)


def test_other_ops_with_unknown_rank():
    x = normal((2, 3, 4), "float32")
    check_cross_channel(x, "float32", -2, run=with_unknown_rank)
    check_cross_channel(x, "float32", 1, scale=3.0, run=with_unknown_rank)
    check_distance(x, x[:1] * 2, "float32", difference=True, run=with_unknown_rank)


def test_high_rank():
    check_l2(normal((2,) * 10, "float32"), "float32", [0, 3, 9], norm=True)


@pytest.mark.parametrize("convert", [list, np.array, tf.constant, tf.Variable, keras.Variable])
def test_takes_whatever_converts_to_a_tensor(convert):
    x = convert([[3.0, 4.0]])
    np.testing.assert_allclose(tf_normops.l2_normalize(x), [[0.6, 0.8]], 1e-6)
    np.testing.assert_allclose(tf_normops.cross_channel_norm(x, 10), [[6, 8]], 1e-6)
    np.testing.assert_array_equal(tf_normops.squared_l2_distance(x, [[0, 0]]), [[25]])
    np.testing.assert_array_equal(tf_normops.squared_l2_distance([[0.0, 0.0]], x), [[25]])


@pytest.mark.parametrize(
    "axis", [np.int64(0), np.array([0]), (0,), range(1), tf.constant(0), [tf.constant(-2)]]
)
def test_kinds_of_axis(axis):
    y = tf_normops.l2_normalize([[3.0], [4.0]], axis, np.float32(0))
    np.testing.assert_allclose(y, [[0.6], [0.8]], 1e-6)


def test_name():
    concrete = tf.function(lambda x: tf_normops.l2_normalize(x, name="unit")).get_concrete_function(
        tf.TensorSpec([2])
    )
    assert concrete.graph.get_operation_by_name("unit").type == "Normops>L2Normalize"
