"""The CUDA kernels against the reference, on the emulator or on a GPU.

NORMOPS_BACKEND_LIBRARY names the build to test. test_cuda.py and gpu_check.py run this file.
"""

import numpy as np
import pytest
import reference
from backend_checks import (
    EMULATOR,
    LIBRARY,
    check_cosine,
    check_distance,
    check_neighbors,
    check_normalize,
    check_pairwise,
    check_pull,
    check_root_distance,
    normalize,
)
from binding import CudaError, normalization_fields
from reference import (
    DTYPES,
    HARD_KINDS,
    METRICS,
    MODES,
    hard_points,
    magnitude_grid,
    normal,
    stored,
    with_outliers,
)

emulated_only = pytest.mark.skipif(EMULATOR is None, reason="it needs the emulator's settings")
on_gpu_only = pytest.mark.skipif(EMULATOR is not None, reason="too slow to emulate")

# (outer, axis, inner). Sizes that are no multiple of 8 cannot use 16-byte packs in every dtype.
TIERS = {
    "staged short rows": [(700, 3, 1), (300, 1, 1), (300, 4, 1)],
    "staged rows": [(37, 101, 1), (300, 5, 1), (300, 8, 1), (5, 1031, 1)],
    "rows of part of a warp": [(70, 64, 1), (600, 24, 1)],
    "rows of a warp or a block": [(11, 512, 1), (3, 4099, 1), (3, 4096, 1), (2, 8192, 1)],
    "streamed rows": [(3, 32_776, 1), (9, 16_387, 1)],
    "rows over many blocks": [(1, 70_000, 1), (1, 50_001, 1)],
    "staged slabs": [(301, 3, 2), (30, 3, 49), (9, 300, 3), (5, 1, 1001)],
    "columns": [(2, 5, 32), (1, 512, 36), (2, 67, 361), (1, 1, 40)],
    "narrow columns": [(5, 17, 8), (3, 1500, 3)],
    "streamed columns": [(1, 4200, 44), (2, 2100, 33), (1, 20_001, 2), (2, 9000, 3)],
}


@pytest.fixture(autouse=True)
def default_settings():
    yield
    if EMULATOR is not None:
        EMULATOR.processors, EMULATOR.max_blocks, EMULATOR.max_threads = 4, 2**31 - 1, 1024


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tier", TIERS)
def test_normalization(tier, dtype):
    for shape in TIERS[tier]:
        x = normal(shape, dtype)
        check_normalize(x, dtype, norm=True)
        check_normalize(x, dtype, 1e-6, "add_squared", scale=normal(shape[1], "float32"))
        check_normalize(with_outliers(x, dtype), dtype, 0.0, scale=1.5, in_place=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tier", [name for name in TIERS if "rows" in name])
def test_distance(tier, dtype):
    for shape in TIERS[tier]:
        x, y = normal(shape[:2], dtype, 0, 0.25), normal(shape[:2], dtype, 1, 0.25)
        check_distance(x, y, dtype)
        check_distance(x[:1], y, dtype, difference=True)
        check_distance(x, y[:1], dtype, wide_out=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tier", TIERS)
def test_cosine(tier, dtype):
    x, y = (with_outliers(normal(TIERS[tier][0], dtype, seed), dtype) for seed in (0, 1))
    for epsilon in (0.0, 1e-12):
        check_cosine(x, y[::-1], dtype, epsilon)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", HARD_KINDS)
def test_root_of_distance(kind, dtype):
    for shape in [(40, 3), (2, 17_000), (2, 33_000)]:
        x, y = hard_points(kind, shape, dtype, 0), hard_points(kind, (1, shape[1]), dtype, 1)
        check_root_distance(x, y, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", HARD_KINDS)
def test_pairwise(kind, metric, dtype):
    x, y = hard_points(kind, (2, 67, 19), dtype, 0), hard_points(kind, (2, 70, 19), dtype, 1)
    check_pairwise(x, y, dtype, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("length", [0, 1, 16, 128, 300, 20_000])
def test_pairwise_of_any_length(length, metric):
    x = hard_points("duplicates and zeros", (1, 9, length), "float32", 0)
    check_pairwise(x, x, "float32", metric)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("x_shape", "y_rows"), [((2, 67, 70), 37), ((1, 3, 2), 0), ((1, 1, 1), 5000)]
)
def test_pull(x_shape, y_rows, dtype):
    y_shape = (x_shape[0], y_rows, x_shape[2])
    x, y = hard_points("two clusters", x_shape, dtype, 0), hard_points("far", y_shape, dtype, 1)
    check_pull(x, y, dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("rows", "key_rows", "k"), [(70, None, 69), (1, 1000, 3), (67, 130, 1), (3, 300, 2)]
)
def test_neighbors(rows, key_rows, k, metric, dtype):
    queries = hard_points("duplicates and zeros", (rows, 5), dtype, 0) + (key_rows is not None)
    keys = key_rows and hard_points("duplicates and zeros", (key_rows, 5), dtype, 1)
    check_neighbors(queries, keys, dtype, metric, k)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(9, 64, 1), (2, 24, 16)])
def test_misaligned_buffers(shape, dtype):
    x = normal(shape, dtype)
    check_normalize(x, dtype, scale=normal(shape[1], "float32"), skip=1)
    check_distance(x[..., 0], x[:1, :, 0] * 2, dtype, difference=True, skip=1)


@pytest.mark.parametrize("shape", [(9, 64, 1), (9, 5, 1), (2, 17_000, 1)])
def test_one_gradient_only(shape):
    x = normal(shape, "float32")
    for omit in ("dx", "dscale"):
        scale = normal(shape[1], "float32")
        check_normalize(with_outliers(x, "float32"), "float32", 0.0, scale=scale, omit=omit)
    for omit in ("dx", "dy"):
        for rows in (1, len(x)):
            check_distance(x[:rows, :, 0] * 2, x[..., 0], "float32", omit=omit)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("epsilon", [0.0, 1e-12, 1e70])
def test_range(dtype, mode, epsilon):
    x, dy = (np.swapaxes(values, 1, 2) for values in magnitude_grid(dtype, 32))
    check_normalize(x, dtype, epsilon, mode, dy)
    check_normalize(x, dtype, epsilon, mode, dy, norm=True)
    check_normalize(x[..., :-2], dtype, epsilon, mode, dy[..., :-2], scale=[20, 1, 3])


@pytest.mark.parametrize("shape", [(1, 20_000, 1), (1, 5000, 8)])
@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e30), ("float64", 1e-200)])
def test_a_streamed_outlier(shape, dtype, size):
    if EMULATOR is not None:
        EMULATOR.processors = 132
    check_normalize(normal(shape, dtype, 0, size), dtype, 0.0, norm=True, in_place=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("epsilon", [0.0, 1e-12, 1e-6])
def test_zero_vector(dtype, epsilon):
    dy = np.reshape([2, reference.FORMATS[dtype].largest / 2, 1e-3, -1], (2, 2, 1))
    check_normalize(np.zeros((2, 2, 1)), dtype, epsilon, dy=dy, norm=True)


def test_accuracy_does_not_depend_on_length_or_count():
    size = 2**21 if EMULATOR is not None else 2**25
    for shape in [(1, size, 1), (1, size // 8, 2), (size // 16, 4, 1)]:
        x = np.full(shape, 0.7)
        check_normalize(x, "float32", dy=x, scale=2.0)
    x = stored(np.full((1, size), 0.7), "float32")
    check_distance(x, x * 0, "float32")


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("shape", [(9, 3, 1), (3, 1024, 1), (3, 5, 48), (3, 33_000, 1)])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nan_and_inf_stay_in_their_own_vector(dtype, shape, poison):
    x, dy = normal(shape, dtype), normal(shape, dtype, 1)
    clean = normalize(x, dy, dtype, 1e-12, "max_norm")
    x[1, -1, -1] = poison
    others = np.ones(shape, bool)
    others[1, :, -1] = False
    for name, dirty in normalize(x, dy, dtype, 1e-12, "max_norm").items():
        np.testing.assert_array_equal(dirty[others], clean[name][others])
        assert not np.isfinite(dirty[1, :, -1]).all()


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 3), (2, 3, 0)])
def test_empty_tensors(shape):
    x = np.zeros(shape)
    launches = EMULATOR and EMULATOR.launches
    check_normalize(x, "float16", scale=np.ones(shape[1]))
    check_normalize(x, "float16", scale=2.0)
    check_distance(np.zeros((0, 3)), np.ones((1, 3)), "float32")
    check_distance(np.zeros((2, 0)), np.ones((1, 0)), "float32")
    assert launches == (EMULATOR and EMULATOR.launches)
    check_normalize(x, "float64", 0.25, norm=True)


