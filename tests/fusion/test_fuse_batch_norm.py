"""A model with batch normalisation is the same model after fuse, only faster."""

import contextlib
from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from processes import run_python
from reference import normal
from replicas import on_mirrored

import tf_normops
from tf_normops import fuse

pytestmark = pytest.mark.kernels

IMAGES = np.float32(normal((11, 6, 6, 3), "float32")) + 1
TARGETS = np.float32(normal((11, 2), "float32", 1))


def network(policy=None, **options):
    """It has each activation that can merge, a frozen layer, and a norm with no activation."""
    keras.utils.set_random_seed(0)
    y = x = keras.Input(IMAGES.shape[1:])
    for activation in (
        layers.ReLU(dtype=policy),
        layers.ReLU(6, dtype=policy),
        layers.Activation("swish", dtype=policy),
        layers.Activation("hard_swish", dtype=policy),
    ):
        y = layers.Conv2D(5, 3, padding="same", use_bias=False, dtype=policy)(y)
        y = activation(layers.BatchNormalization(momentum=0.8, dtype=policy, **options)(y))
    y = layers.BatchNormalization(trainable=False, dtype=policy)(y)
    y = layers.BatchNormalization(dtype=policy)(y, training=False)
    model = keras.Model(x, layers.Dense(2)(layers.Flatten()(y)))
    for weight in model.weights:
        if weight.ndim == 1:
            weight.assign(weight + normal(weight.shape, "float32", 2) / 4)
    return model


def trained(model, x=IMAGES, y=TARGETS, batch_size=5, jit_compile=False):
    """Its weights and its predictions. The last batch of each epoch has one sample."""
    optimizer = keras.optimizers.SGD(0.01, momentum=0.9)
    model.compile(optimizer, "mse", jit_compile=jit_compile, auto_scale_loss=False)
    model.fit(x, y, batch_size, epochs=2, shuffle=False, verbose=0)
    return [*model.get_weights(), model.predict(x, verbose=0)]


def fused(model):
    assert fuse(model)
    return model


def check_close(found, expected, tolerance=2e-5):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)


def live_ops(function, *inputs):
    """How often each type of op runs. A norm's activation follows its name."""
    graph = tf.function(function).get_concrete_function(*inputs).graph
    live, waiting = set(), [*(output.op for output in graph.outputs), *graph.control_outputs]
    while waiting:
        op = waiting.pop()
        if op not in live:
            live.add(op)
            waiting += [*(tensor.op for tensor in op.inputs), *op.control_inputs]

    def name(op):
        activation = op.node_def.attr["activation"].s.decode()
        return f"{op.type.removeprefix('Normops>')} {activation}".strip()

    return Counter(map(name, live))


def ops_of_a_step(model, x=IMAGES):
    def step(x):
        with tf.GradientTape() as tape:
            y = model(x, training=True)
        return y, tape.gradient(y, model.trainable_weights)

    return live_ops(step, x)


@pytest.mark.parametrize(
    ("options", "jit_compile"),
    [({}, False), ({}, True), ({"center": False, "scale": False}, False), ({"axis": 1}, False)],
    ids=str,
)
def test_weights_statistics_and_predictions_after_fit(options, jit_compile):
    expected = trained(network(**options))
    check_close(trained(fused(network(**options)), jit_compile=jit_compile), expected)


@pytest.mark.parametrize("policy", [None, "mixed_bfloat16"])
def test_each_activation_runs_inside_its_norm(policy):
    ops = ops_of_a_step(fused(network(policy)))
    for activation in ("relu", "relu6", "silu", "hard_silu"):
        assert ops[f"BatchNorm {activation}"] == ops[f"BatchNormGrad {activation}"] == 1
    assert ops["BatchNorm"] == ops["BatchNormGrad"] == 2
    assert not ops.keys() & {"Relu", "Relu6", "Sigmoid", "Mean"}


@pytest.mark.full
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_mixed_policy_is_no_further_from_float32_than_it_was(policy):
    """Over many short runs, since in any one a value may by chance fall across a kink."""

    def runs(model):
        model.compile(keras.optimizers.SGD(0.01), "mse", auto_scale_loss=False)
        start, ends = model.get_weights(), []
        for seed in range(24):
            model.set_weights(start)
            x, y = (
                np.float32(normal((3, 8, *a.shape[1:]), "float32", seed)) for a in (IMAGES, TARGETS)
            )
            for batch in zip(x, y, strict=True):
                model.train_on_batch(*batch)
            results = [*model.get_weights(), model.predict_on_batch(x[0])]
            ends.append(np.concatenate([array.ravel() for array in results]))
        return np.array(ends)

    exact = runs(network())
    ours, theirs = (
        np.log(np.linalg.norm(runs(model) - exact, axis=1))
        for model in (fused(network(policy)), network(policy))
    )
    excess = ours - theirs
    assert excess.mean() <= 2 * excess.std() / len(excess) ** 0.5  # two standard errors


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((7, 4), -1), ((7, 3, 4), 1), ((1, 3, 4), 2), ((3, 2, 3, 4, 5), -2)],
    ids=str,
)
def test_any_rank_and_axis(shape, axis):
    def model():
        norm = layers.BatchNormalization(axis, momentum=0.5)
        return keras.Sequential([norm, layers.ReLU()])  # which is built only after fuse

    x, y = np.float32(normal((2, *shape), "float32"))
    check_close(trained(fused(model()), x, y, 3), trained(model(), x, y, 3))
    assert ops_of_a_step(fused(model()), x)["BatchNorm relu"] == 1


