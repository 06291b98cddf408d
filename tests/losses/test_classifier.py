"""layers.ClassCenters with ArcFaceLoss and CosFaceLoss, and what the older heads refuse."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import eagerly, with_gradients
from op_table import custom_ops
from reference import normal

import tf_normops
from tf_normops import layers, losses

pytestmark = pytest.mark.full

X, LABELS = np.float32(normal((12, 4), "float32")), np.arange(12) % 3
WEIGHTS = np.float32(np.arange(12) % 4)
every_margin = pytest.mark.parametrize(
    ("cls", "function"),
    [(losses.ArcFaceLoss, losses.arcface_loss), (losses.CosFaceLoss, losses.cosface_loss)],
)


@every_margin
@pytest.mark.parametrize("is_direct", [True, False])
@pytest.mark.parametrize("y_true", [LABELS, LABELS[:, None] * 1.0, np.eye(3)[LABELS]])
def test_values_and_gradients_are_those_of_the_function(cls, function, is_direct, y_true):
    head = layers.ClassCenters(3)
    head.build(X.shape)

    def by_class(x):
        return cls(8.0, reduction=None)(y_true, head(x), WEIGHTS)

    def by_function(x):
        return function(LABELS, x, head.centers.value, 8.0) * WEIGHTS

    # Only in a trace does the loss run on the points behind the cosines.
    run = tf.function if is_direct else eagerly
    results = (with_gradients(f, [tf.constant(X)], None, run) for f in (by_class, by_function))
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, 1e-4, 1e-4)


@pytest.mark.parametrize("reduction", ["sum", "mean", "mean_with_sample_weight", None])
@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("masked", [False, True])
def test_it_reduces_as_keras_does(reduction, weights, masked):
    class ByKeras(losses.CosFaceLoss):
        def call(self, y_true, y_pred):
            return super().call(y_true, y_pred)

    x = keras.layers.Masking()(X * (np.arange(12) > 2)[:, None]) if masked else X
    cosines = layers.ClassCenters(3)(x)
    found, expected = (
        cls(4.0, reduction=reduction)(LABELS, cosines, weights)
        for cls in (losses.CosFaceLoss, ByKeras)
    )
    np.testing.assert_allclose(found, expected, 1e-5)


def test_eager_cosines_keep_nothing_alive_and_have_a_gradient():
    head, x = layers.ClassCenters(3), tf.constant(X)
    with tf.GradientTape() as tape:
        cosines = head(x)
        loss = losses.CosFaceLoss(2.0, 0.0)(LABELS, cosines)
    expected = (tf.nn.softmax(2 * cosines) - np.eye(3)[LABELS]) * 2 / len(X)
    np.testing.assert_allclose(tape.gradient(loss, cosines), expected, 1e-5)
    embeddings = weakref.ref(x)
    del x, tape
    gc.collect()
    assert embeddings() is None and not any(map(tf.is_tensor, keras.tree.flatten(vars(cosines))))


@pytest.mark.parametrize("run", [eagerly, tf.function])
def test_no_cosine_passes_one(run, form):
    centers = np.float32(normal((300, 7), "float32"))
    head = layers.ClassCenters(300, centers_initializer=lambda shape, dtype: centers)
    assert np.abs(run(head)(np.vstack([centers, -centers]))).max() == 1


@pytest.mark.parametrize("cls", [losses.ArcFaceLoss, losses.CosFaceLoss])
def test_logits_are_refused(cls):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    model.compile("sgd", cls())
    with pytest.raises(tf.errors.InvalidArgumentError, match="must hold cosines"):
        model.fit(X, LABELS, verbose=0)
    with pytest.raises(ValueError, match=r"must hold cosines.*holds -1\.5"):
        cls()([0], [[0.5, -1.5]])
    assert np.isnan(tf.function(cls(), jit_compile=True)(LABELS, model(X)))
    assert np.isfinite(cls()([0, 1], [[1 + 2**-7, 0], [9, 9]], [1, 0]))
    assert np.isnan(cls()([0], [[np.nan, 0]]))


def test_cosines_of_one_and_absent_samples_have_finite_gradients():
    cosines = tf.constant([[1.0, 0], [-1, 1], [np.nan, 0]])
    loss = losses.ArcFaceLoss(2.0)
    results = with_gradients(lambda y: loss([0, 0, -1], y, [1, 1, 0]), [cosines], None)
    assert all(np.isfinite(result).all() for result in results)


@pytest.mark.parametrize("y_true", [LABELS[:, None], np.eye(3)[LABELS]])
def test_labels_of_unknown_width(y_true):
    cosines, loss = layers.ClassCenters(3)(X) + 0, losses.ArcFaceLoss()
    traced = tf.function(lambda y: loss(y, cosines), [tf.TensorSpec([None, None])])
    np.testing.assert_allclose(traced(np.float32(y_true)), loss(LABELS, cosines), 1e-6)


@pytest.mark.parametrize(
    ("y_true", "message"),
    [
        (LABELS + 1, "from 0 to below 3, but holds 3"),
        (np.eye(4)[LABELS], "class numbers, or one-hot rows of 3"),
        (np.eye(3)[LABELS] * 0.9 + 0.1 / 3, "y_true has a row that is not one-hot"),
    ],
)
def test_bad_labels(y_true, message):
    with pytest.raises(ValueError, match=message):
        losses.CosFaceLoss()(y_true, layers.ClassCenters(3)(X))


def classifier(metrics, jit_compile=False):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), layers.ClassCenters(3)])
    loss = losses.ArcFaceLoss(8.0, 0.2)
    model.compile(keras.optimizers.Adam(0.05), loss, metrics=metrics, jit_compile=jit_compile)
    return model


@pytest.mark.parametrize(("policy", "jit_compile"), [("float32", False), ("mixed_bfloat16", True)])
def test_it_is_an_ordinary_classifier(policy, jit_compile, tmp_path):
    keras.mixed_precision.set_global_policy(policy)
    model, x = classifier(["accuracy"], jit_compile), X / 4 + np.eye(4)[LABELS]
    assert model.evaluate(x, LABELS, sample_weight=np.zeros(12), verbose=0)[0] == 0
    options = {"batch_size": 5, "verbose": 0, "class_weight": {0: 1, 1: 1, 2: 0}}
    untrained = model.get_weights()
    model.fit(x, np.full_like(LABELS, 2), **options)  # a class of weight 0 teaches nothing
    np.testing.assert_equal(model.get_weights(), untrained)
    batch = x[:5], np.array([0, 1, 2, 2, 0])  # and it adds no loss among other classes
    each = losses.ArcFaceLoss(8.0, 0.2, reduction=None)(batch[1], model(batch[0])).numpy()
    (loss,) = model.fit(*batch, **options).history["loss"]
    assert loss == pytest.approx(np.mean(each * (batch[1] < 2)), 0.02 if jit_compile else 1e-5)
    history = model.fit(x, LABELS, epochs=15, validation_data=(x, LABELS), **options).history
    right = model.predict(x, verbose=0).argmax(1) == LABELS
    assert right[LABELS < 2].all()
    assert history["val_accuracy"][-1] == pytest.approx(right.mean())

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.fit(x, LABELS, 5, 30, 0).history["accuracy"][-1] == 1
    with tf_normops.portable():
        loaded.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    np.testing.assert_allclose(
        served.serve(np.float32(x)), loaded(x), 0, 0.02 if jit_compile else 1e-5
    )


@pytest.mark.kernels
@pytest.mark.parametrize("metrics", [None, ["accuracy"]])
def test_a_step_computes_the_cosines_only_for_a_metric(metrics):
    model = classifier(metrics)
    batch = [tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.int64), tf.TensorSpec([None])]
    step = tf.function(lambda *data: model.train_step(data)).get_concrete_function(*batch)
    assert "Normops>PairwiseCrossEntropy" in custom_ops(step)
    needed, waiting = set(), [*(t.op for t in step.outputs), *step.graph.control_outputs]
    while waiting:
        if (op := waiting.pop()) not in needed:
            needed.add(op)
            waiting += [*(t.op for t in op.inputs), *op.control_inputs]
    assert any(op.type == "MatMul" and "class_centers" in op.name for op in needed) == bool(metrics)


def with_head(kind):
    inputs = [keras.Input((4,)), keras.Input((), dtype="int32")]
    embeddings = keras.layers.Dense(4)(inputs[0])
    if kind == "InfoNCE":
        return inputs, embeddings, layers.InfoNCE()(embeddings, inputs[0], inputs[1])
    return inputs, embeddings, getattr(layers, kind)(3)([embeddings, inputs[1]])


@pytest.mark.parametrize("kind", ["ArcFace", "CosFace", "InfoNCE"])
def test_a_head_refuses_what_it_would_ignore(kind):
    inputs, _, each_loss = with_head(kind)
    model, data = keras.Model(inputs, each_loss), ([X, LABELS], LABELS)
    model.compile("sgd")
    model.fit(data[0], verbose=0)  # so that the step has been traced
    weighted = tf.data.Dataset.from_tensors(((X, LABELS), LABELS, WEIGHTS))
    for ignored in (
        lambda: model.fit(data[0], sample_weight=WEIGHTS, verbose=0),
        lambda: model.fit(weighted, shuffle=False, verbose=0),
        lambda: model.fit(*data, class_weight={0: 1, 1: 2, 2: 3}, verbose=0),
        lambda: model.evaluate(data[0], sample_weight=WEIGHTS, verbose=0),
    ):
        with pytest.raises(ValueError, match=rf"no sample_weight.*losses\.{kind}Loss"):
            ignored()
    for metric in ("accuracy", keras.metrics.SparseTopKCategoricalAccuracy()):
        model.compile("sgd", metrics=[metric])
        with pytest.raises(ValueError, match=rf"accuracy means nothing.*losses\.{kind}Loss"):
            model.fit(*data, verbose=0)


def test_a_head_leaves_weights_and_an_accuracy_to_other_outputs():
    inputs, embeddings, each_loss = with_head("ArcFace")
    model = keras.Model(inputs, embeddings + 0 * each_loss[:, None])
    model.compile("sgd", metrics=["accuracy"])
    assert 0 <= model.fit([X, LABELS], LABELS, verbose=0).history["accuracy"][0] <= 1
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert model.fit([X, LABELS], LABELS, sample_weight=WEIGHTS, verbose=0).history["loss"][0] > 0


@pytest.mark.parametrize("kind", ["CosFace", "InfoNCE"])
@pytest.mark.parametrize("inner_dtype", ["float32", "int32"])
def test_labels_that_an_outer_model_has_rounded_are_refused(kind, inner_dtype):
    keras.mixed_precision.set_global_policy("mixed_float16")
    x, labels, weights = keras.Input((4,)), keras.Input((), dtype=inner_dtype), keras.Input(())
    if kind == "CosFace":
        each_loss = layers.CosFace(4000)([x, labels, weights])
    else:
        each_loss = layers.InfoNCE()(x, x, labels, weights=weights)

    class Outer(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = keras.Model([x, labels, weights], each_loss)

        def call(self, inputs):
            return self.inner(inputs)

    model, ones = Outer(), np.ones(2, np.float32)
    assert np.isfinite(model([X[:2], np.int32([2049, 3001]), ones])).all()
    assert np.isfinite(model([X[:2], np.float32([2047, 5]), ones])).all()
    with pytest.raises(ValueError, match="float16, in which labels from 2048 on may have merged"):
        model([X[:2], np.float32([2049, 3001]), ones])
