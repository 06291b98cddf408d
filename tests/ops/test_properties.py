"""Seeded random shapes, axes and magnitudes."""

import numpy as np
from harness import check_cross_channel, check_distance, check_l2
from hypothesis import given
from hypothesis import strategies as st
from reference import DTYPES, FORMATS, MODES

dtypes = st.sampled_from(DTYPES)
modes = st.sampled_from(MODES)
epsilons = st.sampled_from([0.0, 1e-30, 1e-12, 1e-6, 0.37])
sizes = st.one_of(st.integers(0, 9), st.integers(1, 70), st.integers(1, 1200))


def shapes(min_rank):
    return st.lists(sizes, min_size=min_rank, max_size=5).filter(
        lambda shape: np.prod(np.maximum(shape, 1)) <= 100_000
    )


@st.composite
def values(draw, shape, dtype, span=1.0):
    """Normal numbers of either sign, and zeros, with exponents in `span` of the dtype's range."""
    form = FORMATS[dtype]
    exponents = st.floats(span * np.log2(form.tiny), span * np.log2(form.largest) - 1)
    low, high = sorted([draw(exponents), draw(exponents)])
    if draw(st.booleans()):
        low = max(low, high - 3)
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    signs = rng.choice([-1, 0, 1], shape, p=[0.45, 0.1, 0.45])
    return signs * np.exp2(rng.uniform(low, high, shape))


@given(st.data(), shapes(0), dtypes, epsilons, modes, st.booleans())
def test_l2_normalize(data, shape, dtype, epsilon, mode, norm):
    rank = len(shape)
    chosen = data.draw(st.permutations(range(rank)))[: data.draw(st.integers(0, rank))]
    axes = [axis - rank * data.draw(st.booleans()) for axis in chosen]
    axis = data.draw(st.sampled_from([axes, None, *axes]))
    x, dy = data.draw(values(shape, dtype)), data.draw(values(shape, dtype))
    check_l2(x, dtype, axis, epsilon, mode, dy, norm)


@given(st.data(), shapes(1), dtypes, epsilons, modes, st.booleans())
def test_cross_channel_norm(data, shape, dtype, epsilon, mode, shared):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    x, dy = data.draw(values(shape, dtype, 0.4)), data.draw(values(shape, dtype, 0.1))
    scale = data.draw(values([] if shared else [shape[axis]], "float16"))
    check_cross_channel(x, dtype, axis, epsilon, mode, dy, scale)


@given(st.data(), shapes(2), dtypes, st.sampled_from(["", "x", "y"]), st.booleans())
def test_squared_l2_distance(data, shape, dtype, broadcast, difference):
    x_shape = [1 if broadcast == "x" else shape[0], *shape[1:]]
    y_shape = [1 if broadcast == "y" else shape[0], *reversed(shape[1:])]
    x, y = data.draw(values(x_shape, dtype, 0.35)), data.draw(values(y_shape, dtype, 0.35))
    check_distance(x, y, dtype, difference)
