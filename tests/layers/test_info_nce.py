"""layers.InfoNCE, and the hard negatives of InfoNCELoss."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import with_gradients
from loss_reference import logsumexp, unit
from reference import normal
from replicas import on_mirrored

from tf_normops.layers import InfoNCE
from tf_normops.losses import InfoNCELoss, info_nce_loss

pytestmark = pytest.mark.full

QUERIES, CANDIDATES = normal((5, 4), "float32"), normal((5, 3, 4), "float32", 1)
IDS = np.array([[1, 2, -1], [2, 9, 1], [3, -1, -1], [-1, 3, 8], [5, 6, 7]])
PROBABILITY = np.where((IDS == -1) & (np.arange(3) > 0), 0, (IDS + 2) / 16)
WEIGHTS = np.array([1, 2, 0, 0.5, 1])


def expected(ids, probability, weights, symmetric, temperature=0.5):
    present = (weights != 0)[:, None] & ((ids != -1) | (np.arange(3) == 0))
    logits = np.einsum(
        "qd,bcd->qbc", unit(QUERIES), unit(CANDIDATES.reshape(-1, 4)).reshape(5, 3, 4)
    )
    logits, losses = logits / temperature, np.zeros(5)
    corrected = logits - np.log(np.where(present, probability, 1))
    for q in np.flatnonzero(weights):
        wrong = present & (ids != ids[q, 0])
        losses[q] = (
            logsumexp(np.r_[corrected[q][wrong], corrected[q, q, 0]], 0) - corrected[q, q, 0]
        )
        if symmetric:
            reverse = logsumexp(np.r_[logits[wrong[:, 0], q, 0], logits[q, q, 0]], 0)
            losses[q] = (losses[q] + reverse - logits[q, q, 0]) / 2
    return losses * weights


@pytest.mark.parametrize("symmetric", [False, True])
def test_hard_negatives_padding_and_absent_queries(symmetric, form):
    absent = (WEIGHTS == 0)[:, None] | (PROBABILITY == 0)
    queries = tf.constant(np.where(absent[:, :1], np.nan, QUERIES), tf.float32)
    candidates = tf.constant(np.where(absent[..., None], np.nan, CANDIDATES), tf.float32)
    head = InfoNCE(0.5, symmetric=symmetric)
    losses, _, dcandidates = with_gradients(
        lambda *points: head(*points, IDS, PROBABILITY, WEIGHTS),
        [queries, candidates],
        [tf.ones(5)],
    )
    np.testing.assert_allclose(losses, expected(IDS, PROBABILITY, WEIGHTS, symmetric), 1e-5)
    np.testing.assert_allclose(head.losses, [losses.sum() / 4], 1e-6)
    np.testing.assert_array_equal(np.abs(dcandidates).sum(2) > 0, ~absent)
    assert np.isfinite(dcandidates).all()

    stacked = tf.concat([queries[:, None], candidates], 1)
    loss = InfoNCELoss(0.5, symmetric=symmetric)
    mean = expected(IDS, 1, WEIGHTS, symmetric).sum() / 4
    np.testing.assert_allclose(loss(IDS, stacked, WEIGHTS), mean, 1e-5)
    np.testing.assert_allclose(loss(np.float32(IDS), stacked, WEIGHTS), mean, 1e-5)


@pytest.mark.parametrize("ids", [[1, 2, 1, -1, 0], ["a", "b", "a", "c", ""]])
@pytest.mark.parametrize("spec", [None, tf.TensorSpec([None, None, 4])])
def test_with_the_right_ids_alone_the_others_are_all_different(ids, spec):
    stacked = tf.constant(np.concatenate([QUERIES[:, None], CANDIDATES], 1), tf.float32)
    loss = tf.function(lambda y: InfoNCELoss(0.5)(tf.constant(ids), y), spec and [spec])
    every_id = np.c_[[1, 2, 1, 3, 0], np.arange(10, 20).reshape(5, 2)]
    np.testing.assert_allclose(loss(stacked), expected(every_id, 1, np.ones(5), False).mean(), 1e-5)


def test_the_function_is_symmetric_with_more_candidates(form):
    flat = CANDIDATES.transpose(1, 0, 2).reshape(-1, 4)
    every_id = np.arange(15).reshape(5, 3)
    found = info_nce_loss(QUERIES, flat, 0.5, symmetric=True)
    np.testing.assert_allclose(found, expected(every_id, 1, np.ones(5), True), 1e-9)


def test_a_masked_query_is_absent_and_a_masked_hard_negative_is_padding():
    mask = np.ones((5, 4), bool)
    mask[0, 0] = mask[1, 1] = mask[2, 3] = False
    ids = np.where(mask[:, 1:], np.arange(15).reshape(5, 3), -1)
    losses = expected(ids, 1, np.array([0, 0, 1, 1, 1]), False)
    stacked = tf.constant(np.concatenate([QUERIES[:, None], CANDIDATES], 1), tf.float32)
    queries, candidates = stacked[:, 0], stacked[:, 1:]
    for points, part in ((stacked, mask), (queries, mask[:, 0]), (candidates, mask[:, 1:])):
        points._keras_mask = tf.constant(part)
    np.testing.assert_allclose(InfoNCE(0.5)(queries, candidates), losses, 1e-5)
    np.testing.assert_allclose(InfoNCELoss(0.5)(np.arange(5), stacked), losses.sum() / 3, 1e-5)


def two_towers(**options):
    inputs = [keras.Input((6,)), keras.Input((2, 6)), keras.Input((2,)), keras.Input((2,))]
    queries, candidates = (keras.layers.Dense(8)(side) for side in inputs[:2])
    head = InfoNCE(0.5, learn_temperature=True, name="head", **options)
    return keras.Model(inputs, head(queries, candidates, inputs[2], sampling_probability=inputs[3]))


def tower_data(rows=70):
    queries, noise = normal((rows, 6), "float32"), normal((rows, 6), "float32", 1)
    # bfloat16 would merge these ids.
    ids = 1000 + np.arange(2 * rows).reshape(rows, 2)
    return [queries, np.stack([queries[:, ::-1], noise], 1), ids, np.full((rows, 2), 0.1)]


@pytest.mark.parametrize(
    ("policy", "jit_compile"),
    [("float32", True), ("mixed_bfloat16", True), ("mixed_float16", False)],
)
def test_fit_learns_the_temperature_and_a_file_keeps_it(policy, jit_compile, tmp_path):
    keras.mixed_precision.set_global_policy(policy)
    model, data = two_towers(), tower_data()
    model.compile(keras.optimizers.Adam(0.05), jit_compile=jit_compile)
    history = model.fit(data, batch_size=32, epochs=12, verbose=0).history["loss"]
    head = model.get_layer("head")
    assert history[-1] < history[0] / 3 and head.temperature < 0.25
    assert model.outputs[0].dtype == head.log_temperature.dtype == "float32"
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.get_layer("head").temperature == head.temperature
    np.testing.assert_array_equal(loaded(data), model(data))


@pytest.mark.parametrize(("initial", "minimum"), [(0.07, 0.01), (0.005, 0.005)])
def test_the_temperature_stops_at_its_limit_and_rises_again(initial, minimum):
    head, optimizer = InfoNCE(initial, learn_temperature=True), keras.optimizers.SGD(1.0)
    points = tf.constant([[1.0, 0.0], [1.0, 0.1]])

    def step(candidates, rate):
        with tf.GradientTape() as tape:
            loss = rate * head(points, candidates)
        optimizer.apply(tape.gradient(loss, head.trainable_weights), head.trainable_weights)

    assert head.temperature == initial
    step(points, 1e4)
    assert head.temperature == pytest.approx(minimum) and head.temperature >= minimum
    step(points[::-1], 0.1)
    assert head.temperature > 1.01 * minimum
    head.log_temperature.assign(-20)
    np.testing.assert_allclose(head(points, points), info_nce_loss(points, points, minimum), 1e-6)


def test_replicas_take_the_step_of_one_device():
    on_mirrored("""
        import tempfile, keras, numpy as np
        from test_info_nce import tower_data, two_towers

        def trained(scope, **options):
            with scope:
                keras.utils.set_random_seed(0)
                model = two_towers(**options)
                model.compile(keras.optimizers.SGD(0.5))
            # The second batch is split unevenly.
            model.fit(tower_data(13), batch_size=8, shuffle=False, verbose=0)
            return model

        for symmetric in (False, True):
            one = trained(tf.device("CPU:0"), symmetric=symmetric)
            two = trained(strategy.scope(), symmetric=symmetric, across_replicas=True)
            for found, wanted in zip(two.get_weights(), one.get_weights(), strict=True):
                np.testing.assert_allclose(found, wanted, 1e-4, 1e-5)
        with tempfile.TemporaryDirectory() as folder:
            two.save(folder + "/model.keras")
            loaded = keras.saving.load_model(folder + "/model.keras")
        assert loaded.layers[-1].temperature == two.layers[-1].temperature != 0.5
    """)


def test_the_class_trains_with_hard_negatives_under_xla_on_replicas_and_from_a_file():
    on_mirrored("""
        import tempfile, keras, numpy as np
        from test_info_nce import InfoNCELoss, normal

        points, ids = normal((13, 4, 6), "float32"), np.arange(39).reshape(13, 3) % 20
        ids[::4, 2] = -1

        def fitted(model):
            model.fit(points, ids, batch_size=8, shuffle=False, verbose=0)
            return model.get_weights()[0]

        def built(scope, jit_compile=False, **options):
            with scope:
                keras.utils.set_random_seed(0)
                model = keras.Sequential([keras.Input((4, 6)), keras.layers.Dense(8)])
                loss = InfoNCELoss(0.5, **options)
                model.compile(keras.optimizers.SGD(0.5), loss, jit_compile=jit_compile)
            return model

        one = built(tf.device("CPU:0"))
        start, wanted = one.get_weights()[0], fitted(one)
        assert np.abs(wanted - start).max() > 0.01
        two = built(strategy.scope(), across_replicas=True)
        for model in (two, built(tf.device("CPU:0"), True)):
            np.testing.assert_allclose(fitted(model), wanted, 1e-4, 1e-5)
        with tempfile.TemporaryDirectory() as folder:
            two.save(folder + "/model.keras")
            loaded = keras.saving.load_model(folder + "/model.keras")
        np.testing.assert_allclose(fitted(loaded), fitted(one), 1e-4, 1e-5)
    """)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: InfoNCE(0), "temperature is 0"),
        (lambda: InfoNCE(keras.Variable(0.1)), "learn_temperature=True"),
        (lambda: InfoNCE()(QUERIES, CANDIDATES[:4]), r"candidates has shape \(4, 3, 4\)"),
        (lambda: InfoNCE()(QUERIES, CANDIDATES[:, :0]), r"candidates has shape \(5, 0, 4\)"),
        (lambda: InfoNCE()(keras.Input((4,)), keras.Input((3,))), r"shape \(None, 3\)"),
        (lambda: InfoNCE()(QUERIES, CANDIDATES, IDS[:, :2]), r"ids has shape \(5, 2\)"),
        (lambda: InfoNCE()(QUERIES, CANDIDATES, None, WEIGHTS), r"probability has shape \(5,\)"),
        (lambda: InfoNCE()(QUERIES, CANDIDATES, None, PROBABILITY), "above 0, but holds 0"),
    ],
)
def test_bad_use(call, message):
    with pytest.raises(ValueError, match=message):
        call()
