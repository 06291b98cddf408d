"""The metric-learning losses against their definitions, written as loops."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from everywhere import custom_ops
from harness import run_python, with_gradients
from reference import normal, pairwise

import tf_normops
from tf_normops import losses

LABELS = np.array([0, 1, 0, 2, 1, 0, 3, 2, 0])
MINING = [losses.triplet_semihard_loss, losses.triplet_hard_loss, losses.lifted_struct_loss]
CLASSES = [losses.TripletSemiHardLoss, losses.TripletHardLoss, losses.LiftedStructLoss]


def by_definition(function, labels, distances, margin):
    pairs = [
        (a, p) for a, p in itertools.permutations(range(len(labels)), 2) if labels[a] == labels[p]
    ]
    negatives = [row[labels != label] for row, label in zip(distances, labels, strict=True)]
    terms = []
    if function is losses.triplet_hard_loss:
        for a, row in enumerate(distances):
            farthest = max((row[p] for anchor, p in pairs if anchor == a), default=0)
            terms.append(max(farthest - negatives[a].min() + margin, 0))
    for a, p in pairs:
        if function is losses.triplet_semihard_loss:
            negative = min(negatives[a][negatives[a] > distances[a, p]], default=negatives[a].max())
            terms.append(max(margin + distances[a, p] - negative, 0))
        if function is losses.lifted_struct_loss:
            others = np.concatenate([negatives[a], negatives[p]])
            terms.append(max(distances[a, p] + np.logaddexp.reduce(margin - others), 0) ** 2 / 2)
    return np.mean(terms)


@pytest.mark.parametrize("function", MINING)
@pytest.mark.parametrize("jit_compile", [False, True])
def test_values(function, jit_compile):
    spec = [tf.TensorSpec([None, 1], tf.int64), tf.TensorSpec([None, 2], tf.float64)]
    traced = tf.function(lambda *batch: function(*batch, 0.7), spec, jit_compile=jit_compile)
    for seed, size in enumerate([3, 8, 9, 33]):
        # Whole coordinates give tied distances, and large ones would overflow an exponential.
        x, labels = np.round(normal((size, 2), "float64", seed) * 2), np.resize(LABELS, size)
        for points in (x, x * 1000):
            distances = pairwise(points, points, "euclidean").value.astype(float)
            expected = by_definition(function, labels, distances, 0.7)
            np.testing.assert_allclose(traced(labels[:, None], points), expected, 1e-9)


@pytest.mark.parametrize("function", MINING)
def test_gradients_in_every_mode(function):
    x = tf.constant(normal((9, 3), "float64"))

    def loss(x):
        return function(LABELS, x)

    (exact,), (numerical,) = tf.test.compute_gradient(loss, [x], 1e-6)
    np.testing.assert_allclose(exact, numerical, atol=1e-7)
    compiled = with_gradients(loss, [x], [tf.ones([], tf.float64)], tf.function(jit_compile=True))
    np.testing.assert_allclose(compiled[1].ravel(), exact[0], atol=1e-12)
    with tf_normops.portable():
        stock = tf.function(loss).get_concrete_function(x)
    assert not custom_ops(stock)
    np.testing.assert_allclose(stock(x), compiled[0], 1e-12)


@pytest.mark.parametrize("function", MINING)
def test_higher_derivatives_forward_mode_and_batching(function):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = function(LABELS, x)
        return tape.gradient(loss, x)

    x, tangent = (tf.constant(normal((9, 3), "float64", seed)) for seed in (0, 1))
    exact, numerical = tf.test.compute_gradient(tf.function(gradient), [x], 1e-6)
    np.testing.assert_allclose(exact, numerical, atol=1e-7)
    with tf.autodiff.ForwardAccumulator(x, tangent) as accumulator:
        loss = function(LABELS, x)
    np.testing.assert_allclose(accumulator.jvp(loss), np.sum(gradient(x) * tangent), 1e-9)
    mapped = tf.vectorized_map(gradient, tf.stack([x, tangent]), fallback_to_while_loop=False)
    np.testing.assert_allclose(mapped, [gradient(x), gradient(tangent)], atol=1e-12)


@pytest.mark.parametrize("function", MINING[:2])
def test_metrics(function):
    x = normal((9, 3), "float64")
    for name, metric in [("squared-L2", "sqeuclidean"), ("angular", "cosine")]:
        expected = by_definition(function, LABELS, pairwise(x, x, metric).value.astype(float), 1)
        for given in (name, lambda x, metric=metric: tf_normops.pairwise_distance(x, None, metric)):
            np.testing.assert_allclose(function(LABELS, x, distance_metric=given), expected, 1e-9)


@pytest.mark.parametrize("function", MINING)
@pytest.mark.parametrize("labels", [[0, 1, 2], [0, 0, 0], [0], []])
def test_a_batch_with_nothing_to_learn(function, labels):
    x = tf.constant([[0.0], [1], [3]])[: len(labels)]
    loss, gradient = with_gradients(lambda x: function(labels, x), [x], [tf.ones([])])
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize("function", MINING)
def test_duplicates_are_finite_and_nan_shows(function):
    x = tf.zeros((9, 3), tf.float16)
    loss, gradient = with_gradients(lambda x: function(LABELS, x), [x], [tf.ones([])])
    assert loss.dtype == np.float32 and loss > 0
    assert np.isfinite(gradient).all()
    assert np.isnan(function([0, 0, 1, 2], [[0.0], [1], [2], [np.nan]]))


def test_soft_margin_does_not_overflow():
    distances = tf.constant([[0.0, 200, 1, 1], [200, 0, 1, 1], [1, 1, 0, 200], [1, 1, 200, 0]])
    loss = losses.triplet_hard_loss([0, 0, 1, 1], distances, soft=True, distance_metric=lambda d: d)
    assert loss == 199


@pytest.mark.parametrize(("function", "cls"), list(zip(MINING, CLASSES, strict=True)))
def test_large_labels(function, cls):
    x, small = np.float32([[0], [3], [1], [2]]), np.array([0, 0, 1, 1])
    model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    model.compile(loss=cls(), jit_compile=True)
    expected = function(small, x)
    assert expected > 0
    for base in (2**24, 2**62):
        np.testing.assert_allclose(model.evaluate(x, small + base, verbose=0), expected, 1e-6)
    merged = tf.constant(small + 2**24, tf.float32)
    with pytest.raises(ValueError, match=cls.__name__):
        function(merged, x)
    with pytest.raises(tf.errors.InvalidArgumentError, match=cls.__name__):
        tf.function(function)(merged, x)
    assert np.isnan(tf.function(function, jit_compile=True)(merged, x))


@pytest.mark.parametrize("true_shape", [(3,), (3, 1)])
@pytest.mark.parametrize("predicted_shape", [(3,), (3, 1)])
def test_contrastive(true_shape, predicted_shape):
    similar, distances = np.reshape([1, 0, 0], true_shape), np.reshape([3, 0.5, 4], predicted_shape)
    np.testing.assert_array_equal(losses.contrastive_loss(similar, distances, 2), [9, 2.25, 0])
    assert losses.ContrastiveLoss(2)(similar, distances) == 3.75


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.TripletHardLoss(distance_metric="L1"), "distance_metric is 'L1'"),
        (lambda: losses.triplet_hard_loss([0, 1], tf.ones((3, 2))), r"y_pred has shape \(3, 2\)"),
        (lambda: losses.lifted_struct_loss(tf.eye(2), tf.eye(2)), r"y_true has shape \(2, 2\)"),
        (lambda: losses.contrastive_loss([1], [1.0, 2.0]), "1 values and y_pred has 2"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@keras.saving.register_keras_serializable("tests")
def doubled(x):
    return 2 * tf_normops.pairwise_distance(x)


@pytest.mark.parametrize(
    "loss",
    [
        losses.TripletSemiHardLoss(0.5, doubled),
        losses.TripletHardLoss(2.0, True, "angular"),
        losses.LiftedStructLoss(0.3, "lifted"),
        losses.triplet_semihard_loss,
    ],
)
def test_trains_in_mixed_precision_under_xla_and_is_saved(loss, tmp_path):
    keras.mixed_precision.set_global_policy("mixed_float16")
    x = normal((9, 4), "float32")
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(4)]
    )
    model.compile(keras.optimizers.Adam(0.03), loss, jit_compile=True)
    history = model.fit(x, LABELS, epochs=25, verbose=0).history["loss"]
    assert history[-1] < 0.75 * history[0]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.loss(LABELS, x), loss(LABELS, x), 1e-6)


def test_a_batch_of_2048_needs_under_a_gigabyte():
    grown = run_python(
        """
        import resource, tensorflow as tf
        from harness import with_gradients
        from test_losses import MINING

        x, labels = tf.random.normal((2048, 128)), tf.range(2048) // 4
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for loss in MINING:
            for jit_compile in (False, True):
                run = tf.function(jit_compile=jit_compile)
                with_gradients(lambda x: loss(labels, x), [x], [tf.ones([])], run)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
        """
    )
    assert int(grown) < 1024**2
