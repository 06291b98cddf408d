"""What users pass to an index: it works, or its error names the argument."""

import json
import uuid
import zipfile

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tf_normops
from tf_normops import ANY
from tf_normops.layers import NearestNeighbors

pytestmark = pytest.mark.full

LINE = np.float32([[0], [1], [2], [3]])


def tenants(**options):
    """The id of a key is its place on the line, and its tenant that number's last bit."""
    index = NearestNeighbors(2, **options)
    index.add(LINE, attributes=[[0], [1], [0], [1]])
    return index


def ids_of(result):
    return np.asarray(result[1]).tolist()


def test_only_any_matches_every_tenant(form):
    index, where = tenants(), np.array([[ANY], [-1], [1]])
    assert ids_of(index(LINE[:1], where=[ANY])) == [[0, 1]]
    message = r"tf_normops.ANY to match them all, but holds\W+-1"
    with pytest.raises(ValueError, match=message):
        index(LINE[:3], where=where)
    with pytest.raises(ValueError, match=message):
        index(keras.Input((1,)), where=[-1])
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        tf.function(index)(LINE[:3], where=tf.constant(where))
    distances, ids = tf.function(index, jit_compile=True)(LINE[:3], where=tf.constant(where))
    np.testing.assert_array_equal(ids, [[0, 1], [-1, -1], [1, 3]])
    np.testing.assert_array_equal(distances, [[0, 1], [np.inf, np.inf], [1, 1]])


def edited_file(model, path, edit):
    """As an earlier release would have written it, whose checks let more pass."""
    model.save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    config = json.dumps(json.loads(members["config.json"]))
    assert edit(config) != config
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {"config.json": edit(config)}).items():
            archive.writestr(name, data)
    return keras.saving.load_model(path)


def test_a_stored_constant_where_of_minus_one_still_matches_all(tmp_path):
    queries = keras.Input((1,))
    model = keras.Model(queries, tenants()(queries, where=[ANY]))
    loaded = edited_file(model, tmp_path / "m.keras", lambda text: text.replace(str(ANY), "-1"))
    assert ids_of(loaded(LINE[:1])) == [[0, 1]]


@pytest.mark.parametrize("argument", ["exclude", "where"])
def test_an_input_of_rank_1_is_refused_but_a_stored_one_loads(argument, tmp_path):
    queries = keras.Input((1,))
    with pytest.raises(ValueError, match=rf"{argument} is an input of shape.*Input\(\(1,\)\)"):
        tenants()(queries, **{argument: keras.Input((), dtype="int64")})
    values = keras.Input((77,), dtype="int64")
    model = keras.Model([queries, values], tenants()(queries, **{argument: values}))
    loaded = edited_file(model, tmp_path / "m.keras", lambda text: text.replace(", 77]", "]"))
    assert ids_of(loaded([LINE[:1], np.array([1])])) == [{"exclude": [0, 2]}.get(argument, [1, 3])]


@pytest.mark.parametrize("kind", ["exclude", "ragged", "where"])
def test_a_filter_with_the_wrong_number_of_rows_in_a_dynamic_batch(kind, form):
    index, argument = tenants(), "where" if kind == "where" else "exclude"
    spec = tf.RaggedTensorSpec if kind == "ragged" else tf.TensorSpec
    signature = [tf.TensorSpec([None, 1]), spec([None, None], tf.int64)]
    search = tf.function(lambda x, values: index(x, **{argument: values}), signature)
    constant = tf.ragged.constant if kind == "ragged" else tf.constant
    for rows in (1, 4):
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"{argument} must have a row"):
            search(LINE[:3], constant([[1]] * rows, tf.int64))


@pytest.mark.parametrize("lists", [[[0, 1, 2], [], [2], [9, 3]], [[], [], [], []]])
def test_a_ragged_exclude_under_xla(lists, form, monkeypatch):
    # Three blocks, the last of which repeats a query.
    monkeypatch.setattr("tf_normops._stock.search.ShortlistSearch._block_queries", lambda _: 3)
    index, queries = tenants(capacity=4), np.r_[LINE, LINE[:3]]
    exclude = tf.ragged.constant(lists + lists[2::-1], tf.int64, ragged_rank=1)
    inputs = [keras.Input((1,)), keras.Input((None,), dtype="int64", ragged=True)]
    model = keras.Model(inputs, index(inputs[0], exclude=inputs[1]))
    model.compile(jit_compile=True)
    expected = index(queries, exclude.to_tensor(-1))
    assert ids_of(model.predict_on_batch([queries, exclude])) == ids_of(expected)


def test_large_attributes_stay_apart():
    index, big = NearestNeighbors(1), 2**60
    frame = pd.DataFrame({"tenant": np.uint64([big + 1, big]), "in stock": [1, 1]})
    index.add(LINE[:2], attributes=frame)
    assert ids_of(index(LINE[:1], where=[big, 1])) == [[1]]
    assert ids_of(index(LINE[:2], where=frame)) == [[0], [1]]