@pytest.mark.full
def test_on_two_replicas():
    on_mirrored("""
        from test_fuse_batch_norm import *

        with strategy.scope():
            check_close(trained(fused(network()), batch_size=4), trained(network(), batch_size=4))

            # The last batch leaves one replica nothing, and that one must still predict.
            model = fused(keras.Sequential([keras.Input((2,)), layers.BatchNormalization()]))
            assert np.isfinite(trained(model, TARGETS[:9], TARGETS[:9], batch_size=4)[-1]).all()

            layer = layers.BatchNormalization(momentum=0, synchronized=True)
            layer.build(IMAGES.shape)
            fuse(layer)
        halves = strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(IMAGES[context.replica_id_in_sync_group :: 2])
        )
        tf.function(lambda: strategy.run(lambda x: layer(x, training=True), [halves]))()
        check_close([layer.moving_mean], [IMAGES.mean((0, 1, 2))])
        """)


def test_an_empty_batch_leaves_the_statistics_alone():
    layer = layers.BatchNormalization()
    layer(IMAGES, training=True)
    before = layer.get_weights()
    fused(layer)(IMAGES[:0], training=True)
    np.testing.assert_equal(layer.get_weights(), before)


@pytest.mark.parametrize("options", [{}, {"renorm": True}], ids=["mask", "renorm"])
def test_training_with_a_mask_or_with_renorm_stays_kerass(options):
    if not all(hasattr(layers.BatchNormalization(), name) for name in options):
        pytest.skip("this Keras has no renorm")

    def model():
        masking = layers.Identity() if options else layers.Masking()
        norm = layers.BatchNormalization(momentum=0.5, **options)
        pooling = layers.GlobalAveragePooling1D()
        return keras.Sequential([keras.Input((6, 2)), masking, norm, layers.ReLU(), pooling])

    x = IMAGES[:, 0, :, :2] * np.float32([1, 1, 1, 0, 1, 0])[:, None]
    check_close(trained(fused(model()), x), trained(model(), x))
    assert "BatchMoments" not in ops_of_a_step(fused(model()), x)
    assert live_ops(fused(model()), x)["BatchNorm relu"] == 1


def shared_norm(x):
    norm = layers.BatchNormalization()
    return layers.ReLU()(norm(x)) + layers.Activation("silu")(norm(x * x))


def shared_norm_with_one_plain_use(x):
    norm = layers.BatchNormalization()
    return layers.ReLU()(norm(x)) + norm(x * x)


def shared_activation(x):
    relu = layers.ReLU()
    return relu(layers.BatchNormalization()(relu(x))) + relu(layers.GroupNormalization(1)(x))


def plain_output_is_read_too(x):
    y = layers.BatchNormalization()(x)
    return layers.ReLU()(y) + y


def plain_output_is_the_models(x):
    y = layers.BatchNormalization()(x)
    return [layers.ReLU()(y), y]


def norm_shared_with_an_inner_layer(x):
    norm = layers.BatchNormalization()
    return layers.ReLU()(norm(x)) + keras.Sequential([norm])(x * x)


def other_activations(x):
    activations = [layers.ReLU(5), layers.ReLU(negative_slope=0.1), layers.ReLU(threshold=1)]
    activations += [layers.Activation("gelu"), layers.ReLU(dtype="float64")]
    return [activation(layers.BatchNormalization()(x)) for activation in activations]


def regularized(x):
    norm = layers.BatchNormalization(activity_regularizer="l2")
    activation = layers.ReLU(activity_regularizer="l1")
    return layers.ReLU()(norm(x)) + activation(layers.BatchNormalization()(x))


def results_of_a_step(model):
    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = tf.nest.flatten(model(x, training=True))
            loss = sum(tf.reduce_sum(tf.sin(tf.cast(y, tf.float32))) for y in outputs)
            loss += sum(model.losses)
        return [*outputs, *tape.gradient(loss, [x, *model.trainable_weights])]

    return [*step(tf.constant(IMAGES)), *model.get_weights()]


@pytest.mark.parametrize(
    ("body", "merges"),
    [
        (shared_norm, 2),
        (shared_norm_with_one_plain_use, 0),
        (shared_activation, 2),
        (plain_output_is_read_too, 0),
        (plain_output_is_the_models, 0),
        (norm_shared_with_an_inner_layer, 1),
        (other_activations, 0),
        (regularized, 1),
    ],
)
def test_an_activation_merges_only_where_it_is_the_one_reader(body, merges):
    def model():
        x = keras.Input(IMAGES.shape[1:])
        return keras.Model(x, body(x))

    check_close(results_of_a_step(fused(model())), results_of_a_step(model()), 1e-4)
    ops = live_ops(fused(model()), IMAGES)
    assert sum(count for name, count in ops.items() if "Norm " in name) == merges


