"""Whatever tf.math.l2_normalize takes, and wherever it runs."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from harness import with_gradients
from op_table import custom_ops, every_op
from reference import normal
from replicas import on_mirrored, on_two_workers

import tf_normops

KERNELS = tf_normops.build_info()["kernels"]


@pytest.mark.parametrize("dtype", [tf.complex64, tf.complex128])
@pytest.mark.parametrize("axis", [-1, 0, [0, -1], None])
@pytest.mark.parametrize("variable_axis", [False, True])
def test_complex(dtype, axis, variable_axis):
    x, dy = (
        tf.constant(
            normal((2, 3, 4), "float32", seed) + 1j * normal((2, 3, 4), "float32", 9), dtype
        )
        for seed in (0, 1)
    )
    given = tf.Variable(axis) if variable_axis and axis is not None else axis
    ours = with_gradients(lambda x: tf_normops.l2_normalize(x, given), [x], [dy])
    stock = with_gradients(lambda x: tf.math.l2_normalize(x, axis), [x], [dy])
    np.testing.assert_allclose(ours, stock, atol=1e-5 if dtype == tf.complex64 else 1e-12)


def test_complex_norm_is_real():
    y, norm = tf_normops.l2_normalize(tf.constant([3e19j, 4e19], tf.complex64), return_norm=True)
    np.testing.assert_allclose(y, [0.6j, 0.8], 1e-6)
    assert norm.dtype == tf.float32
    np.testing.assert_allclose(norm, [5e19], 1e-6)


@pytest.mark.parametrize(
    "function",
    [tf_normops.l2_normalize, lambda x, *more: tf_normops.cross_channel_norm(x, [1, 2, 3], *more)],
)
def test_axis_and_epsilon_as_tensors(function):
    x = tf.constant(normal((3, 3), "float32"), tf.float32)
    specs = tf.TensorSpec([], tf.int64), tf.TensorSpec([])
    traced = tf.function(lambda axis, epsilon: function(x, axis, epsilon), specs)
    for axis in (0, -1):
        np.testing.assert_allclose(traced(axis, 2.0), function(x, axis, 2.0), 1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError, match="epsilon must be a finite number"):
        traced(0, -1.0)
    constants = tf.function(lambda: function(x, tf.constant(0), tf.constant(2.0)))
    assert bool(custom_ops(constants.get_concrete_function())) == KERNELS


@every_op
def test_a_symbolic_keras_tensor_names_the_layer(op):
    with pytest.raises(TypeError, match=r"symbolic Keras tensor.*layers\.\w+$") as raised:
        op.function(*(keras.Input(batch_shape=shape or (1,)) for shape in op.shapes))
    assert str(raised.value).rpartition(".")[2] in [
        *tf_normops.layers.__all__,
        "Lambda",
        "BatchNormalization",
    ]


@every_op
@pytest.mark.parametrize(
    ("convert", "way_out"),
    [
        (tf.RaggedTensor.from_tensor, "to_tensor"),
        (tf.sparse.from_dense, "to_dense"),
        (lambda x: scipy.sparse.csr_array(x.numpy()), "toarray"),
    ],
)
def test_an_input_that_is_not_dense(op, convert, way_out):
    _, *others = op.inputs()
    with pytest.raises(TypeError, match=rf"^\w+: \w+ is \w+, but must be dense; .*{way_out}\(\)"):
        op.function(convert(tf.ones((2, 2), tf.float64)), *others)


@every_op
def test_in_a_data_pipeline(op):
    inputs = tuple(op.inputs(batch=(6,)))
    mapped = tf.data.Dataset.from_tensor_slices(inputs).map(op.function, num_parallel_calls=3)
    expected = [op.function(*(item[i] for item in inputs)) for i in range(6)]
    # A graph's optimiser may reorder the sums of a stock form.
    np.testing.assert_allclose(list(mapped), expected, 0 if KERNELS else 1e-14)


def test_from_many_threads_at_once():
    def work(seed):
        x = tf.constant(normal((300, 700), "float32", seed), tf.float32)
        y = tf_normops.cross_channel_norm(x, x[0])
        return with_gradients(
            tf_normops.squared_l2_distance, [tf_normops.l2_normalize(x), y], [x[:, :1]]
        )

    with ThreadPoolExecutor(8) as pool:
        for seed, results in enumerate(pool.map(work, range(32))):
            for result, expected in zip(results, work(seed), strict=True):
                np.testing.assert_array_equal(result, expected)


DISTRIBUTED = """
import keras, numpy as np
from op_table import model_of_every_layer
from reference import normal

x = tf.constant(normal((8, 4, 3), "float32"), tf.float32)

def gradients(model, rows):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(rows) ** 2)
    return tape.gradient(loss, [weight.value for weight in model.trainable_weights])

with strategy.scope():
    model = model_of_every_layer()
alone = model_of_every_layer()
alone.set_weights(model.get_weights())

@tf.function
def step():
    halves = strategy.experimental_distribute_values_from_function(
        lambda context: x[context.replica_id_in_sync_group :: 2]
    )
    parts = strategy.run(lambda rows: gradients(model, rows), (halves,))
    return [strategy.reduce("SUM", part, None) for part in parts]

for found, expected in zip(step(), gradients(alone, x), strict=True):
    np.testing.assert_allclose(found, expected, 1e-4, 1e-3)
"""


@pytest.mark.parametrize("run", [on_mirrored, on_two_workers])
def test_on_two_replicas(run):
    run(DISTRIBUTED)
