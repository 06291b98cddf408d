"""retrieval_scores, its callback, and class_balanced_batches."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import peak_megabytes
from reference import normal
from replicas import on_mirrored

import tf_normops
from tf_normops import class_balanced_batches, retrieval_scores
from tf_normops._retrieval import scores

X = normal((90, 2), "float64")
LABELS = np.minimum(np.random.default_rng(0).geometric(0.3, 90), 40)


def test_scores_by_their_definitions(monkeypatch, form):
    monkeypatch.setattr(scores, "_BLOCK_COORDINATES", 2**14)
    rows = []
    for i, label in enumerate(LABELS):
        order = [j for j in np.argsort(np.linalg.norm(X - X[i], axis=1)) if j != i]
        hits = LABELS[order] == label
        if count := hits.sum():
            precisions = [hits[: n + 1].mean() for n in range(count) if hits[n]]
            rows.append(
                [hits[0], hits[:5].any(), True, hits[:count].mean(), sum(precisions) / count]
            )
    assert len(rows) < len(X)
    names = ["recall_at_1", "recall_at_5", "recall_at_500", "r_precision", "map_at_r"]
    expected = dict(zip(names, np.mean(rows, 0), strict=True))
    assert retrieval_scores(X, LABELS[:, None], ks=(1, 5, 500)) == pytest.approx(expected)


def test_string_labels_and_nan():
    words = [f"class {label}" for label in LABELS]
    expected = retrieval_scores(X[:30], LABELS[:30], X[30:], LABELS[30:], metric="dot")
    assert (
        retrieval_scores(X[:30], words[:30], X[30:], tf.constant(words[30:]), metric="dot")
        == expected
    )
    for bad in (np.nan, np.inf, -np.inf):
        assert np.isnan(list(retrieval_scores(np.where(X > 2, bad, X), LABELS).values())).all()


def test_large_labels_of_different_types_are_compared_exactly():
    expected = retrieval_scores(X[:30], LABELS[:30], X[30:], LABELS[30:])
    large = LABELS + 2**62
    assert retrieval_scores(X[:30], large[:30], X[30:], np.uint64(large[30:])) == expected
    listed = [int(label) + 2**63 if label > 1 else -1 for label in LABELS]
    assert retrieval_scores(X[:30], listed[:30], X[30:], listed[30:]) == expected


def test_numbers_beside_strings_are_refused():
    with pytest.raises(TypeError, match="key_labels holds strings and query_labels numbers"):
        retrieval_scores(X, LABELS, X, LABELS.astype(str))
    with pytest.raises(TypeError, match="query_labels mixes strings"):
        retrieval_scores(X[:2], [1, "1"])


def test_memory_does_not_grow_with_the_queries():
    """Each of these has 6,000 keys in its class."""
    setup = "x, labels = tf.random.normal((60_000, 32)), np.arange(60_000) % 10"
    assert (
        peak_megabytes(setup, "tf_normops.retrieval_scores(x[:3000], labels[:3000], x, labels)")
        < 150
    )


def test_early_stopping_on_the_callback():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.compile(keras.optimizers.SGD(0.0), tf_normops.losses.TripletHardLoss())
    callbacks = [
        tf_normops.callbacks.RetrievalScores(X[:30], LABELS[:30], X[30:], LABELS[30:], ks=(2,)),
        keras.callbacks.EarlyStopping("val_map_at_r", mode="max", patience=2),
    ]
    history = model.fit(X, LABELS, epochs=9, callbacks=callbacks, verbose=0).history
    expected = retrieval_scores(model(X[:30]), LABELS[:30], model(X[30:]), LABELS[30:], ks=(2,))
    for name, score in expected.items():
        assert history[f"val_{name}"] == pytest.approx([score] * 3)


def logged(*arguments, **options):
    """By a model that changes nothing, after each of two epochs."""
    embedder = keras.Sequential([keras.Input((2,)), keras.layers.Identity()])
    callback = tf_normops.callbacks.RetrievalScores(*arguments, **options)
    callback.set_model(embedder)
    epochs = [{}, {}]
    for epoch, logs in enumerate(epochs):
        callback.on_epoch_end(epoch, logs)
    assert epochs[0] == pytest.approx(epochs[1])
    return {name.removeprefix("val_"): score for name, score in epochs[0].items()}


def dataset(*parts, shuffled=False):
    samples = tf.data.Dataset.from_tensor_slices(parts if len(parts) > 1 else parts[0])
    return (samples.shuffle(99) if shuffled else samples).batch(7)


class ShufflingBatches(keras.utils.PyDataset):
    order = np.arange(len(X))

    def __len__(self):
        return 3

    def __getitem__(self, batch):
        return X[self.order[batch::3]], LABELS[self.order[batch::3]]

    def on_epoch_end(self):
        self.order = np.random.permutation(len(X))


def test_a_shuffled_dataset_brings_its_own_labels():
    expected = pytest.approx(retrieval_scores(X, LABELS))
    assert logged(dataset(X, LABELS, shuffled=True)) == expected
    assert logged(dataset(X, LABELS.astype(str), np.ones(len(X)), shuffled=True)) == expected
    assert logged(ShufflingBatches()) == expected
    keys = dataset(X[30:], LABELS[30:], shuffled=True)
    expected = retrieval_scores(X[:30], LABELS[:30], X[30:], LABELS[30:])
    assert logged(X[:30], LABELS[:30], keys) == pytest.approx(expected)


def test_a_dataset_of_one_order_takes_labels_and_exclusions_by_position():
    assert logged(dataset(X), LABELS) == pytest.approx(retrieval_scores(X, LABELS))
    expected = retrieval_scores(X, LABELS, exclude=[1, 2])
    assert logged(dataset(X, LABELS), exclude=[1, 2]) == pytest.approx(expected)
    augmented = dataset(X, LABELS).map(lambda x, y: (x + tf.random.uniform([], dtype=x.dtype), y))
    tf_normops.callbacks.RetrievalScores(augmented, LABELS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"x": dataset(X, LABELS, shuffled=True), "y": LABELS}, "orders.*y goes by"),
        (lambda: {"x": dataset(X, LABELS * 0, shuffled=True), "y": LABELS}, "orders.*y goes by"),
        (lambda: {"x": dataset(X, shuffled=True), "y": LABELS}, "orders.*y goes by"),
        (lambda: {"x": ShufflingBatches(), "y": LABELS}, "orders.*y goes by"),
        (
            lambda: {"x": X, "y": LABELS, "keys": ShufflingBatches(), "exclude": [1]},
            "over keys.*exclude goes by",
        ),
        (lambda: {"x": X}, "y is None"),
        (lambda: {"x": dataset(X)}, "y is None"),
        (lambda: {"x": X, "y": LABELS, "keys": X}, "key_labels is None"),
        (lambda: {"x": dataset(X, LABELS).repeat()}, "endless"),
    ],
)
def test_labels_that_could_not_be_matched_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        tf_normops.callbacks.RetrievalScores(**arguments())


def test_a_dataset_is_scored_once_on_two_replicas():
    on_mirrored(
        """
        import keras, pytest, tf_normops
        from test_retrieval import LABELS, X, dataset

        with strategy.scope():
            model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
            model.compile("sgd", tf_normops.losses.TripletHardLoss())
        scores = tf_normops.callbacks.RetrievalScores(dataset(X, LABELS, shuffled=True))
        history = model.fit(X[:16], LABELS[:16], callbacks=[scores], verbose=0).history
        expected = tf_normops.retrieval_scores(model(X), LABELS)["map_at_r"]
        assert history["val_map_at_r"] == pytest.approx([expected])
        """
    )


def test_batches_are_balanced_distinct_and_even():
    labels = np.repeat(["a", "b", "c", "d"], [1, 3, 4, 9])
    batches = [batch.numpy() for batch in class_balanced_batches(labels, 2, 4, seed=1).take(2000)]
    for batch in batches:
        names, counts = np.unique(labels[batch], return_counts=True)
        assert len(set(batch)) == len(batch) and len(names) == 2
        assert list(counts) == [min(4, np.sum(labels == name)) for name in names]
    shares = np.bincount(np.concatenate(batches)) / 2000
    np.testing.assert_allclose(shares, [1 / 2] * 8 + [2 / 9] * 9, atol=0.04)


def test_batches_follow_the_seed_and_never_end():
    def first(seed):
        return [
            batch.numpy().tolist()
            for batch in class_balanced_batches(LABELS, 3, 2, seed=seed).take(5)
        ]

    assert first(1) == first(1) != first(2)
    assert class_balanced_batches(LABELS, 3, 2).cardinality() == tf.data.INFINITE_CARDINALITY


@pytest.mark.parametrize("seed", [None, 1])
def test_each_epoch_has_new_batches_and_a_run_can_be_repeated(seed):
    def run():
        keras.utils.set_random_seed(3)
        seen, batches = [], class_balanced_batches(np.arange(2000) % 50, 4, 4, seed=seed).take(5)
        model = keras.Sequential([keras.Input(()), keras.layers.Identity()])
        model.compile(
            loss=lambda y, _: seen.append(y.numpy().tolist()) or y * 0.0, run_eagerly=True
        )
        model.add_weight(shape=(), initializer="zeros", regularizer="l2")
        model.fit(batches.map(lambda rows: (rows, rows)), epochs=4, verbose=0, shuffle=False)
        return [batch for batch in seen if len(batch) == 16][-20:]

    batches = run()
    assert len({str(batch) for batch in batches}) == 20 and run() == batches


def test_full_batches_leave_small_classes_out():
    labels = np.repeat(["a", "b", "c", "d"], [1, 4, 3, 9])
    batches = class_balanced_batches(labels, 2, 4, full_batches=True)
    assert batches.element_spec.shape == [8]
    assert set(np.concatenate(list(batches.take(50)))) == set(
        np.flatnonzero(np.isin(labels, ["b", "d"]))
    )
    with pytest.raises(ValueError, match="classes that have 4 samples or more, 2"):
        class_balanced_batches(labels, 3, 4, full_batches=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: retrieval_scores(X, LABELS[1:]), "query_labels has 89 values"),
        (lambda: retrieval_scores(X, LABELS, X), "they go together"),
        (lambda: retrieval_scores(X, np.arange(90)), "no query has a key of its own class"),
        (lambda: retrieval_scores(X, LABELS, ks=(0,)), r"ks is \(0,\)"),
        (lambda: retrieval_scores(X, X), r"query_labels has shape \(90, 2\)"),
        (lambda: class_balanced_batches([0, 1], 3, 1), "classes_per_batch is 3, .* 2"),
        (lambda: class_balanced_batches([0, 1], 1, 0), "samples_per_class is 0"),
        (lambda: class_balanced_batches([0, np.nan], 1, 1), "holds NaN"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


ALL_SCORES = ["recall", "r_precision", "map_at_r", "share_found", "mrr", "ndcg"]


def scores_by_definition(queries, labels, keys, key_labels, exclude, k):
    rows = []
    for query, label, excluded in zip(queries, labels, exclude, strict=True):
        order = [i for i in np.argsort(((keys - query) ** 2).sum(1)) if i not in excluded]
        ranks = 1 + np.flatnonzero(key_labels[order] == label)
        if r := len(ranks):
            top, best = ranks[ranks <= k], np.arange(1, min(r, k) + 1)
            precision = sum((i + 1) / rank for i, rank in enumerate(ranks) if rank <= r) / r
            ndcg = np.sum(1 / np.log2(1 + top)) / np.sum(1 / np.log2(1 + best))
            rows.append(
                [
                    len(top) > 0,
                    np.mean(ranks <= r),
                    precision,
                    len(top) / r,
                    max(1 / top, default=0),
                    ndcg,
                ]
            )
    return np.mean(rows, 0), len(queries) - len(rows)


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("kind", ["none", "ragged", "dense", "shared"])
def test_every_score_with_exclusions(kind, own, form):
    rng = np.random.default_rng(0)
    queries, labels = rng.random((30, 2)), rng.integers(9, size=30)
    keys, key_labels = (queries, labels) if own else (rng.random((25, 2)), rng.integers(8, size=25))
    dense = rng.integers(-1, 25, (30, 12))
    given, rows = {
        "none": (None, [[]] * 30),
        "ragged": [[row[: i % 13] for i, row in enumerate(dense)]] * 2,
        "dense": (dense, dense),
        "shared": (dense[0], dense[[0] * 30]),
    }[kind]
    rows = [[*row, i if own else -1] for i, row in enumerate(rows)]
    expected, left_out = scores_by_definition(queries, labels, keys, key_labels, rows, 20)
    with contextlib.nullcontext() if own else pytest.warns(match=f"{left_out} of 30 queries"):
        sides = (None, None) if own else (keys, key_labels)
        found = tf_normops.retrieval_scores(
            queries, labels, *sides, ks=[20], scores=ALL_SCORES, exclude=given
        )
    assert list(found) == [
        "recall_at_20",
        "r_precision",
        "map_at_r",
        "share_found_at_20",
        "mrr_at_20",
        "ndcg_at_20",
    ]
    np.testing.assert_allclose(list(found.values()), expected)


def test_scores_with_a_k_search_no_deeper(monkeypatch):
    depths = []

    def search(queries, keys, k, *args, **kwargs):
        depths.append(k)
        return tf_normops.nearest_neighbors(queries, keys, k, *args, **kwargs)

    monkeypatch.setattr("tf_normops._retrieval.scores.nearest_neighbors", search)
    tf_normops.retrieval_scores(np.eye(50), np.arange(50) % 2, ks=[1, 3], scores=["mrr", "ndcg"])
    assert depths == [3]
    with pytest.raises(ValueError, match="scores is 'precision'"):
        tf_normops.retrieval_scores(np.eye(2), [0, 0], scores=["precision"])


@pytest.mark.parametrize(
    ("patience", "verbose", "has_bar"), [(0, 1, True), (0, 0, False), (99, 1, False)]
)
def test_the_callback_with_two_towers_and_its_progress_bar(
    patience, verbose, has_bar, monkeypatch, capsys
):
    monkeypatch.setattr("tf_normops.callbacks._SECONDS_WITHOUT_A_BAR", patience)
    towers = [
        keras.Sequential([keras.Input((4,)), keras.layers.Rescaling(sign)]) for sign in (1.0, -1.0)
    ]
    x, ids = np.eye(4), np.arange(4)
    callback = tf_normops.callbacks.RetrievalScores(
        x,
        ids,
        -x,
        ids,
        scores=["mrr"],
        exclude=[[1], [2], [3], [0]],
        embedder=towers[0],
        key_embedder=towers[1],
    )
    callback.set_params({"verbose": verbose})
    callback.on_epoch_end(0, logs := {})
    assert logs == {"val_mrr_at_1": 1.0}
    assert ("4/4" in capsys.readouterr().out) == has_bar


def test_a_shared_exclude_is_not_copied_for_each_query(monkeypatch):
    lists = []

    def search(*arguments, exclude):
        lists.append(int(tf.size(exclude)))
        return tf_normops.nearest_neighbors(*arguments, exclude=exclude)

    monkeypatch.setattr(scores, "nearest_neighbors", search)
    retrieval_scores(X, LABELS, exclude=np.arange(50))
    assert 0 < sum(lists) <= len(X)  # each query's own index
