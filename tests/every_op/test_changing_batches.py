"""Under XLA, batches differ from step to step: in their values, and in a size that data sets."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from effort import slow
from harness import counter
from op_table import every_op_and_form, sample
from reference import normal

import tf_normops
from tf_normops import layers, losses
from tf_normops._ops.normalization.l2_normalize import L2_NORMALIZE

pytestmark = pytest.mark.full


def value_and_gradients(function, inputs):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        output = function(*inputs)
        loss = tf.reduce_sum(tf.sin(output))
    gradients = tape.gradient(loss, inputs, unconnected_gradients="zero")
    return [output, *map(tf.convert_to_tensor, gradients)]


def compilations(function, calls):
    """How many of the calls compile. One kernel goes along in any form, since that is counted."""

    @tf.function(jit_compile=True, autograph=False)
    def compiled(witness, arguments):
        return L2_NORMALIZE.raw(witness, -1, 1, "0", "max_norm", [])[0], function(*arguments)

    counts = [counter("lowered_ops")]
    for arguments in calls:
        compiled(tf.ones(1), arguments)
        counts.append(counter("lowered_ops"))
    return np.count_nonzero(np.diff(counts))


@pytest.mark.kernels
def test_the_count_notices_an_input_that_xla_takes_for_a_constant():
    calls = [(tf.range(5), tf.constant(i)) for i in range(3)]
    assert compilations(lambda x, i: x[:i], calls) == 3
    assert compilations(tf.gather, calls) == 1


@pytest.mark.kernels
@every_op_and_form
def test_new_values_compile_nothing(op, form):
    def step(inputs, extras):
        return value_and_gradients(lambda *inputs: op.call(*inputs, **extras), inputs)

    def extras(shift):
        # Keras hands a loss function float labels, which have a check of their own.
        return {
            name: tf.constant(np.roll(values, shift, 0), tf.float32 if name == "labels" else None)
            for name, values in op.extras.items()
        }

    calls = [(op.inputs("float32", seed=10 * i), extras(i)) for i in range(2)]
    assert compilations(step, calls) == 1


def _index_and_change():
    index = layers.NearestNeighbors(2)
    for rows in (20, 1):  # the second makes room for more
        index.add(normal((rows, 4), "float32"))
    return lambda x, y: index(x, tf.cast(y[:, None], tf.int64))[0], lambda: index.add(
        np.ones((1, 4))
    )


def _with_a_variable(make, call=lambda item, x, y: item(y, x, y + 1)):
    def item_and_change():
        variable = keras.Variable(0.5)
        item = make(variable)
        return lambda x, y: call(item, x, y), lambda: variable.assign(variable * 0.9)

    return item_and_change


def _head(layer, x, y):
    return layer([x, y, y + 1])


def _info_nce_and_change():
    head = layers.InfoNCE(learn_temperature=True)

    def call(x, y):
        return head(x, tf.stack([x + 1, -x], 1), tf.stack([y, y - 1], 1), None, y + 1)

    return call, lambda: head.log_temperature.assign(-1.0)


# Each gives a function of points and float labels, and one that changes its variables.
WITH_STATE = {
    "NearestNeighbors": _index_and_change,
    "InfoNCE": _info_nce_and_change,
    "ArcFace": _with_a_variable(lambda v: layers.ArcFace(3, v, v), _head),
    "CosFace": _with_a_variable(lambda v: layers.CosFace(3, v, v), _head),
    "CrossChannelNormalization": _with_a_variable(
        lambda v: lambda x, layer=layers.CrossChannelNormalization(): layer(x * v),  # noqa: B008
        lambda layer, x, _: layer(x),
    ),
    **{
        type(layer).__name__: _with_a_variable(
            lambda v, layer=layer: lambda x: layer(x + v), lambda layer, x, _: layer(x)
        )
        for layer in (
            layers.LayerNormalization(),
            layers.RMSNormalization(),
            layers.GroupNormalization(2),
        )
    },
    "L2Normalization": _with_a_variable(
        lambda v: lambda x: layers.L2Normalization()(x) + tf_normops.l2_normalize(x, 1, v.value),
        lambda layer, x, _: layer(x),
    ),
    **{
        cls.__name__: _with_a_variable(lambda _, cls=cls: cls(), lambda layer, x, _: layer([x, -x]))
        for cls in (layers.CosineSimilarity, layers.L2Distance, layers.SquaredL2Distance)
    },
    **{
        cls.__name__: _with_a_variable(cls)
        for cls in (losses.TripletSemiHardLoss, losses.TripletHardLoss, losses.LiftedStructLoss)
    },
    "ClassCenters": _with_a_variable(
        lambda v: lambda x, layer=layers.ClassCenters(3): layer(x + v),  # noqa: B008
        lambda layer, x, _: layer(x),
    ),
    "ArcFaceLoss": _with_a_variable(
        lambda v: (losses.ArcFaceLoss(v, v), layers.ClassCenters(3)),
        lambda parts, x, y: parts[0](y, parts[1](x), y + 1),
    ),
    "CosFaceLoss": _with_a_variable(
        lambda v: losses.CosFaceLoss(v, v), lambda f, x, y: f(tf.one_hot(tf.cast(y, "int32"), 4), x)
    ),
    "SupConLoss": _with_a_variable(losses.SupConLoss),
    "ContrastiveLoss": _with_a_variable(losses.ContrastiveLoss, lambda f, x, y: f(y, x[:, 0], y)),
    "InfoNCELoss": _with_a_variable(
        losses.InfoNCELoss, lambda loss, x, y: loss(y, tf.reshape(x, [6, 2, 2]), y + 1)
    ),
}


def test_every_layer_and_loss_is_here():
    classes = {name for name in layers.__all__ + losses.__all__ if name[0].isupper()}
    assert set(WITH_STATE) == classes


@pytest.mark.kernels
@pytest.mark.parametrize("name", WITH_STATE)
def test_new_values_in_a_layer_or_a_class_compile_nothing(name, form):
    function, change_variables = WITH_STATE[name]()

    def calls():
        for step in range(2):
            x, labels = normal((6, 4), "float32", step), np.roll([0, 1, 0, 2, 1, 0], step)
            yield tf.constant(x, tf.float32), tf.constant(labels, tf.float32)
            change_variables()

    def step(x, labels):
        return value_and_gradients(lambda x: function(x, labels), [x])

    assert compilations(step, calls()) == 1


@every_op_and_form
def test_a_batch_size_that_depends_on_data(op, form):
    def step(keep, inputs, extras):
        def masked(key, value):
            return tf.boolean_mask(value, keep) if key in op.batched else value

        def function(*inputs):
            floats = [masked(*pair) for pair in enumerate(inputs)]
            return op.call(*floats, **{key: masked(key, value) for key, value in extras.items()})

        return value_and_gradients(function, inputs)

    inputs, extras = op.inputs(), {key: tf.constant(value) for key, value in op.extras.items()}
    keep = tf.range(len(inputs[op.batched[0]])) != 1
    found = tf.function(step, jit_compile=True, autograph=False)(keep, inputs, extras)
    for result, expected in zip(found, step(keep, inputs, extras), strict=True):
        np.testing.assert_allclose(result, expected, 1e-9, 1e-12)


@pytest.mark.parametrize("bias", [slow(88.0), 88.7, 200.0])
def test_padded_rows_add_nothing_to_a_gradient(bias, form):
    def step(x, y):
        def function(x, y):
            kept = tf.boolean_mask(x, x[:, 0] > 0)
            return tf_normops.pairwise_logsumexp(kept, y, bias=[bias, 0, bias])

        return value_and_gradients(function, [x, y])

    inputs = [tf.constant(normal((rows, 2), "float32", rows), tf.float32) for rows in (9, 3)]
    for result, expected in zip(
        tf.function(step, jit_compile=True)(*inputs), step(*inputs), strict=True
    ):
        np.testing.assert_allclose(result, expected, 1e-4, 1e-4, equal_nan=False)


@sample("empty batch")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_an_empty_batch_whose_size_was_unknown(op, jit_compile, form):
    first, *others = op.inputs("float32")  # in which oneDNN runs the matmuls

    def step(rows):
        extras = {key: tf.zeros(tf.shape(rows)[:1], tf.int64) for key in op.extras}
        return value_and_gradients(lambda rows: op.call(rows, *others, **extras), [rows])

    spec = tf.TensorSpec([None, first.shape[1]], first.dtype)
    output, gradient = tf.function(step, [spec], jit_compile=jit_compile)(first[:0])
    assert not output.numpy().any() and gradient.shape == first[:0].shape
