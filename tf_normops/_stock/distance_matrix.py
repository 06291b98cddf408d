"""All squared distances between two sets of points in stock ops, at the cost of a few matmuls.

The expansion |x|² + |y|² - 2x·y cancels, and leaves the rounding errors of its terms. So each point
is centred and split into a *coarse* part, on a grid, and a *fine* rest, a few hundred times
shorter. The coarse parts are small multiples of one power of two, so their expansion has no error
at all, even in TF32. Only the terms with a fine part round. The few pairs that are *near* even
beside those are taken by differences, in the value and in the gradient.

All of it can be differentiated as it stands, because tf.vectorized_map drops a custom gradient. The
custom gradients only make that faster, and fit it for XLA.
"""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_normops._runtime.gradients import unrecorded, with_gradient
from tf_normops._runtime.targets import Target
from tf_normops._stock.metrics import DISTANCES
from tf_normops._stock.near_pairs import near_pulls, with_exact_squares
from tf_normops._stock.normalize import direction_and_length
from tf_normops._tensors import in_compute_type, int64, size, with_shape
from tf_normops._types import Tensors

# So many differences take less time than the expansion's many small ops.
_FEW_DIFFERENCES = 2**18
# The longest point is at most so many steps of the grid. Then a coordinate fits TF32's 11 bits, and
# every partial sum of the expansion is a whole number of squared steps below 2^24.
_STEPS = 2**10


def distance_matrix(x: tf.Tensor, y: tf.Tensor, metric: str, target: Target) -> tf.Tensor:
    """In the compute type, for points with equal batch axes."""
    is_symmetric = x is y
    x = in_compute_type(x)
    y = x if is_symmetric else in_compute_type(y)
    from_squares = DISTANCES[metric].from_squares
    if not DISTANCES[metric].on_directions:
        return from_squares(_pairwise_squares(x, y, target))

    x_unit, x_length = direction_and_length(x)
    if is_symmetric:
        y_unit = x_unit
        y_length = x_length
    else:
        y_unit, y_length = direction_and_length(y)
    has_a_zero = (x_length <= 0) | tf.expand_dims(y_length[..., 0] <= 0, -2)
    distances = from_squares(_pairwise_squares(x_unit, y_unit, target))
    return tf.where(has_a_zero, tf.ones([], distances.dtype), distances)


def has_few_differences(x: tf.Tensor, y: tf.Tensor, limit: int) -> bool:
    """Whether all pairs together are known to have no more coordinates than this."""
    coordinates = x.shape.num_elements()
    if coordinates is None or not y.shape.rank or y.shape[-2] is None:
        return False
    return bool(coordinates * y.shape[-2] <= limit)


def _pairwise_squares(x: tf.Tensor, y: tf.Tensor, target: Target) -> tf.Tensor:
    if has_few_differences(x, y, _FEW_DIFFERENCES):
        differences = tf.math.squared_difference(tf.expand_dims(x, -2), tf.expand_dims(y, -3))
        return tf.reduce_sum(differences, -1)
    if x.shape.rank in (2, 3) and x.shape.rank == y.shape.rank:
        return _expanded(x, y, x is y, target)

    batch = tf.shape(x)[:-2]

    def with_one_batch_axis(side: tf.Tensor) -> tf.Tensor:
        shape = tf.concat([[tf.reduce_prod(batch)], tf.shape(side)[-2:]], 0)
        return with_shape(tf.reshape(side, shape), [None] * 3)

    squares = _expanded(with_one_batch_axis(x), with_one_batch_axis(y), x is y, target)
    squares = tf.reshape(squares, tf.concat([batch, tf.shape(squares)[1:]], 0))
    columns = y.shape[-2] if y.shape.rank else None
    return with_shape(squares, x.shape[:-1].concatenate([columns]))


def _expanded(x: tf.Tensor, y: tf.Tensor, same: bool, target: Target) -> tf.Tensor:
    with unrecorded():
        centre, step = _grid(x, y)
        left = _split(x, centre, step)
        right = left if same else _split(y, centre, step)
        squares = _expansion(left, right)
        near = ~(squares > _threshold(left, step))  # a NaN is near, too
        needs_differences = near
        if same:
            position = int64(tf.range(size(x, -2)))
            own = tf.equal(position[:, None], position)
            zero_or_nan = tf.reduce_sum(tf.math.squared_difference(x, x), -1, keepdims=True)
            squares = tf.where(own, zero_or_nan, squares)
            needs_differences = near & ~own
        squares = with_exact_squares(x, y, squares, needs_differences, target=target)

    def gradient(upstream: tf.Tensor) -> Tensors:
        weights = with_shape(tf.convert_to_tensor(upstream), near.shape)
        with unrecorded():
            far = _pulls(x - centre, y - centre, tf.where(near, tf.zeros([], x.dtype), weights))
            pulls = near_pulls(x, y, weights, needs_differences, *far, target=target)

        def second_order(dx: tf.Tensor, dy: tf.Tensor) -> Tensors:
            dx, dy = map(tf.convert_to_tensor, (dx, dy))
            return [
                *_pulls(dx, dy, weights),
                _products_of_differences(dx, dy, x - centre, y - centre),
            ]

        return [2 * pull for pull in with_gradient(pulls, [x, y, weights], second_order)]

    return with_gradient([squares], [x, y], gradient)[0]


