"""The ops in NumPy, and the contract's tolerances. It imports no TensorFlow.

Everything is computed in long double, whose range holds the square of any float64.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

MODES = ("max_squared", "max_norm", "add_squared")
DTYPES = ("float16", "bfloat16", "float32", "float64")


class Format(NamedTuple):
    precision: int  # bits of significand
    tiny: float  # the smallest normal number
    largest: float


FORMATS = {
    "float16": Format(11, 2.0**-14, 65504.0),
    "bfloat16": Format(8, 2.0**-126, (2 - 2.0**-7) * 2.0**127),
    "float32": Format(24, 2.0**-126, float(np.finfo(np.float32).max)),
    "float64": Format(53, 2.0**-1022, float(np.finfo(np.float64).max)),
}


def compute_dtype(dtype):
    return "float64" if dtype == "float64" else "float32"


def wide(values):
    values = np.asarray(values)
    return (
        values if values.dtype == np.longdouble else values.astype(np.float64).astype(np.longdouble)
    )


def stored(values, dtype):
    """`values` rounded to `dtype`, as float64."""
    values = np.asarray(values, np.float64)
    with np.errstate(over="ignore"):
        if dtype != "bfloat16":
            return values.astype(dtype).astype(np.float64)
        mantissa, exponent = np.frexp(values)
        return stored(np.ldexp(np.rint(mantissa * 256) / 256, exponent), "float32")


def normal(shape, dtype, seed=0, spread=1.0):
    return stored(np.random.default_rng(seed).standard_normal(shape) * spread, dtype)


def with_outliers(x, dtype):
    """Makes some vectors along axis 1 zero, some too large to square and some too small."""
    form = FORMATS[dtype]
    factors = np.resize([1, form.largest / 8, 1, 0, form.tiny * 2**12, 1, 1], x[:, 0].shape)
    x = x * factors[:, None]
    return np.where(np.abs(x) < form.tiny, 0, x)


def magnitude_grid(dtype, steps):
    """x and dy of shape (steps, steps, 3): each magnitude of one against each of the other."""
    form = FORMATS[dtype]
    sizes = np.exp2(np.linspace(np.log2(form.tiny), np.log2(form.largest / 4), steps))
    x_sizes, dy_sizes = np.meshgrid(sizes, sizes, indexing="ij")
    return x_sizes[..., None] * [1, -3.9, 2.2], dy_sizes[..., None] * [3.9, 1, -1.7]


class Truth(NamedTuple):
    """A result, with the size that the contract measures its error against."""

    value: np.ndarray
    size: np.ndarray
    tolerance: float  # in float32

    def reshaped(self, shape):
        return Truth(np.reshape(self.value, shape), np.reshape(self.size, shape), self.tolerance)

    def times(self, factor):
        return Truth(self.value * factor, self.size * np.abs(factor), self.tolerance)

    def check(self, actual, dtype, what=""):
        actual = wide(actual)
        assert actual.shape == self.value.shape, f"{what}: {actual.shape} != {self.value.shape}"
        form = FORMATS[dtype]
        allowed = self.size * (1e-12 if dtype == "float64" else self.tolerance)
        if form.precision < 24:  # one unit in the last place
            exponent = np.frexp(np.maximum(np.abs(self.value), form.tiny))[1]
            allowed = allowed + np.ldexp(np.longdouble(1), exponent - form.precision)
        if dtype != "float16":  # subnormal results may be flushed
            allowed = allowed + form.tiny
        with np.errstate(invalid="ignore"):
            close = np.abs(actual - self.value) <= allowed
            overflows = np.isinf(actual) & (np.sign(actual) * self.value + allowed >= form.largest)
        wrong = ~(close | overflows)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            raise AssertionError(
                f"{what}: {wrong.sum()} of {wrong.size} wrong; at {at}, {actual[at]} "
                f"is not {self.value[at]} ± {np.broadcast_to(allowed, wrong.shape)[at]}"
            )


def _relative(value):
    return Truth(np.asarray(value), np.abs(value), 1e-6)


def _with_zero_vector_rule(dx, is_zero, norm, dtype):
    """A zero vector's gradient is 0 where 1 / norm does not fit, and where it overflows itself."""
    largest = FORMATS[dtype].largest
    overflows = (norm * largest < 1) | (np.abs(dx) > largest)
    return np.where(is_zero & overflows, 0, dx)


