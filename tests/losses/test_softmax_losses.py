"""InfoNCE, SupCon, ArcFace and CosFace, on the inputs that break hand-written versions."""

import keras
import loss_reference
import numpy as np
import pytest
import tensorflow as tf
from effort import slow
from harness import tensor, with_gradients
from processes import run_forked
from reference import normal

from tf_normops import layers, losses

X, Y = normal((9, 5), "float16"), normal((9, 5), "float16", 1)
LABELS = np.array([0, 1, 0, 2, 1, 0, 3, 2, 0])
WEIGHTS = np.array([1, 2, 0, 1, 0.5, 1, 1, 0, 3])
FLOAT16_LOGITS = 3 * 2**-11  # a GPU rounds both points, and their product
CENTER_LOSSES = [losses.arcface_loss, losses.cosface_loss]


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_low_temperature_in_float16(symmetric, form):
    tolerance = 1000 * FLOAT16_LOGITS if form == "GPU route" else 1e-2
    result = losses.info_nce_loss(
        tensor(X, "float16"), tensor(Y, "float16"), 0.001, symmetric=symmetric
    )
    assert result.dtype == tf.float32
    np.testing.assert_allclose(
        result, loss_reference.info_nce(X, Y, 0.001, symmetric), 0, tolerance
    )
    result = losses.supcon_loss(LABELS, tensor(X, "float16"), 0.001)
    np.testing.assert_allclose(
        result, loss_reference.supcon(LABELS, X, 0.001, np.ones(9)), 0, tolerance
    )


@pytest.mark.parametrize("run", [lambda f: f, tf.function(jit_compile=True)])
def test_a_right_logit_far_above_the_others(run, form):
    for loss in (
        lambda x: losses.info_nce_loss(x, x, 1 / 30, symmetric=True),
        lambda x: losses.arcface_loss(tf.range(4), x, x, 30.0, 0.0),
    ):
        np.testing.assert_allclose(run(loss)(tf.eye(4)), [3 * np.exp(-30)] * 4, 1e-4)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("rows", [9, 1, 0])
@pytest.mark.parametrize("run", [lambda f: f, tf.function(jit_compile=True)])
def test_no_wrong_candidate(rows, symmetric, run, form):
    def loss(x, y):
        return losses.info_nce_loss(x, y, symmetric=symmetric, candidate_ids=np.full(rows, 7))

    results = with_gradients(loss, [tf.constant(X[:rows]), tf.constant(Y[:rows])], None, run)
    assert results[0].shape == (rows,)
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("labels", [[0, 1, 2], [0, 0, 0], [0], []])
def test_supcon_with_nothing_to_learn(labels, form):
    results = with_gradients(
        lambda x: losses.supcon_loss(labels, x), [tf.constant(X[: len(labels)])], None
    )
    assert not any(result.any() for result in results)


def test_ids_that_a_float_would_merge():
    ids, pairs = 2**40 + np.arange(2), np.float32(np.stack([X[:2], Y[:2]], 1))
    expected = loss_reference.info_nce(X[:2], Y[:2], 0.07)
    np.testing.assert_allclose(
        losses.info_nce_loss(X[:2], Y[:2], candidate_ids=ids), expected, 1e-9
    )
    model = keras.Sequential([keras.Input((2, 5)), keras.layers.Identity()])
    model.compile(loss=losses.InfoNCELoss(), jit_compile=True)
    np.testing.assert_allclose(model.evaluate(pairs, ids, verbose=0), expected.mean(), 1e-5)
    with pytest.raises(ValueError, match="may have merged"):
        losses.info_nce_loss(X[:2], Y[:2], candidate_ids=np.float32(ids))


@pytest.mark.parametrize("symmetric", [False, True])
def test_weights_and_masks_in_info_nce(symmetric, form):
    present, loss = WEIGHTS != 0, losses.InfoNCELoss(0.5, symmetric=symmetric, dtype="float64")
    pairs = tf.constant(np.where(present[:, None, None], np.stack([X, Y], 1), np.nan))
    terms = loss_reference.info_nce(X[present], Y[present], 0.5, symmetric)
    value, gradient = with_gradients(
        lambda pairs: loss(np.arange(9), pairs, WEIGHTS), [pairs], None
    )
    np.testing.assert_allclose(value, np.mean(terms * WEIGHTS[present]), 1e-9)
    assert np.isfinite(gradient).all() and not gradient[~present].any()
    pairs._keras_mask = tf.constant(np.stack([present, np.ones(9, bool)], 1))
    np.testing.assert_allclose(loss(np.arange(9), pairs), terms.mean(), 1e-9)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_weights_in_supcon(jit_compile, form):
    def loss(x):
        return losses.SupConLoss(dtype="float64")(LABELS + 2**60, x, WEIGHTS)

    traced = tf.function(loss, [tf.TensorSpec([None, 5], tf.float64)], jit_compile=jit_compile)
    value, gradient = with_gradients(
        traced, [tf.constant(np.where(WEIGHTS[:, None], X, np.nan))], None
    )
    np.testing.assert_allclose(value, loss_reference.supcon(LABELS, X, 0.1, WEIGHTS), 1e-9)
    assert np.isfinite(gradient).all() and not gradient[WEIGHTS == 0].any()


