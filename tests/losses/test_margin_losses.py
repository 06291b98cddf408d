"""The metric-learning losses against their definitions, written as loops."""

import functools
import json

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from effort import slow
from harness import eagerly, peak_megabytes, tensor, with_gradients
from loss_reference import RULES, euclidean_mining, mining_loss
from op_table import custom_ops
from reference import normal, pairwise
from simd_targets import target as target

import tf_normops
from tf_normops import losses

pytestmark = pytest.mark.full

LABELS = np.array([0, 1, 0, 2, 1, 0, 3, 2, 0])
MINING = [losses.triplet_semihard_loss, losses.triplet_hard_loss, losses.lifted_struct_loss]
CLASSES = [losses.TripletSemiHardLoss, losses.TripletHardLoss, losses.LiftedStructLoss]


BY_RULE = dict(
    zip(RULES, [*MINING[:2], functools.partial(MINING[1], soft=True), MINING[2]], strict=True)
)
P, P_LABELS = np.float32([[0, 0], [2, 0], [1, 0], [5, 0]]), np.array([0, 0, 1, 1])


def by_definition(function, labels, distances, margin):
    rule = next(rule for rule in RULES if BY_RULE[rule] is function)
    return mining_loss(rule, labels, distances, margin)[0]


def check_rule(rule, size, length, classes, dtype, run=eagerly):
    """With a sample in five absent, and weights for the others."""
    rng = np.random.default_rng(size)
    # On a grid, float32's rounding cannot change which negative is chosen.
    x = (
        rng.integers(-40, 40, (size, length)) / 64
        if dtype == "float32"
        else rng.random((size, length))
    )
    labels, weights = rng.integers(classes, size=size), rng.integers(5, size=size) / 2
    loss, dx = with_gradients(
        lambda x: BY_RULE[rule](labels, x, 0.3, sample_weight=weights),
        [tensor(x, dtype)],
        None,
        run,
    )
    expected, gradient = euclidean_mining(rule, labels, x, 0.3, weights)
    tolerance = 1e-10 if dtype == "float64" else 1e-5
    np.testing.assert_allclose(loss, expected, tolerance)
    np.testing.assert_allclose(dx, gradient, 0, tolerance * np.abs(gradient).max())


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_regime_of_the_kernel(target, rule, dtype):
    """(size, length, classes): by differences, by rows, in blocks, and with large classes."""
    for regime in [(7, 3, 2), (4, 20, 2), (150, 70, 40), (130, 17, 2), (60, 300, 5)]:
        check_rule(rule, *regime, dtype)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("jit_compile", [False, True])