def normalize(x, axis, epsilon, mode, dtype, scale=None, dy=None, dnorm=None):
    """Truths for y and norm; with `dy`, for dx too; with `scale` as well, for dscale."""
    x = wide(x)
    axes = tuple(range(x.ndim)) if axis is None else tuple(np.atleast_1d(axis).astype(int))

    def total(terms):
        return np.sum(terms, axis=axes, keepdims=True)

    squares = total(x * x)
    floor = np.longdouble(epsilon) ** (2 if mode == "max_norm" else 1)
    clamped = (squares < floor) & (mode != "add_squared")
    norm = np.sqrt(squares + floor if mode == "add_squared" else np.maximum(squares, floor))
    divisor = np.where(norm == 0, 1, norm)
    unit = x / divisor
    gain = np.longdouble(1) if scale is None else wide(scale)
    if gain.ndim:
        gain = np.expand_dims(gain, [i for i in range(x.ndim) if i != axes[0] % x.ndim])
    truths = {"y": _relative(gain * unit), "norm": _relative(norm)}
    if dy is None:
        return truths

    dy = wide(dy)
    dnorm = np.longdouble(0) if dnorm is None else wide(dnorm)
    g = dy * gain
    dx = np.where(clamped, g / divisor, (g - unit * total(g * unit)) / divisor + dnorm * unit)
    dx = _with_zero_vector_rule(dx, squares == 0, norm, dtype)
    size = np.where(norm == 0, 0, np.sqrt(total(g * g)) / divisor + np.abs(dnorm))
    truths["dx"] = Truth(dx, size, 1e-5)
    if scale is not None:
        others = tuple(i for i in range(x.ndim) if not gain.ndim or i != axes[0] % x.ndim)
        terms = dy * unit
        truths["dscale"] = Truth(np.asarray(terms.sum(others)), np.abs(terms).sum(others), 1e-5)
    return truths


def _sigmoid(z):
    return np.exp(-np.logaddexp(0, -z))


class Activation(NamedTuple):
    value: Callable
    slope: Callable
    kinks: tuple[float, ...] = ()
    curvature: float = 0  # the most that the slope changes by for each unit


# In the order of the back end's enum.
ACTIVATIONS = {
    None: Activation(lambda z: z, np.ones_like),
    "relu": Activation(lambda z: np.maximum(z, 0), lambda z: z > 0, (0,)),
    "relu6": Activation(lambda z: np.clip(z, 0, 6), lambda z: (z > 0) & (z < 6), (0, 6)),
    "silu": Activation(
        lambda z: z * _sigmoid(z), lambda z: _sigmoid(z) * (1 + z * _sigmoid(-z)), (), 1 / 2
    ),
    "hard_silu": Activation(
        lambda z: z * np.clip(z + 3, 0, 6) / 6,
        lambda z: np.where(np.abs(z) < 3, z / 3 + 0.5, z > 0),
        (-3, 3),
        1 / 3,
    ),
}


def near_kinks(z, activation):
    """Where the Truth `z` is so close to a kink that either slope is right."""
    distances = [np.abs(z.value - kink) for kink in ACTIVATIONS[activation].kinks]
    return np.min([np.full(z.value.shape, np.inf), *distances], 0) <= z.size * z.tolerance


def standardize(x, axes, epsilon, scale, offset, dy, activation=None, moments=None):
    """Truths of a layer norm, or with no offset an RMS norm. The weights have the rank of x."""
    x, scale, dy, axes = wide(x), wide(scale), wide(dy), tuple(axes)
    count = max(np.prod([x.shape[axis] for axis in axes]), 1)
    others = tuple(np.flatnonzero(np.array(scale.shape) == 1))

    def mean(terms):
        return terms.sum(axes, keepdims=True) / count

    if moments is not None:
        centre, variance = map(wide, moments)
        x = x - centre
    else:
        centre = mean(x)
        if offset is not None:
            x = x - x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
            x = x - mean(x)
        variance = mean(x * x)
    deviation = np.sqrt(variance + np.longdouble(epsilon))
    inverse = 1 / np.where(deviation == 0, np.inf, deviation)
    u = x * inverse
    reach = 1 + np.abs(u)
    shift = 0 if offset is None else wide(offset)
    z = Truth(u * scale + shift, reach * np.abs(scale) + np.abs(shift) / 10, 1e-5)

    function = ACTIVATIONS[activation]
    dz = dy * function.slope(z.value)
    dz_size = np.abs(dz)
    if function.curvature:  # an error of z then moves the slope
        dz_size = np.abs(dy) * (1 + function.curvature * z.size)
    dz_size = dz_size + np.abs(dy) * near_kinks(z, activation) * 1e12
    g, g_size = dz * scale, dz_size * np.abs(scale)
    dx = g
    if moments is None:
        dx = g - u * mean(g * u) - (0 if offset is None else mean(g))
        g_size = reach * (g_size + np.sqrt(mean(g_size**2)))
    return {
        "z": z,
        "y": z._replace(value=function.value(z.value)),
        "dx": Truth(dx * inverse, g_size * inverse, 1e-5),
        "dscale": Truth((dz * u).sum(others), (dz_size * reach).sum(others), 1e-5),
        "doffset": Truth(dz.sum(others), dz_size.sum(others), 1e-5),
        "mean": Truth(centre, deviation + np.abs(centre) / 100, 1e-5),
        "variance": Truth(variance, deviation**2, 1e-5),
        "inverse": Truth(inverse, inverse, 1e-5),
    }