@emulated_only
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(("processors", "max_blocks"), [(1, 2), (132, 2**31 - 1)])
def test_other_devices(tier, processors, max_blocks):
    EMULATOR.processors, EMULATOR.max_blocks = processors, max_blocks
    for shape in TIERS[tier]:
        x = with_outliers(normal(shape, "float32"), "float32")
        check_normalize(x, "float32", 0.0, scale=normal(shape[1], "float32"))


@on_gpu_only
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("tier", TIERS)
def test_a_batch_that_fills_the_card(tier, dtype):
    """The plan for a small batch differs, and a race needs blocks that share a multiprocessor."""
    _, axis, inner = TIERS[tier][0]
    x = with_outliers(normal((2**21 // (axis * inner), axis, inner), dtype), dtype)
    check_normalize(x, dtype, 0.0, norm=True, in_place=True)
    check_normalize(x, dtype, 0.0, scale=normal(axis, "float32"))


@on_gpu_only
def test_a_search_that_fills_the_card():
    queries, keys = normal((150, 3), "float32", 0), normal((30_000, 3), "float32", 1)
    check_neighbors(queries, keys, "float32", "euclidean", 5)


@emulated_only
def test_a_failed_launch_is_reported():
    EMULATOR.max_threads = 32
    with pytest.raises(CudaError, match="invalid configuration"):
        check_normalize(np.ones((2, 2, 1)), "float32")


def test_a_failed_allocation_is_reported():
    x = LIBRARY.upload(np.ones(20_000), "float32")
    fields = normalization_fields("float32", (1, 20_000, 1), 0.0, "max_norm") | {"x": x, "y": x}
    with pytest.raises(CudaError, match="out of device memory"):
        LIBRARY.launcher("normalize", fields, lambda size: None)()


@on_gpu_only
@pytest.mark.parametrize("shape", [(2**21 + 1, 1024, 1), (1, 2**31 + 1024, 1), (1, 4, 2**29 + 256)])
def test_more_than_two_to_the_31_elements(shape):
    size, piece = 2 * int(np.prod(shape)), np.full(2**24, 3, np.float16)
    x = LIBRARY.allocate(size)
    for offset in range(0, size, piece.nbytes):
        LIBRARY.write(x + offset, piece[: (size - offset) // 2])
    LIBRARY.run("normalize", **normalization_fields("float16", shape, 0.0, "max_norm"), x=x, y=x)
    ends = [LIBRARY.download(x + offset, 1024, "float16") for offset in (0, size - 2048)]
    LIBRARY.free_all()
    np.testing.assert_allclose(ends, shape[1] ** -0.5, rtol=1e-3, atol=2.0**-24)
