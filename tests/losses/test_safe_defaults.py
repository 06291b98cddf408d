"""Ordinary mistakes give the right result or an error, and never a silent zero or NaN."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference import normal

import tf_normops
from tf_normops import layers, losses

STACKED = np.float32(normal((6, 3, 4), "float32"))


@pytest.mark.parametrize("dummy", [np.zeros(6), np.full((6, 2), -1), np.array(["x"] * 6)])
@pytest.mark.parametrize("symmetric", [False, True])
def test_a_constant_y_true_counts_as_no_ids(dummy, symmetric):
    loss, weights = losses.InfoNCELoss(symmetric=symmetric), [1, 1, 2, 1, 1, 0]
    expected = loss(np.arange(6), STACKED, weights)
    assert expected > 1
    np.testing.assert_allclose(loss(dummy, STACKED, weights), expected, 1e-6)
    np.testing.assert_allclose(loss([0, 0, 0, 0, 0, 9], STACKED, weights), expected, 1e-6)
    assert loss([0, 0, 0, 0, 9, 9], STACKED, weights) < expected


@pytest.mark.parametrize(("classes", "samples"), [(2, 2), (2, 4), (3, 3), (2, 5), (4, 6), (2, 7)])
def test_every_share_of_a_batch_has_positives_and_negatives(classes, samples):
    labels = np.arange(70) % 5
    batch = labels[next(iter(tf_normops.class_balanced_batches(labels, classes, samples)))]
    for first in range(len(batch) - 3):
        assert 1 < len(set(batch[first : first + 4])) < 4


@pytest.mark.parametrize("by_layer", [False, True])
def test_scores_ask_for_the_tower_of_the_keys(by_layer):
    inputs = [keras.Input((4,)), keras.Input((4,))]
    x, ids = STACKED[:, 0], np.arange(6)

    def fit(towers, **options):
        sides = [tower(side) for tower, side in zip(towers, inputs, strict=True)]
        head = layers.InfoNCE(learn_temperature=True)
        model = keras.Model(inputs, head(*sides) if by_layer else keras.ops.stack(sides, 1))
        model.compile("sgd", None if by_layer else losses.InfoNCELoss())
        scores = tf_normops.callbacks.RetrievalScores(x, ids, x, ids, embedder=towers[0], **options)
        return model.fit([x, x], ids, callbacks=[scores], verbose=0).history["val_recall_at_1"]

    one, other = (keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)]) for _ in range(2))
    with pytest.raises(ValueError, match="key_embedder"):
        fit([one, other])
    assert fit([one, other], key_embedder=other)[0] < fit([one, one])[0] == 1


@pytest.mark.parametrize("policy", ["mixed_float16", "float16"])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_an_input_beyond_float16_is_normalised_before_it_is_rounded(policy, dtype):
    x = tf.constant([[60_000, 80_000]], dtype)
    for layer in (
        layers.L2Normalization(dtype=policy),
        layers.CrossChannelNormalization(scale_initializer=1.0, dtype=policy),
    ):
        np.testing.assert_array_equal(layer(x), np.float16([[0.6, 0.8]]), strict=True)


@pytest.mark.parametrize("label", [-1, 2, np.nan])
def test_contrastive_labels_are_from_0_to_1(label):
    with pytest.raises(ValueError, match=f"from 0 to 1.*holds {label}"):
        losses.contrastive_loss([0.5, label], [1.0, 3.0])
    assert losses.ContrastiveLoss()([1, label], [1.0, 3.0], [1, 0]) == 0.5


@pytest.mark.parametrize(
    ("make", "inputs", "option", "value"),
    [
        (lambda: layers.ArcFace(2), [[tf.eye(2), tf.range(2)]], "num_classes", 3),
        (lambda: layers.ClassCenters(2), [tf.eye(2)], "num_classes", 3),
        (layers.InfoNCE, [tf.eye(2)] * 2, "learn_temperature", True),
        (layers.CrossChannelNormalization, [tf.eye(2)], "channel_shared", True),
        (layers.CrossChannelNormalization, [tf.eye(2)], "axis", 0),
    ],
)
def test_an_option_that_shapes_the_weights_is_fixed_by_building(make, inputs, option, value):
    early, late = make(), make()
    setattr(early, option, value)
    early(*inputs)
    assert early.get_config()[option] == value
    late(*inputs)
    with pytest.raises(ValueError, match=f"{option} cannot be changed once the layer is built"):
        setattr(late, option, value)


@pytest.mark.parametrize("learn", [False, True])
def test_the_temperature_can_be_set(learn):
    sides = [tf.constant(STACKED[:, 0]), tf.constant(STACKED[:, 1])]
    head = layers.InfoNCE(learn_temperature=learn)
    head(*sides)
    head.temperature = 0.005
    assert head.temperature == pytest.approx(0.005) and head.get_config()["temperature"] == 0.005
    np.testing.assert_allclose(head(*sides), losses.info_nce_loss(*sides, 0.005), 1e-5)
    with pytest.raises(ValueError, match="temperature is 0"):
        head.temperature = 0