def _reshaped(truths, x_shape, weight_shape, more_weights=()):
    shapes = dict.fromkeys(["z", "y", "dx"], x_shape)
    shapes |= dict.fromkeys(["dscale", "doffset", *more_weights], weight_shape)
    return {name: truths[name].reshaped(shape) for name, shape in shapes.items()}


def layer_norm(x, axes, epsilon, scale, offset, dy):
    """With no offset, an RMS norm."""
    axes = sorted(axis % x.ndim for axis in axes)
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    weights = [None if item is None else item.reshape(shape) for item in (scale, offset)]
    return _reshaped(standardize(x, axes, epsilon, *weights, dy), x.shape, scale.shape)


def rms_norm_kernel(x, axes, epsilon, scale, dy, dtype):
    """An RMS norm with the rule for a zero vector's gradient, which the stock form lacks."""
    truths = layer_norm(x, axes, epsilon, scale, None, dy)
    is_zero = ~np.any(x, tuple(axes), keepdims=True)
    norm = np.sqrt(scale.size * np.longdouble(epsilon))
    dx = _with_zero_vector_rule(truths["dx"].value, is_zero, norm, dtype)
    return truths | {"dx": truths["dx"]._replace(value=dx)}


def group_norm(x, groups, axis, epsilon, scale, offset, dy, activation=None):
    axis %= x.ndim
    split = [x.shape[axis], 1] if groups == -1 else [groups, x.shape[axis] // groups]
    shape = [*x.shape[:axis], *split, *x.shape[axis + 1 :]]
    weights = [
        item.reshape([1] * axis + split + [1] * (x.ndim - 1 - axis)) for item in (scale, offset)
    ]
    axes = [i for i in range(1, len(shape)) if i != axis]
    truths = standardize(x.reshape(shape), axes, epsilon, *weights, dy.reshape(shape), activation)
    return _reshaped(truths, x.shape, scale.shape)


def batch_norm(x, axis, epsilon, scale, offset, dy, activation=None, moments=None):
    axes = [i for i in range(x.ndim) if i != axis % x.ndim]
    weights = [np.expand_dims(item, axes) for item in (scale, offset)]
    moments = moments and [np.expand_dims(item, axes) for item in moments]
    truths = standardize(x, axes, epsilon, *weights, dy, activation, moments)
    truths = _reshaped(truths, x.shape, scale.shape, ["mean", "variance", "inverse"])
    inverse = truths["inverse"].value
    slope = scale * inverse * (moments is not None)
    truths["dmean"] = truths["doffset"].times(-slope)
    truths["dvariance"] = truths["dscale"].times(-slope * inverse / 2)
    return truths


def clear_of_kinks(truths_of, dy, activation):
    """`dy`, but 0 where either slope is right, since that would leave its sums unchecked."""
    if not ACTIVATIONS[activation].kinks:
        return dy
    return np.where(near_kinks(truths_of(dy)["z"], activation), 0, dy)


def with_hard_channels(x, dtype, axis):
    """`with_hard_moments` for a batch norm."""
    return np.moveaxis(with_hard_moments(np.moveaxis(x, axis, 0), dtype), 0, axis)


def with_hard_moments(x, dtype):
    """Moves some samples far from 0, and makes others constant, spiky, huge or tiny.

    The spikes fill a twentieth of a sample, in runs at the places where a kernel seeks its pivot.
    """
    form = FORMATS[dtype]
    place = np.linspace(0, 1, x[:1].size, endpoint=False).reshape(x[:1].shape)
    spikes = np.isin(np.floor(place * 100), [28, 29, 30, 53, 54])
    huge, tiny = (100, 0.01) if dtype == "float16" else (form.largest**0.7, form.tiny**0.7)
    kinds = [x, x + 2.0 ** (form.precision - 3), x * 0 + 10.1, x + 999 * spikes, x * huge, x * tiny]
    chosen = np.arange(len(x)).reshape([-1] + [1] * (x.ndim - 1)) % len(kinds)
    return stored(np.choose(chosen, kinds), dtype)


def squared_distance(x, y, dout=None, ddifference=None):
    """Truths for out and difference; with `dout`, for dx and dy too."""
    x, y = wide(x), wide(y)
    length = int(np.prod(x.shape[1:]))
    difference = x.reshape(len(x), length) - y.reshape(len(y), length)
    truths = {
        "out": _relative(np.sum(difference**2, axis=1, keepdims=True)),
        "difference": _relative(difference),
    }
    if dout is None:
        return truths
    first, second = 2 * wide(dout) * difference, 0 if ddifference is None else wide(ddifference)
    for name, operand, sign in (("dx", x, 1), ("dy", y, -1)):
        value, size = sign * (first + second), np.abs(first) + np.abs(second)
        if len(operand) != len(difference):
            value, size = value.sum(0), size.sum(0)
        truths[name] = Truth(value.reshape(operand.shape), size.reshape(operand.shape), 1e-5)
    return truths


def root_distance(x, y, dout):
    squares = squared_distance(x, y)["out"].value
    root = np.sqrt(squares)
    truths = squared_distance(
        x, y, np.where(root > 0, wide(dout) / np.where(root > 0, 2 * root, 1), 0)
    )
    return truths | {"out": _relative(root)}


def cosine(x, y, axis, epsilon, dtype, dout):
    """Truths for out, dx and dy, for x and y of one shape."""
    u, v = (normalize(side, axis, epsilon, "max_squared", dtype)["y"].value for side in (x, y))
    out, dout = np.sum(u * v, axis), np.expand_dims(wide(dout), axis)
    dx, dy = (
        normalize(side, axis, epsilon, "max_squared", dtype, dy=dout * other)["dx"]
        for side, other in ((x, v), (y, u))
    )
    return {"out": Truth(np.asarray(out), np.ones_like(out), 1e-6), "dx": dx, "dy": dy}


def pull(x, y, weights):
    terms = wide(weights)[..., None] * (wide(x)[..., :, None, :] - wide(y)[..., None, :, :])
    return Truth(terms.sum(-2), np.abs(terms).sum(-2), 1e-5)


def pairwise(x, y, metric):
    x, y = wide(x), wide(y)
    if metric == "dot":
        x_lengths, y_lengths = (np.sqrt(np.sum(side * side, 1)) for side in (x, y))
        return Truth(x @ y.T, np.outer(x_lengths, y_lengths), 1e-5)
    if metric == "cosine":
        x, y = (normalize(side, -1, 0, "max_norm", "float64")["y"].value for side in (x, y))
    squares = np.sum((x[..., :, None, :] - y[..., None, :, :]) ** 2, -1)
    if metric == "cosine":
        distances = np.where(x.any(-1)[..., :, None] & y.any(-1)[..., None, :], squares / 2, 1)
        return Truth(distances, distances + 1e-2, 1e-4)  # which allows 1e-6 more
    distances = np.sqrt(squares) if metric == "euclidean" else squares
    return Truth(distances, distances, 1e-4)


def check_neighbors(distances, indices, queries, keys, metric, dtype):
    """The distances are the least ones, and are those of the distinct keys named."""
    truth = pairwise(queries, queries if keys is None else keys, metric)
    candidates = truth.value.copy()
    sign = -1 if metric == "dot" else 1
    if keys is None:
        np.fill_diagonal(candidates, sign * np.inf)
    best = np.argsort(sign * candidates, 1)[:, : indices.shape[1]]
    for chosen in (indices, best):
        value, size = (np.take_along_axis(item, chosen, 1) for item in (candidates, truth.size))
        Truth(value, size, truth.tolerance).check(distances, dtype, "distances")
    assert all(len(set(row)) == len(row) for row in indices.tolist())


def hard_points(kind, shape, dtype, seed):
    """Points of the kinds on which |x|^2 + |y|^2 - 2 x.y, or a plain sum of squares, fails."""
    x, form = normal(shape, "float64", seed), FORMATS[dtype]
    signs = np.resize([1, -1], (*shape[:-1], 1))
    x = {
        "ordinary": x,
        "far": 100 + 0.01 * x,
        "two clusters": 100 * signs + 0.01 * x,
        "duplicates and zeros": np.resize([1, 1, 0], (*shape[:-1], 1)) * np.round(x / 2),
        "huge": x * (form.largest / 1e3),
        "tiny": np.round(x * 16) * (form.tiny * 2**20),
    }[kind]
    return stored(x, dtype)


HARD_KINDS = ("ordinary", "far", "two clusters", "duplicates and zeros", "huge", "tiny")
METRICS = ("euclidean", "sqeuclidean", "cosine")


def check_all(results, truths, dtype):
    """Checks each named result; those kept in the compute type are checked as such."""
    assert results
    for name, result in results.items():
        kept_wide = name in ("norm", "dscale", "doffset", "mean", "variance", "dmean", "dvariance")
        truths[name].check(result, compute_dtype(dtype) if kept_wide else dtype, name)