@pytest.mark.parametrize(("dtype", "limit"), [("f2", 2**11), ("f4", 2**24), ("f8", 2**53)])
def test_floats_that_cannot_tell_neighbours_apart_are_refused(dtype, limit):
    index, rounded = tenants(), np.array([[limit]], dtype)
    for argument, call in [
        ("ids", lambda: index.add(LINE[:1], rounded, [[0]])),
        ("attributes", lambda: index.add(LINE[:1], None, pd.DataFrame(rounded))),
        ("ids", lambda: index.remove(list(rounded[0]))),
        ("where", lambda: index(LINE[:1], where=rounded)),
        ("exclude", lambda: index(LINE[:1], exclude=rounded)),
    ]:
        with pytest.raises(ValueError, match=f"{argument} holds {limit} as a float.*neighbours"):
            call()
    index.add(LINE[:1], rounded - 1, [[0]])
    assert index.remove([limit - 1]) == 1


@pytest.mark.parametrize(
    "ids", [{1, 3}, frozenset([1, 3]), {1: 0, 3: 0}.keys(), range(1, 4, 2), pd.Series([3, 1])]
)
def test_containers_of_ids(ids):
    index = tenants()
    assert ids_of(index(LINE[:1], exclude=ids)) == [[0, 2]]
    queries = keras.Input((1,))
    assert ids_of(keras.Model(queries, index(queries, exclude=ids))(LINE[:1])) == [[0, 2]]
    assert index.remove(ids) == 2


@pytest.mark.parametrize(
    "exclude",
    [
        [{0, 1}, set()],
        pd.Series([[0, 1], []], index=[7, 5]),
        pd.Series([np.array([0, 1]), np.array([3])]),
        pd.DataFrame([[0, 1], [3, -1]]),
    ],
)
def test_containers_of_lists(exclude):
    assert ids_of(tenants()(LINE[:2], exclude=exclude)) == [[2, 3], [1, 0]]
    assert ids_of(tf_normops.nearest_neighbors(LINE[:2], LINE, 2, exclude=exclude))[0] == [2, 3]


@pytest.mark.parametrize(
    "points", [pd.Series(list(LINE)), pd.Series(LINE.tolist()), pd.DataFrame(LINE)]
)
def test_containers_of_points(points):
    index = NearestNeighbors(1)
    assert ids_of(index(points)) == [[-1]] * 4
    index.add(points, pd.Series([5, 6, 7, 8]))
    assert ids_of(index(points)) == [[5], [6], [7], [8]]
    assert ids_of(tf_normops.nearest_neighbors(points, points)) == [[0], [1], [2], [3]]


def test_booleans_are_attributes():
    index = NearestNeighbors(1)
    index.add(LINE[:2], attributes=pd.DataFrame({"shop": [5, 5], "in stock": [False, True]}))
    index.add(LINE[2:3], attributes=[[6, True]])
    assert ids_of(index(LINE[:1], where=[5, True])) == [[1]]
    assert ids_of(index(LINE[:1], where=[6, np.True_])) == [[2]]


def test_no_keys_can_be_added_to_any_index():
    unused, emptied = NearestNeighbors(), tenants()
    emptied.reset()
    for index in (NearestNeighbors(), tenants()):
        size = index.size
        index.add(*unused.contents())
        index.add([], [], [])
        index.add(*emptied.contents())
        index.add(LINE[:1], attributes=[[0]])
        assert index.size == size + 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda index: index.add(LINE * 1j), TypeError, "keys has dtype complex"),
        (lambda index: index.add([["a"]]), TypeError, "keys has dtype string"),
        (lambda index: index.add([[1.0], [2.0, 3.0]]), ValueError, "keys must be numbers, in rows"),
        (lambda index: index.add(pd.Series([LINE[0], None])), (TypeError, ValueError), "keys must"),
        (lambda index: index(LINE * 1j), TypeError, "queries has dtype complex"),
        (lambda index: index.add(LINE[:1], [uuid.UUID(int=1)]), TypeError, "ids must be.*UUID"),
        (lambda index: index.remove(uuid.UUID(int=1)), TypeError, "ids must be.*UUID"),
        (lambda index: index.add(LINE[:2], {1, 2}), TypeError, "ids is a set"),
        (lambda index: index.add(LINE[:1], [1], [[None]]), TypeError, "attributes must be.*None"),
        (lambda index: index(LINE, where={1}), TypeError, "where is a set"),
        (lambda index: index(LINE[:1], where=[{1, 0}]), TypeError, "where is a set"),
        (lambda index: index(LINE, exclude=[uuid.UUID(int=1)]), TypeError, "exclude must be"),
    ],
)
def test_what_cannot_work_is_named(call, error, message):
    index = tenants()
    with pytest.raises(error, match=message):
        call(index)
    assert index.size == 4
