"""A function as `where`, `k` for one call, distinct ids, and the contents of some ids."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference import normal

import tf_normops
from tf_normops.layers import NearestNeighbors

pytestmark = pytest.mark.full

# Each document has 6 chunks that lie close together, but the first has 400.
DOCUMENTS = np.maximum(np.arange(2800) - 394, 0) // 6
KEYS = np.float32(normal((401, 32), "float32")[DOCUMENTS] + normal((2800, 32), "float32", 1) / 9)
ATTRIBUTES = np.stack([np.arange(2800) % 3, np.arange(2800) % 100], 1)  # a tenant and a price
QUERIES = np.float32(KEYS[::600] + 0.01)


def shop(**options):
    index = NearestNeighbors(4, **options)
    index.add(KEYS, DOCUMENTS, ATTRIBUTES)
    return index


def expected(k, price=100, distinct=True):
    eligible = (ATTRIBUTES[:, 0] != 1) & (ATTRIBUTES[:, 1] <= price)
    distances = np.linalg.norm(QUERIES[:, None] - KEYS[eligible], axis=2)
    ranked = DOCUMENTS[eligible][np.argsort(distances, 1)]
    rows = [list(dict.fromkeys(row) if distinct else row)[:k] for row in ranked]
    return [row + [-1] * (k - len(row)) for row in rows]


def affordable(price):
    return lambda attributes: (attributes[:, 0] != 1) & (attributes[:, 1] <= price)


class Service(keras.Layer):
    def __init__(self, index):
        super().__init__()
        self.index = index

    def call(self, queries, price, k):
        return self.index(queries, where=affordable(price[0]), k=k[0])[1]


@pytest.mark.parametrize("distinct", [False, True])
def test_one_trace_serves_every_price_and_k(distinct, form):
    index = shop(distinct_ids=distinct)
    serve = tf.function(lambda price, k: index(QUERIES, where=affordable(price), k=k)[1])
    for price, k in [(100, 1), (40, 9), (0, 30), (-1, 2)]:
        found = serve(tf.constant(price, tf.int64), tf.constant(k))
        np.testing.assert_array_equal(found, expected(k, price, distinct))
    assert serve.experimental_get_tracing_count() == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="k must be from 1"):
        serve(tf.constant(1, tf.int64), tf.constant(0))


def test_under_xla(form):
    index = shop(distinct_ids=True, capacity=3000)
    serve = tf.function(lambda p: index(QUERIES, where=affordable(p), k=5)[1], jit_compile=True)
    for price in (100, 0):
        np.testing.assert_array_equal(serve(tf.constant(price, tf.int64)), expected(5, price))


@pytest.mark.dev
def test_every_export(tmp_path):
    import onnxruntime
    from ai_edge_litert.interpreter import Interpreter

    inputs = [keras.Input((32,)), *(keras.Input((), 1, dtype) for dtype in ("int64", "int32"))]
    model = keras.Model(inputs, Service(shop(distinct_ids=True))(*inputs))
    model([QUERIES, np.int64([1]), np.int32([1])])
    model.export(tmp_path / "fused", verbose=False)
    with tf_normops.portable():
        for name, kind in [("plain", "tf_saved_model"), ("m.onnx", "onnx"), ("m.tflite", "litert")]:
            model.export(str(tmp_path / name), kind, verbose=False)
    loaded = [tf.saved_model.load(tmp_path / name) for name in ("fused", "plain")]
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    runner = Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()
    for price, k in [(100, 3), (0, 25)]:
        values = [QUERIES, np.int64([price]), np.int32([k])]
        by_dtype = {value.dtype.type: value for value in values}
        feed = {name: by_dtype[d["dtype"]] for name, d in runner.get_input_details().items()}
        names = [given.name for given in session.get_inputs()]
        for found in (
            *(module.serve(values) for module in loaded),
            *session.run(None, dict(zip(names, values, strict=True))),
            *runner(**feed).values(),
        ):
            np.testing.assert_array_equal(found, expected(k, price))


def test_a_keras_file_keeps_distinct_ids_and_the_k_of_a_call(tmp_path):
    queries = keras.Input((32,))
    model = keras.Model(queries, shop(distinct_ids=True)(queries, k=np.int64(7))[1])
    assert model.output_shape == (None, 7)
    model.save(tmp_path / "model.keras")
    ids = keras.saving.load_model(tmp_path / "model.keras")(QUERIES).numpy()
    assert [len(set(row)) for row in ids] == [7] * len(QUERIES)


def test_distinct_ids_have_the_distance_and_the_gradient_of_their_best_key(form):
    index, query = NearestNeighbors(3, distinct_ids=True), tf.constant([[1.0]])
    index.add([[5.0], [0], [3], [np.nan]], [7, 7, 8, 8])
    with tf.GradientTape() as tape:
        tape.watch(query)
        distances, ids = index(query)
        first = distances[0, 0]
    np.testing.assert_array_equal([distances[0], ids[0]], [[1, 2, np.inf], [7, 8, -1]])
    assert tape.gradient(first, query) == 1


def test_a_function_on_an_index_without_keys_finds_nothing():
    index = NearestNeighbors(4, distinct_ids=True)
    search = tf.function(lambda: index(QUERIES, where=affordable(100))[1])
    assert (index(QUERIES, where=affordable(100))[1].numpy() == -1).all()
    assert (search().numpy() == -1).all()
    index.add(KEYS, DOCUMENTS, ATTRIBUTES)
    np.testing.assert_array_equal(search(), expected(4))
    index.reset()
    assert (search().numpy() == -1).all()


def test_the_contents_of_some_ids_beside_a_writer():
    index = shop()
    keys, ids, attributes = index.contents({2, 10**9, 1})
    np.testing.assert_array_equal(keys, KEYS[400:412])
    index.update(keys, ids, attributes + np.array([0, 500]))
    assert [len(part) for part in (*index.contents([]), *NearestNeighbors().contents([1]))] == [
        0
    ] * 6

    def read(_):
        return index.contents([1])[2].numpy()

    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(read, range(200))
        for _ in range(60):
            index.update(*index.contents([1, 3]))
    for answer in answers:
        np.testing.assert_array_equal(answer, ATTRIBUTES[400:406] + np.array([0, 500]))


def compiled_on_a_new_index(_):
    index = NearestNeighbors()
    tf.function(lambda: index(QUERIES, where=affordable(1)), jit_compile=True)()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda index: index(QUERIES, k=0), ValueError, "k is 0"),
        (lambda index: index(QUERIES, k=2**40), ValueError, "must be from 1 to"),
        (lambda index: index(QUERIES, k=2.5), TypeError, "k is 2.5"),
        (lambda index: index(QUERIES, k=tf.Variable([1, 2])), ValueError, "must be a scalar"),
        (lambda index: index(QUERIES, where=lambda a: a > 0), ValueError, "one boolean for each"),
        (lambda index: index(QUERIES, where=lambda a: a[:, 0]), ValueError, "has returned int64"),
        (lambda index: index(keras.Input((32,)), where=affordable(1)), TypeError, "could not save"),
        (lambda index: index.contents([0.5]), (TypeError, ValueError), "contents: ids"),
        (compiled_on_a_new_index, ValueError, "no attributes yet"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(shop())
