"""Every pair op offers work to 32 threads at 2,048² pairs. test_sanitizers.py runs it."""

import ctypes

import numpy as np
import pytest
from backend_checks import LIBRARY
from binding import point_fields

every_shape = pytest.mark.parametrize(
    "shape", [(2048, 2048), (10_486, 400), (342, 12_287), (65_536, 64), (200, 21_000), (8, 2**19)]
)


def busy_threads(name, fields, **sizes):
    """`sizes` are in floats, which start as 1. Outputs need no room, as the op stops at once."""
    buffers = {key: LIBRARY.upload(np.ones(size), "float32") for key, size in sizes.items()}
    if name == "pairwise" and "y" not in sizes:
        buffers["y"] = buffers["x"]
    count = ctypes.c_int()
    LIBRARY.call("count_threads_into", ctypes.byref(count))
    LIBRARY.run(name, **fields, **buffers)
    LIBRARY.free_all()
    return count.value


def softmax_threads(name, n, m):
    sizes = {"x": n * 8, "y": m * 8, "bias": m, "x_ids": 2 * n, "y_ids": 2 * m}
    more = {
        "logsumexp": {},
        "logsumexp_grad": {"rows": n, "drows": n, "dx": n * 8, "dy": m * 8},
        "cross_entropy": {"scale": 1},
    }
    fields = {"dtype": 2, "x_rows": n, "y_rows": m, "length": 8}
    return busy_threads(name, fields, **sizes, **more[name])


@every_shape
@pytest.mark.parametrize("name", ["logsumexp", "logsumexp_grad", "cross_entropy"])
def test_a_softmax(name, shape):
    assert softmax_threads(name, *shape) == 32


def test_the_count_notices_too_few_tasks():
    assert 1 <= softmax_threads("logsumexp", 200, 200) <= 4


@every_shape
def test_the_matrix_the_pull_and_the_search(shape):
    (n, m), length = shape, 4
    fields = point_fields("float32", "euclidean", (1, n, length), (1, m, length))
    points = {"x": n * length, "y": m * length}
    assert busy_threads("pairwise", fields, **points) == 32
    assert busy_threads("pull", fields, **points, out=n * length) == 32
    for k in (1, 64):
        assert (
            busy_threads("search", fields | {"k": k}, **points, distances=n * k, indices=2 * n * k)
            == 32
        )


def test_a_set_against_itself():
    fields = point_fields("float32", "euclidean", (1, 2048, 64), (1, 2048, 64))
    assert busy_threads("pairwise", fields, x=2048 * 64) == 32


@pytest.mark.parametrize("classes", [2, 512])
@pytest.mark.parametrize("rule", range(4))
def test_mining(rule, classes):
    labels = LIBRARY.upload(np.arange(2048) % classes, "int64")
    fields = {"dtype": 2, "rule": rule, "rows": 2048, "length": 8, "labels": labels}
    sizes = {"x": 2048 * 8, "dx": 2048 * 8, "weights": 2048, "margin": 1}
    assert busy_threads("mining", fields | {"saves_gradients": True}, **sizes) == 32