def test_supcon_on_large_collapsed_classes():
    labels, x = np.arange(6000) % 2, np.float32(np.tile(X[:2], (3000, 1)))
    across = np.exp((loss_reference.unit(X[:2]).prod(0).sum() - 1) / 0.1)
    np.testing.assert_allclose(
        losses.supcon_loss(labels, x), np.log(2999 + 3000 * across), 0, 11e-5
    )


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_arcface_at_its_centre_opposite_to_it_and_at_zero(dtype, form):
    tolerance = 64 * FLOAT16_LOGITS if (form, dtype) == ("GPU route", "float16") else 65e-5
    x = tensor([X[0], -X[0], X[0] * 0], dtype)
    loss, *gradients = with_gradients(
        lambda x, c: losses.arcface_loss([0] * 3, x, c), [x, tensor(X, "float32")], None
    )
    right = 64 * np.array([np.cos(0.5), -1 - 0.5 * np.sin(0.5), -np.sin(0.5)])
    others = np.outer([64, -64, 0], loss_reference.unit(X)[1:] @ loss_reference.unit(X)[0])
    np.testing.assert_allclose(
        loss, np.logaddexp(0, loss_reference.logsumexp(others, 1) - right), 0, tolerance
    )
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize("classes", [4, 20_000])
@pytest.mark.parametrize("function", CENTER_LOSSES)
def test_gradients_of_the_centres_the_scale_and_the_margin(function, classes):
    shapes = [(9, 5), (classes, 5), (), ()]
    inputs = [tf.constant(normal(shape, "float64", i) / 4 + 0.5) for i, shape in enumerate(shapes)]
    _, *gradients = with_gradients(
        lambda *inputs: function(LABELS, *inputs), inputs, None, tf.function
    )
    for i, gradient in enumerate(gradients):
        step = normal(shapes[i], "float64", 9) * 1e-6
        ends = [
            np.sum(function(LABELS, *inputs[:i], inputs[i] + s, *inputs[i + 1 :]))
            for s in (step, -step)
        ]
        np.testing.assert_allclose(np.sum(gradient * step), (ends[0] - ends[1]) / 2, 1e-5)


def test_a_temperature_that_is_a_variable_has_a_gradient():
    for loss in (
        lambda t: losses.info_nce_loss(X, Y, t),
        lambda t: losses.supcon_loss(LABELS, X, t),
    ):
        exact, numerical = tf.test.compute_gradient(
            tf.function(loss), [tf.constant(0.5, tf.float64)], 1e-6
        )
        np.testing.assert_allclose(exact, numerical, 1e-6)


@pytest.mark.parametrize(
    ("call", "value", "message"),
    [
        (lambda labels: losses.arcface_loss(labels, X[:2], Y), [0, -1], r"below 9, but holds\W+-1"),
        (lambda labels: losses.cosface_loss(labels, X[:2], Y), [9, 0], r"below 9, but holds\W+9"),
        (lambda labels: losses.cosface_loss(labels, X[:2], Y), [0.5, 0], r"holds\W+0.5"),
        (lambda t: losses.info_nce_loss(X, Y, t), 0.0, r"temperature must be above 0, but is\W+0"),
        (lambda t: losses.supcon_loss(LABELS, X, t), -1.0, r"temperature .* but is\W+-1"),
        (
            lambda p: losses.info_nce_loss(X[:2], Y[:2], sampling_probability=p),
            [1.0, 0.0],
            r"sampling_probability .* holds\W+0",
        ),
        (lambda y: losses.info_nce_loss(X, y), Y[:1], r"queries, 9, but their number is\W+1"),
    ],
)
def test_a_bad_value_is_named_and_under_xla_gives_nan(call, value, message):
    value = tf.constant(value)
    with pytest.raises(ValueError, match=message):
        call(value)
    spec = [tf.TensorSpec([None] * value.shape.rank, value.dtype)]
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        tf.function(call, spec)(value)
    assert np.isnan(tf.function(call, spec, jit_compile=True)(value)).all()


