"""Random shapes at the CPU kernels. test_sanitizers.py runs it on each sanitized build."""

import numpy as np
import pytest
from backend_checks import (
    check_cosine,
    check_distance,
    check_neighbors,
    check_normalize,
    check_pairwise,
    check_pull,
    check_root_distance,
)
from effort import FULL, generator
from reference import (
    DTYPES,
    HARD_KINDS,
    METRICS,
    MODES,
    compute_dtype,
    hard_points,
    normal,
    with_outliers,
)

every_dtype = pytest.mark.parametrize("dtype", DTYPES)


def sizes(rng, *limits, product):
    """Sizes of every magnitude, often next to a power of two, where the kernels change course."""
    while True:
        exponents = rng.uniform(0, np.log2(limits))
        near_powers = 2 ** np.round(exponents) + rng.integers(-1, 2, len(limits))
        drawn = np.where(rng.random(len(limits)) < 0.5, near_powers, 2**exponents).astype(int)
        if np.prod(np.maximum(drawn, 1)) <= product:
            print(drawn)
            return drawn.tolist()


@every_dtype
def test_along_an_axis(dtype):
    rng = generator(dtype)
    for _ in range(80 if FULL else 20):
        shape = sizes(rng, 3000, 70_000, rng.choice([1, 2000]), product=150_000)
        x, skip = normal(shape, dtype), int(rng.integers(2))
        if outliers := shape[1] > 0 and rng.integers(2):
            x = with_outliers(x, dtype)
        epsilon, mode = rng.choice([0, 1e-12]), rng.choice(MODES)
        options = {"in_place": bool(rng.integers(2)), "skip": skip}
        check_normalize(x, dtype, epsilon, mode, norm=rng.integers(2), **options)
        scale, omit = [1.5, normal(shape[1], "float32")][rng.integers(2)], ["dx", "dscale", None]
        check_normalize(x, dtype, epsilon, mode, scale=scale, omit=rng.choice(omit), **options)
        # A tiny vector that epsilon clamps is not rescaled, so its subnormal products are lost.
        check_cosine(x, normal(shape, dtype, 3), dtype, 0.0 if outliers else epsilon, skip)


@every_dtype
def test_distances_of_rows(dtype):
    rng = generator(dtype)
    for _ in range(80 if FULL else 20):
        rows, length = sizes(rng, 20_000, 70_000, product=150_000)
        shapes = [(rng.choice([rows, rows, 1]), length) for _ in "xy"]
        x, y = (normal(shape, dtype, seed, 0.25) for seed, shape in enumerate(shapes))
        difference, wide_out, skip = rng.integers(2, size=3).tolist()
        check_distance(x, y, dtype, difference, wide_out, rng.choice(["dx", "dy", None]), skip)
        kind = rng.choice(HARD_KINDS)
        x, y = (hard_points(kind, shape, dtype, seed) for seed, shape in enumerate(shapes))
        check_root_distance(x, y, dtype)


@every_dtype
def test_pairs_of_points(dtype):
    rng = generator(dtype)
    for _ in range(80 if FULL else 20):
        batch, n, m, length = sizes(rng, 3, 1500, 5000, 1200, product=500_000)
        kind, metric = rng.choice(HARD_KINDS), rng.choice(METRICS)
        shapes = [(batch, n, length), (batch, m, length)]
        x, y = (hard_points(kind, shape, dtype, seed) for seed, shape in enumerate(shapes))
        check_pairwise(x, y, dtype, metric)
        x, y = (hard_points("duplicates and zeros", shape, dtype, 0) for shape in shapes)
        check_pull(x, y, compute_dtype(dtype))
        if batch > 0 and m > 0:
            check_neighbors(x[0], y[0], dtype, metric, sizes(rng, m, product=m)[0] or 1)
        if batch > 0 and 1 < n < 200:
            check_neighbors(x[0], None, dtype, metric, int(rng.integers(1, n)))