def second_norm(model):
    return [layer for layer in model.layers if isinstance(layer, layers.BatchNormalization)][1]


def test_grad_cam_on_a_model_that_is_cut_at_a_norm_after_fuse():
    def heat(model):
        cut = keras.Model(model.input, [second_norm(model).output, model.output])

        @tf.function
        def run(x):
            with tf.GradientTape() as tape:
                maps, scores = cut(x)
                best = scores[:, 0]
            return maps, tape.gradient(best, maps)

        return run(IMAGES)

    check_close(heat(fused(network())), heat(network()))


def test_grad_cam_by_a_wrapper_around_a_norms_call():
    def heat(model):
        norm, seen = second_norm(model), []
        inner = norm.call
        norm.call = tf.__internal__.decorator.make_decorator(
            inner, lambda *args, **kwargs: seen.append(inner(*args, **kwargs)) or seen[-1]
        )

        @tf.function
        def run(x):
            with tf.GradientTape() as tape:
                best = model(x)[:, 0]
            return seen[-1], tape.gradient(best, seen[-1])

        return run(IMAGES)

    check_close(heat(fused(network())), heat(network()))


def plain_moments(x, axes, keepdims=False):
    """TensorFlow 2.19's stops the gradient at the mean, which makes second derivatives wrong."""
    deviations = x - tf.reduce_mean(x, axes, keepdims=True)
    return tf.reduce_mean(x, axes, keepdims), tf.reduce_mean(deviations**2, axes, keepdims)


@pytest.mark.full
@pytest.mark.parametrize("device", ["CPU", "GPU"])
def test_a_gradient_penalty(device, monkeypatch):
    def gradients(critic):
        @tf.function
        def step(x):
            with tf.GradientTape() as outer:
                with tf.GradientTape() as inner:
                    inner.watch(x)
                    scores = critic(x, training=True)
                slopes = tf.norm(tf.reshape(inner.gradient(scores, x), [len(IMAGES), -1]), axis=1)
                penalty = tf.reduce_mean((slopes - 1) ** 2)
            variables = [weight.value for weight in critic.trainable_weights]
            return outer.gradient(penalty, variables, unconnected_gradients="zero")

        return step(tf.constant(IMAGES))

    with tf_normops.for_device(device):
        found = gradients(fused(network()))
    monkeypatch.setattr(tf.nn, "moments", plain_moments)
    check_close(found, gradients(network()), 2e-4)


def test_cloning_a_fused_model_and_inferring_its_shapes():
    model = fused(network())
    assert model.compute_output_shape((7, 6, 6, 3)) == (7, 2)
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    check_close(clone.predict(IMAGES, verbose=0), model.predict(IMAGES, verbose=0))


@pytest.mark.full
@pytest.mark.parametrize("options", [{}, {"axis": 1, "center": False, "scale": False}], ids=str)
def test_for_a_gpu_it_trains_by_tensorflows_op(options):
    """On this CPU, which shows the values and not the speed."""
    with tf_normops.for_device("GPU"):
        ops = ops_of_a_step(fused(network(**options)))
        found = trained(fused(network(**options)))
    assert ops["FusedBatchNormV3"] >= 4 and "BatchNorm" not in ops
    check_close(found, trained(network(**options)), 1e-4)


@pytest.mark.parametrize("shape", [(1, 1, 1, 3), (2, 2, 3, 2, 3)], ids=str)
def test_tensorflows_op_gives_the_variance_of_keras(shape):
    def statistics(change):
        layer = layers.BatchNormalization(momentum=0.5)
        change(layer)(np.float32(normal(shape, "float32")), training=True)
        return layer.get_weights()

    with tf_normops.for_device("GPU"):
        check_close(statistics(fused), statistics(lambda layer: layer))


@pytest.mark.parametrize("scope", [lambda: tf_normops.for_device("GPU"), contextlib.nullcontext])
def test_where_no_kernel_can_train_under_xla_the_ops_are_kerass(scope):
    """On a CPU, that is for a batch whose size is unknown."""

    def op_types(model):
        function = tf.function(lambda x: model(x, training=True), jit_compile=True)
        with scope():
            graph = function.get_concrete_function(tf.TensorSpec([None, 4])).graph
        return [op.type for op in graph.get_operations()]

    def model():
        return keras.Sequential([keras.Input((4,)), layers.BatchNormalization(), layers.ReLU()])

    assert op_types(fused(model())) == op_types(model())


@pytest.mark.full
def test_without_kernels_a_cpu_trains_images_and_rows_by_tensorflows_op():
    run_python(
        """
        from test_fuse_batch_norm import *

        def rows():
            return keras.Sequential([keras.Input((2,)), layers.BatchNormalization(momentum=0.5)])

        for model, x in [(network, IMAGES), (rows, TARGETS * 2)]:
            assert ops_of_a_step(fused(model()), x)["FusedBatchNormV3"]
            check_close(trained(fused(model()), x), trained(model(), x), 1e-4)
        """,
        TF_NORMOPS_KERNELS="0",
    )