def _lengths(points: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.reduce_sum(points * points, -1, keepdims=True))


def _finite(values: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.abs(values) < math.inf, values, tf.zeros([], values.dtype))


def _grid(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The grid's centre and step. The centre is a grid point, so whole numbers stay exact."""
    sides = [tf.stop_gradient(x)]
    if y is not x:
        sides.append(tf.stop_gradient(y))
    count = tf.cast(tf.maximum(size(y, -2), 1), y.dtype)
    mean = tf.reduce_sum(_finite(sides[-1]), -2, keepdims=True) / count
    lengths = tf.concat([_finite(_lengths(side - mean)) for side in sides], -2)
    min_step = tf.reduce_max(lengths, -2, keepdims=True) / _STEPS
    # From a table, since not every runtime's `pow` is exact.
    reach = np.finfo(x.dtype.as_numpy_dtype).maxexp // 2
    powers = tf.constant(np.ldexp(1.0, np.arange(1 - reach, reach)), x.dtype)
    step = tf.reduce_min(tf.where(powers >= min_step, powers, math.inf), -1, keepdims=True)
    return tf.stop_gradient(_finite(tf.round(mean / step) * step)), tf.stop_gradient(step)


class _Parts(NamedTuple):
    whole: tf.Tensor
    coarse: tf.Tensor
    fine: tf.Tensor
    coarse_square: tf.Tensor
    rest_of_square: tf.Tensor


def _split(points: tf.Tensor, centre: tf.Tensor, step: tf.Tensor) -> _Parts:
    whole = points - centre
    coarse = tf.stop_gradient(tf.round(whole * (1 / step)) * step)
    fine = whole - coarse
    coarse_square = tf.reduce_sum(coarse * coarse, -1, keepdims=True)
    rest_of_square = tf.reduce_sum(fine * (whole + coarse), -1, keepdims=True)
    return _Parts(whole, coarse, fine, coarse_square, rest_of_square)


def _expansion(x: _Parts, y: _Parts) -> tf.Tensor:
    scaled = -2 * x.coarse
    exact = tf.matmul(scaled, y.coarse, transpose_b=True) + x.coarse_square
    exact += tf.expand_dims(y.coarse_square[..., 0], -2)
    x_ones, y_ones = (tf.ones_like(side.coarse_square) for side in (x, y))
    left = tf.concat([scaled, -2 * x.fine, x.rest_of_square, x_ones], -1)
    right = tf.concat([y.fine, y.whole, y_ones, y.rest_of_square], -1)
    return exact + tf.matmul(left, right, transpose_b=True)


def _threshold(x: _Parts, step: tf.Tensor) -> tf.Tensor:
    """For each point, the squared distance up to which another is near.

    A near point is about as long, and its fine part has about the same bound. So the terms that
    round are about `length * fine` in size, and at a quarter of that, 1e-4 of the result is 400 of
    their roundings. The gradient's matmul has no split: it needs a distance of 1/32 of the length.
    """
    square = tf.stop_gradient(x.coarse_square + x.rest_of_square)
    length = tf.sqrt(tf.abs(square))
    fine = tf.minimum(length, step * tf.sqrt(tf.cast(size(x.whole, -1), step.dtype)) / 2)
    return length * tf.maximum(fine / 4, length / 32**2)


def _pulls(x: tf.Tensor, y: tf.Tensor, weights: tf.Tensor) -> Tensors:
    """For each point of x, and then of y, the weighted sum of its differences from the others."""
    x_totals = tf.reduce_sum(weights, -1, keepdims=True)
    y_totals = tf.expand_dims(tf.reduce_sum(weights, -2), -1)
    return [x_totals * x - weights @ y, y_totals * y - tf.matmul(weights, x, transpose_a=True)]


def _products_of_differences(a: tf.Tensor, b: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """(a[i] - b[j]) · (x[i] - y[j])."""
    own = tf.reduce_sum(a * x, -1, keepdims=True) + tf.expand_dims(tf.reduce_sum(b * y, -1), -2)
    return own - tf.matmul(a, y, transpose_b=True) - tf.matmul(x, b, transpose_b=True)