def encoder():
    return keras.Sequential([keras.layers.Dense(16, "relu"), keras.layers.Dense(4)])


def trained_and_reloaded(model, tmp_path, *data):
    history = model.fit(*data, epochs=25, verbose=0).history["loss"]
    assert history[-1] < 0.75 * history[0]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(
        loaded.evaluate(*data, verbose=0), model.evaluate(*data, verbose=0), 1e-5
    )
    return loaded


@pytest.mark.parametrize(
    ("policy", "loss", "x", "y"),
    [
        (
            "mixed_float16",
            losses.InfoNCELoss(0.2, symmetric=True),
            np.stack([X, Y], 1),
            np.arange(9),
        ),
        (
            "mixed_bfloat16",
            losses.InfoNCELoss(2.0, normalize=False),
            np.stack([X, Y], 1),
            np.arange(9),
        ),
        ("mixed_bfloat16", losses.SupConLoss(0.2), X, LABELS),
        ("mixed_float16", losses.supcon_loss, X, LABELS),
    ],
)
def test_a_loss_trains_in_mixed_precision_and_is_saved(policy, loss, x, y, tmp_path):
    keras.mixed_precision.set_global_policy(policy)
    model = keras.Sequential([keras.Input(x.shape[1:]), encoder()])
    model.compile(keras.optimizers.Adam(0.03), loss, jit_compile="b" in policy)
    trained_and_reloaded(model, tmp_path, x, y)


@pytest.mark.parametrize(
    ("policy", "cls"),
    [
        ("mixed_float16", layers.ArcFace),
        ("mixed_bfloat16", layers.CosFace),
        slow("mixed_bfloat16", layers.ArcFace),
    ],
)
def test_a_layer_trains_in_mixed_precision_and_is_saved(policy, cls, tmp_path):
    keras.mixed_precision.set_global_policy(policy)
    inputs = [keras.Input((5,)), keras.Input(())]
    # Labels that 16 bits cannot tell apart, and a scale that is trained.
    head = cls(2100, keras.Variable(8.0, name="scale"), 0.2)
    model = keras.Model(inputs, head([encoder()(inputs[0]), inputs[1]]))
    model.compile(keras.optimizers.Adam(0.05), jit_compile="b" in policy)
    loaded = trained_and_reloaded(model, tmp_path, [X, LABELS + 2049.0])
    assert loaded.layers[-1].scale.numpy() == head.scale.numpy() != 8
    assert model.output.dtype == head.centers.dtype == "float32"


def test_a_layer_weights_its_samples():
    layer, present = layers.CosFace(4, dtype="float64"), WEIGHTS != 0
    result = layer([np.where(present[:, None], X, np.nan), np.where(present, LABELS, -1), WEIGHTS])
    expected = losses.cosface_loss(LABELS, X, layer.centers) * WEIGHTS
    np.testing.assert_allclose(result, expected, 1e-9)
    np.testing.assert_allclose(layer.losses, [np.mean(expected)], 1e-9)


def test_a_margin_in_degrees_is_refused():
    layer = layers.ArcFace(4, margin=3.14)
    for call in (
        lambda: losses.arcface_loss(LABELS, X, Y, margin=28.6),
        lambda: losses.arcface_loss(LABELS, X, Y, margin=tf.constant(28.6)),
        lambda: layers.ArcFace(4, margin=28.6),
        lambda: setattr(layer, "margin", 28.6),
    ):
        with pytest.raises(ValueError, match=r"margin is 28.6, but is in radians.* 0.499 radians"):
            call()


def test_a_file_with_a_margin_in_degrees_loads_with_a_warning():
    config = layers.ArcFace(4).get_config() | {"margin": 28.6}
    with pytest.warns(UserWarning, match="radians"):
        layer = layers.ArcFace.from_config(config)
    assert layer.get_config() == config
    assert np.isfinite(layer([X, LABELS])).all()


def test_making_a_loss_or_a_layer_leaves_tensorflows_settings_open():
    run_forked(
        """
        import tensorflow as tf, tf_normops
        from tf_normops import layers, losses

        for module in (layers, losses):
            for name in filter(lambda name: name[0].isupper(), module.__all__):
                item = getattr(module, name)(*[5] * name.endswith(("Face", "Centers")))
                type(item).from_config(item.get_config())
        tf_normops.callbacks.RetrievalScores([[1.0]], [0])
        with tf_normops.portable(), tf_normops.for_device("GPU"):
            pass
        tf.config.threading.set_intra_op_parallelism_threads(1)
        """
    )
    with pytest.raises(ValueError, match="temperature must be above 0, but is 0"):
        losses.SupConLoss(0)