def test_every_regime_of_the_stock_form(rule, jit_compile):
    """Classes of up to 4, 8 and 17 samples each have a way, and larger ones are sorted."""
    rng = np.random.default_rng(0)
    x, weights = tf.constant(rng.random((72, 60))), rng.permutation(np.arange(72) % 9) / 2

    @tf.function(jit_compile=jit_compile)
    def step(labels):
        loss = BY_RULE[rule](labels, x, 0.3, sample_weight=weights)
        return loss, tf.gradients(loss, x)[0]

    for class_size in (4, 5, 8, 9, 36):
        labels = rng.permutation(np.arange(72) // class_size)
        with tf_normops.portable():
            loss, dx = step(labels)
        expected, gradient = euclidean_mining(rule, labels, x.numpy(), 0.3, weights)
        np.testing.assert_allclose(loss, expected, 1e-10)
        np.testing.assert_allclose(dx, gradient, 0, 1e-10 * np.abs(gradient).max())


def test_triplets_in_several_rounds():
    """Two classes of 600 have more edges than the kernel keeps at once."""
    x, labels = tf.constant(normal((1200, 2), "float64")), np.arange(1200) % 2
    loss = functools.partial(losses.triplet_semihard_loss, labels)
    with tf_normops.portable():
        expected = with_gradients(loss, [x], None)
    for result, value in zip(with_gradients(loss, [x], None), expected, strict=True):
        np.testing.assert_allclose(result, value, 1e-9, 1e-12)


@pytest.mark.parametrize("function", MINING)
@pytest.mark.parametrize("jit_compile", [False, slow(True)])
def test_values(function, jit_compile, form):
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
        for given in (
            name,
            metric,
            lambda x, metric=metric: tf_normops.pairwise_distance(x, None, metric),
        ):
            np.testing.assert_allclose(function(LABELS, x, distance_metric=given), expected, 1e-9)


@pytest.mark.parametrize("function", MINING)
@pytest.mark.parametrize("labels", [[0, 1, 2], [0, 0, 0], [0], []])
def test_a_batch_with_nothing_to_learn(function, labels, form):
    x = tf.constant([[0.0], [1], [3]])[: len(labels)]
    loss, gradient = with_gradients(lambda x: function(labels, x), [x], [tf.ones([])])
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize("function", MINING)
def test_duplicates_are_finite_and_nan_shows(function, form):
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
    with pytest.raises(ValueError, match=f"{cls.__name__}.*16777216"):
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


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("absent", [100.0, np.nan])
@pytest.mark.parametrize("masked", [False, True])
def test_a_sample_of_weight_zero_or_under_a_mask_is_absent(cls, absent, masked, form):
    def with_one_more(x):
        present = [True] * 4 + [False]
        if masked:
            x._keras_mask = tf.constant(present)
        return cls()([*P_LABELS, 0], x, None if masked else present)

    loss, dx = with_gradients(with_one_more, [tf.constant([*P, np.float32([absent, 0])])], None)
    expected, gradient = with_gradients(lambda x: cls()(P_LABELS, x), [tf.constant(P)], None)
    np.testing.assert_allclose(loss, expected, 1e-6)
    np.testing.assert_allclose(dx, [*gradient, [0, 0]], 1e-6, 1e-7)


def test_a_mask_and_class_weights_arrive_through_fit():
    def first_loss(loss, x, labels, layer, **options):
        model = keras.Sequential(
            [keras.Input((2,)), layer, keras.layers.Dense(2, kernel_initializer="identity")]
        )
        model.compile("sgd", loss)
        return model.fit(x, labels, verbose=0, **options).history["loss"][0]

    padded = np.vstack([P, [[100, 100]]]), np.array([*P_LABELS, 0])
    assert first_loss(losses.TripletSemiHardLoss(), *padded, keras.layers.Masking(100)) == 1
    # The anchors' terms are 2, 2, 4 and 2.
    for weights, expected in (({0: 9, 1: 1}, 10.5), ({0: 1, 1: 9}, 14.5)):
        loss = losses.TripletHardLoss()
        assert (
            first_loss(loss, P, P_LABELS, keras.layers.Identity(), class_weight=weights) == expected
        )


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum", "none"])
@pytest.mark.parametrize("weight", [3, [3], [3] * 4, [[3]] * 4])
def test_a_class_gives_a_scalar_that_equal_weights_multiply(reduction, weight):
    loss = losses.TripletSemiHardLoss(reduction=reduction)(P_LABELS, P, weight)
    assert loss.shape == () and loss == 3


@pytest.mark.parametrize("cls", [*CLASSES, losses.SupConLoss, losses.InfoNCELoss])
def test_a_mean_by_the_weights_is_refused_only_in_a_call_that_has_weights(cls):
    x = np.stack([P, P + 1], 1) if cls is losses.InfoNCELoss else P
    loss = cls.from_config(cls(reduction="mean_with_sample_weight").get_config())
    assert loss(P_LABELS, x) == cls()(P_LABELS, x)
    with pytest.raises(ValueError, match="reduction is 'mean_with_sample_weight'"):
        loss(P_LABELS, x, [10] * 4)


def test_an_absent_pair_may_hold_anything():
    loss, gradient = with_gradients(
        lambda d: losses.ContrastiveLoss()([1, 1], d, [1, 0]), [tf.constant([[1], [np.nan]])], None
    )
    assert loss == 0.5
    np.testing.assert_array_equal(gradient, [[1], [0]])


@pytest.mark.parametrize("cls", [*CLASSES, losses.ContrastiveLoss])
def test_options_are_attributes(cls):
    inputs = (P_LABELS, P[:, 0] if cls is losses.ContrastiveLoss else P)
    loss = cls()
    loss.margin = 3
    reloaded = keras.losses.deserialize(keras.losses.serialize(loss))
    assert loss(*inputs) == reloaded(*inputs) == cls(3)(*inputs) != cls()(*inputs)


@pytest.mark.parametrize(
    "labels", [["a", "a", "b", "b"], [0.0, -0.0, 0.5, 0.5], [True, True, False, False]]
)
def test_kinds_of_label(labels):
    assert losses.triplet_semihard_loss(labels, P) == losses.TripletSemiHardLoss()(labels, P) == 1


def test_the_names_that_addons_gave_the_lifted_loss():
    expected = losses.lifted_struct_loss(y_true=P_LABELS, y_pred=P)
    assert losses.lifted_struct_loss(labels=P_LABELS, embeddings=P) == expected
    with pytest.raises(TypeError, match="either y_true or labels"):
        losses.lifted_struct_loss(P_LABELS, P, labels=P_LABELS)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (losses.TripletSemiHardLoss, {"reduction": "none", "distance_metric": "L2"}),
        (losses.TripletHardLoss, {"reduction": "none", "soft": False, "distance_metric": "L2"}),
        (losses.LiftedStructLoss, {"reduction": "none"}),
        (losses.ContrastiveLoss, {"reduction": "auto"}),
    ],
)
def test_a_file_that_names_a_loss_of_addons(cls, options, tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.save(tmp_path / "model.h5")
    with h5py.File(tmp_path / "model.h5", "r+") as file:
        config = {"name": None, "margin": 3.0, **options}
        recorded = {"loss": {"class_name": f"Addons>{cls.__name__}", "config": config}}
        file.attrs["training_config"] = json.dumps(
            json.loads(file.attrs["training_config"]) | recorded
        )
    loaded = keras.saving.load_model(tmp_path / "model.h5")
    assert type(loaded.loss) is cls and loaded.loss.reduction == "sum_over_batch_size"
    np.testing.assert_allclose(
        loaded.evaluate(P, P_LABELS, verbose=0), cls(3)(P_LABELS, model(P)), 1e-6
    )


@pytest.mark.parametrize(
    ("scope", "size", "length", "class_sizes", "megabytes"),
    [
        slow("contextlib.nullcontext", 16_384, 128, (4, 8192), 300),
        ("tf_normops.portable", 2048, 1, (4, 512), 16 * 12),  # a matrix takes 16
    ],
)
def test_memory(scope, size, length, class_sizes, megabytes):
    setup = f"""
        import contextlib
        from test_margin_losses import MINING
        from tf_normops import _plain_lines as plain

        # The warm-up makes the traces, whose own memory does not depend on the batch.
        specs = tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, {length}])
        traces = [tf.function(plain.with_gradients(loss), specs) for loss in MINING]

        def step(x, class_size):
            for trace in traces:
                with {scope}():
                    trace(tf.range(len(x)) // class_size, x)

        x = tf.random.normal(({size}, {length}))
        step(x[:8], 4)
        """
    assert peak_megabytes(setup, f"for size in {class_sizes}: step(x, size)") < megabytes
