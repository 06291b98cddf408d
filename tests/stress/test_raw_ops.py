"""Random calls straight at every registered op, about half of them spoiled.

NumPy decides what each call must give: the right answer, or else a refusal.
"""

import contextlib
import math
import re
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import reference
import tensorflow as tf
from effort import FULL, generator
from harness import tensor
from raw_calls import WILD_INTEGERS, Array, Draw, RefusalError, require, require_arrays
from raw_pair_ops import RAW_PAIR_OPS
from reference import ACTIVATIONS, DTYPES, METRICS, MODES, compute_dtype

from tf_normops._runtime.library import ops
from tf_normops._runtime.op import OPS

pytestmark = pytest.mark.full


def valid_epsilon(text):
    require(text in ("0", "1e-12", "0.5"))
    return float(text)


def known(activation):
    require((activation or None) in ACTIVATIONS)
    return activation or None


def selected(counts, results):
    require(set(counts) <= {0, 1} and any(counts))
    return [result for result, count in zip(results, counts, strict=True) if count]


# For each family of ops: draw_ gives its arguments, and expect_ a (truth, dtype) for each output.


def draw_l2(draw, gradient):
    shape = draw.shape()
    call = draw.normalization(shape) | {"num_axes": draw.one_of([-1, 0, 1, 1, 2], WILD_INTEGERS)}
    if not gradient:
        return call | {"Tnorm": [draw.type(draw.wide)] * draw.count()}
    axes = range(len(shape))[call["axis"] :][: None if call["num_axes"] < 0 else call["num_axes"]]
    norm = [1 if i in axes else size for i, size in enumerate(shape)]
    dnorm = [draw.array(norm, draw.wide) for _ in range(draw.count())]
    return call | {"dy": draw.array(shape), "dnorm": dnorm}


def expect_l2(x, axis, num_axes, epsilon, epsilon_mode, Tnorm=(), dy=None, dnorm=()):
    rank, wide = len(x.shape), compute_dtype(x.dtype)
    first = axis + rank if axis < 0 else axis
    require(0 <= first <= rank and -1 <= num_axes <= rank - first and epsilon_mode in MODES)
    axes = range(first, rank if num_axes < 0 else first + num_axes)
    require_arrays([dy or x], x.dtype, x.shape)
    require_arrays(dnorm, wide, tuple(1 if i in axes else n for i, n in enumerate(x.shape)))
    require(Tnorm in ((), [], [wide]) and len(dnorm) < 2)
    upstream = [item.values for item in [dy or x, *dnorm]]
    truths = reference.normalize(
        x.values, list(axes), valid_epsilon(epsilon), epsilon_mode, x.dtype, None, *upstream
    )
    if dy:
        return [(truths["dx"], x.dtype)]
    return [(truths["y"], x.dtype), (truths["norm"], wide)][: 1 + len(Tnorm)]


def draw_cross_channel(draw, gradient):
    shape = draw.shape(range(1, 5))
    call = draw.normalization(shape)
    call["scale"] = draw.array(draw.one_of([[], shape[call["axis"] :][:1]]), draw.wide)
    if gradient:
        call |= {"dy": draw.array(shape), "num_dx": draw.count(), "num_dscale": draw.count()}
    return call


def expect_cross_channel(x, scale, axis, epsilon, epsilon_mode, dy=None, num_dx=0, num_dscale=0):
    require(-len(x.shape) <= axis < len(x.shape) and epsilon_mode in MODES)
    require_arrays([dy or x], x.dtype, x.shape)
    require(scale.dtype == compute_dtype(x.dtype) and scale.shape in ((), (x.shape[axis],)))
    truths = reference.normalize(
        x.values, axis, valid_epsilon(epsilon), epsilon_mode, x.dtype, scale.values, (dy or x)[0]
    )
    if not dy:
        return [(truths["y"], x.dtype)]
    gradients = [(truths["dx"], x.dtype), (truths["dscale"], scale.dtype)]
    return selected([num_dx, num_dscale], gradients)


def draw_standardization(draw, family, gradient):
    shape = draw.shape(range(2 if family == "group" else 1, 5))
    call = {"x": draw.array(shape), "axis": draw.axis(shape), "epsilon": draw.epsilon()}
    weight_shape = shape[call["axis"] :][:1]
    if family == "group":
        divisors = [n for n in (1, 2, 4, 13) if math.prod(weight_shape) % n == 0]
        call["groups"] = draw.one_of([-1, *divisors], WILD_INTEGERS)
    else:
        call["num_axes"] = draw.one_of([1, 1, 2], WILD_INTEGERS)
        weight_shape = shape[call["axis"] :][: call["num_axes"]]
    call["scale"] = draw.array(weight_shape, draw.wide)
    if gradient:
        call["dy"] = draw.array(shape)
    elif family != "rms":
        call["offset"] = draw.array(weight_shape, draw.wide)
    if family == "group":
        call["activation"] = draw.activation()
        if gradient:
            call["offset"] = [draw.array(weight_shape, draw.wide) for _ in range(draw.count())]
    return call


def expect_standardization(
    family, x, scale, axis, epsilon, num_axes=1, groups=None, offset=None, dy=None, activation=""
):
    if isinstance(offset, list):
        require(len(offset) == 1 or not (offset or activation))
        offset = offset[0] if offset else None
    rank, wide = len(x.shape), compute_dtype(x.dtype)
    require(-rank <= axis < rank and 1 <= num_axes <= rank - axis % rank)
    axes = range(axis % rank, axis % rank + num_axes)
    require_arrays([dy or x], x.dtype, x.shape)
    require_arrays([scale, offset or scale], wide, tuple(x.shape[i] for i in axes))
    offset_values = None if family == "rms" else (offset or scale).values
    arguments = valid_epsilon(epsilon), scale.values, offset_values, (dy or x).values
    if family == "group":
        require(axes[0] > 0 and (groups == -1 or (groups > 0 and x.shape[axis] % groups == 0)))
        groups = groups if x.shape[axis] else -1
        truths = reference.group_norm(x.values, groups, axis, *arguments, known(activation))
    elif family == "rms":
        epsilon, scale_values, _, dy_values = arguments
        truths = reference.rms_norm_kernel(
            x.values, axes, epsilon, scale_values, dy_values, x.dtype
        )
    else:
        truths = reference.layer_norm(x.values, axes, *arguments)
    if not dy:
        return [(truths["y"], x.dtype)]
    gradients = [(truths["dx"], x.dtype), (truths["dscale"], wide), (truths["doffset"], wide)]
    return gradients[:2] if family == "rms" else gradients


def draw_batch_moments(draw):
    shape = draw.shape(range(2, 5))
    attrs = {"axis": draw.axis(shape), "epsilon": draw.epsilon(), "Tscale": draw.type(draw.wide)}
    return {"x": draw.array(shape), **attrs}


def batch_moments(x, axis, epsilon):
    """Truths for the mean, the variance, and what is measured beside them."""
    require(x.dtype in DTYPES and len(x.shape) > 1 and -len(x.shape) <= axis < len(x.shape))
    ones = np.ones(x.shape[axis])
    truths = reference.batch_norm(x.values, axis, valid_epsilon(epsilon), ones, ones, x.values)
    mean, inverse = truths["mean"], truths["inverse"].times(x.values.size > 0)
    rows = [mean.value * 0, inverse.value], [mean.size, inverse.size]
    return mean, truths["variance"], reference.Truth(*map(np.stack, rows), mean.tolerance)


def expect_batch_moments(x, axis, epsilon, Tscale):
    require(Tscale == compute_dtype(x.dtype))
    return [(truth, Tscale) for truth in batch_moments(x, axis, epsilon)]


def draw_batch_norm(draw, gradient):
    call = draw_batch_moments(draw) | {"activation": draw.activation()}
    del call["Tscale"]
    shape = call["x"].shape
    channels = shape[call["axis"] :][:1]
    for name in ("scale", "offset", "mean", "variance"):
        call[name] = draw.array(channels, draw.wide)
    call["variance"] = call["variance"]._replace(values=np.abs(call["variance"].values))
    call["measured"] = [draw.array([2, *channels], draw.wide) for _ in range(draw.count())]
    if call["measured"]:  # the op takes their word for it that they are those of x
        with contextlib.suppress(RefusalError):
            mean, _, measured = batch_moments(call["x"], call["axis"], call["epsilon"])
            rounded = reference.stored(mean.value, draw.wide)
            measured.value[0] = mean.value - rounded
            call["mean"] = Array(rounded, draw.wide)
            if call["measured"][0].shape == measured.value.shape:
                call["measured"][0] = Array(reference.stored(measured.value, draw.wide), draw.wide)
    return call | ({"dy": draw.array(shape)} if gradient else {})


def expect_batch_norm(
    x, scale, offset, mean, variance, measured, axis, epsilon, activation, dy=None
):
    wide = compute_dtype(x.dtype)
    require(len(x.shape) > 1 and -len(x.shape) <= axis < len(x.shape) and len(measured) < 2)
    require_arrays([dy or x], x.dtype, x.shape)
    require_arrays([scale, offset, mean, variance], wide, (x.shape[axis],))
    require_arrays(measured, wide, (2, x.shape[axis]))
    truths = reference.batch_norm(
        *(x.values, axis, valid_epsilon(epsilon), scale.values, offset.values, (dy or x).values),
        known(activation),
        None if measured else [mean.values, variance.values],
    )
    if not dy:
        return [(truths["y"], x.dtype)]
    weights = [(truths[name], wide) for name in ("dscale", "doffset", "dmean", "dvariance")]
    return [(truths["dx"], x.dtype), *weights]


def draw_distance(draw, gradient, root=False):
    rows, *rest = draw.shape(range(2, 5)) or [1]
    shapes = [[draw.one_of([rows, rows, 1]), *rest], [draw.one_of([rows, rows, 1]), *rest[::-1]]]
    rows = rows if shapes[0][0] == rows or shapes[1][0] == rows else 1
    call = {"x": draw.array(shapes[0]), "y": draw.array(shapes[1])}
    out_dtype = draw.type(draw.wide) if root else draw.type(draw.dtype, draw.wide)
    if not gradient:
        return call | {"Tout": out_dtype} | ({} if root else {"num_differences": draw.count()})
    return call | {
        "dout": draw.array([rows, 1], out_dtype),
        "ddifference": [draw.array([rows, math.prod(rest)]) for _ in range(draw.count())],
        "num_dx": draw.count(),
        "num_dy": draw.count(),
    }


def expect_distance(
    x, y, Tout=None, num_differences=None, dout=None, ddifference=(), num_dx=0, num_dy=0
):
    require_arrays([y], x.dtype)
    require(len(x.shape) > 1 and len(y.shape) > 1 and len({x.shape[0], y.shape[0]} - {1}) < 2)
    require(math.prod(x.shape[1:]) == math.prod(y.shape[1:]))
    truths = reference.squared_distance(x.values, y.values)
    require((Tout or dout.dtype) in (x.dtype, compute_dtype(x.dtype)))
    if dout:
        require(dout.shape == truths["out"].value.shape and len(ddifference) < 2)
        require_arrays(ddifference, x.dtype, truths["difference"].value.shape)
        truths = reference.squared_distance(*(a.values for a in [x, y, dout, *ddifference]))
        return selected([num_dx, num_dy], [(truths["dx"], x.dtype), (truths["dy"], x.dtype)])
    if num_differences is None:
        require(Tout == compute_dtype(x.dtype))
        return [(reference.root_distance(x.values, y.values, 1)["out"], Tout)]
    return selected([1, num_differences], [(truths["out"], Tout), (truths["difference"], x.dtype)])


def draw_cosine(draw, gradient):
    shape = draw.shape(range(1, 5))
    axis = draw.axis(shape)
    call = {"x": draw.array(shape), "y": draw.array(shape), "axis": axis, "epsilon": draw.epsilon()}
    if not gradient:
        return call | {"Tout": draw.type(draw.wide)}
    dout = draw.array(shape[:axis] + shape[axis:][1:], draw.wide)
    return call | {"dout": dout, "num_dx": draw.count(), "num_dy": draw.count()}


def expect_cosine(x, y, axis, epsilon, Tout=None, dout=None, num_dx=0, num_dy=0):
    require_arrays([y], x.dtype, x.shape)
    require(-len(x.shape) <= axis < len(x.shape) and (Tout or dout.dtype) == compute_dtype(x.dtype))
    upstream = x.values.sum(axis) if dout is None else dout.values
    require(upstream.shape == x.values.sum(axis).shape)
    truths = reference.cosine(x.values, y.values, axis, valid_epsilon(epsilon), x.dtype, upstream)
    if not dout:
        return [(truths["out"], Tout)]
    return selected([num_dx, num_dy], [(truths["dx"], x.dtype), (truths["dy"], x.dtype)])


def draw_points(draw, kind):
    *batch, n, m, d = [1] * 3 + draw.shape([3] if kind == "neighbors" else [3, 4, 5], 200_000)
    batch = batch[3:]
    x, y = draw.array([*batch, n, d]), draw.array([*batch, m, d])
    if kind == "pull":
        return {"x": x, "y": y, "weights": draw.array([*batch, n, m])}
    attrs = {"metric": draw.one_of(METRICS, ["", "L2"]), "Tout": draw.type(draw.wide)}
    if kind == "matrix":
        return {"x": x, "y": y, **attrs}
    k = draw.one_of([1, 2, m // 2, m - 1, m], WILD_INTEGERS)
    return {"queries": x, "keys": y, "k": k, "exclude_self": draw.one_of([False, True]), **attrs}


def expect_pairs(x, y, metric=None, Tout=None, weights=None):
    require_arrays([y], x.dtype)
    require(len(x.shape) == len(y.shape) > 1)
    require(x.shape[:-2] == y.shape[:-2] and x.shape[-1] == y.shape[-1])
    if weights:
        require(x.dtype == compute_dtype(x.dtype))
        require_arrays([weights], x.dtype, (*x.shape[:-1], y.shape[-2]))
        return [(reference.pull(x.values, y.values, weights.values), x.dtype)]
    require(metric in METRICS and Tout == compute_dtype(x.dtype))
    return [(reference.pairwise(x.values, y.values, metric), Tout)]


class Indices(NamedTuple):
    """Right if they name distinct keys at the least distances."""

    matrix: np.ndarray
    smallest: reference.Truth

    def check(self, indices, *_):
        self.smallest.check(np.take_along_axis(self.matrix, indices, 1), "float32")
        assert all(len(set(row)) == len(row) for row in indices.tolist())


def expect_neighbors(queries, keys, k, exclude_self, metric, Tout):
    ((truth, _),) = expect_pairs(queries, keys, metric, Tout)
    require(len(keys.shape) == 2 and 1 <= k <= keys.shape[0] - exclude_self)
    matrix = np.where(np.eye(*truth.value.shape) * exclude_self, np.inf, truth.value)
    order = np.argsort(matrix, 1)[:, :k]
    value, size = (np.take_along_axis(item, order, 1) for item in (matrix, truth.size))
    smallest = reference.Truth(value, size, truth.tolerance)
    return [(smallest, Tout), (Indices(matrix, smallest), "int64")]


RAW_OPS = {
    "l2_normalize": (lambda draw: draw_l2(draw, False), expect_l2),
    "l2_normalize_grad": (lambda draw: draw_l2(draw, True), expect_l2),
    "cross_channel_norm": (lambda draw: draw_cross_channel(draw, False), expect_cross_channel),
    "cross_channel_norm_grad": (lambda draw: draw_cross_channel(draw, True), expect_cross_channel),
    **{
        f"{family}_norm{'_grad' * gradient}": (
            partial(draw_standardization, family=family, gradient=gradient),
            partial(expect_standardization, family),
        )
        for family in ("layer", "rms", "group")
        for gradient in (False, True)
    },
    "batch_moments": (draw_batch_moments, expect_batch_moments),
    "batch_norm": (partial(draw_batch_norm, gradient=False), expect_batch_norm),
    "batch_norm_grad": (partial(draw_batch_norm, gradient=True), expect_batch_norm),
    "squared_l2_distance": (lambda draw: draw_distance(draw, False), expect_distance),
    "squared_l2_distance_grad": (lambda draw: draw_distance(draw, True), expect_distance),
    "l2_distance": (lambda draw: draw_distance(draw, False, root=True), expect_distance),
    "cosine_similarity": (lambda draw: draw_cosine(draw, False), expect_cosine),
    "cosine_similarity_grad": (lambda draw: draw_cosine(draw, True), expect_cosine),
    "pairwise_distance": (lambda draw: draw_points(draw, "matrix"), expect_pairs),
    "pairwise_pull": (lambda draw: draw_points(draw, "pull"), expect_pairs),
    "nearest_neighbors": (lambda draw: draw_points(draw, "neighbors"), expect_neighbors),
    **RAW_PAIR_OPS,
}


def test_every_registered_op_is_drawn():
    drawn = {getattr(ops, f"normops_{name}") for name in RAW_OPS}
    assert drawn == {
        record.raw for record in OPS.values()
    }  # which test_raw_calls.py holds to be all


def to_tensor(array):
    return (
        tensor(*array) if "float" in array.dtype else tf.constant(array.values.astype(array.dtype))
    )


def run(name, call, mode):
    def is_input(value):
        return isinstance(value, Array) or (
            value and isinstance(value, list) and type(value[0]) is Array
        )

    inputs = {
        key: to_tensor(value) if isinstance(value, Array) else list(map(to_tensor, value))
        for key, value in call.items()
        if is_input(value)
    }

    def function(inputs):
        return tf.nest.flatten(getattr(ops, f"normops_{name}")(**call | inputs))

    if mode == "unknown shapes":  # which leaves every check to the kernel
        specs = tf.nest.map_structure(lambda item: tf.TensorSpec(None, item.dtype), inputs)
        function = tf.function(function, [specs], autograph=False)
    elif mode != "eager":
        function = tf.function(function, autograph=False, jit_compile=mode == "XLA")
    return function(inputs)


def check_refused(name, call, mode):
    try:
        results = run(name, call, mode)
    except (tf.errors.InvalidArgumentError, ValueError):
        return
    except TypeError as error:  # which a mistake in this file would raise too
        assert re.search(r"of '[\w>]+' Op|passed to parameter|for attr", str(error)), error
        return
    # Eagerly, TensorFlow does not run an op of which no output is asked.
    assert results == [], "this should have been refused"


@pytest.mark.parametrize("name", RAW_OPS)
def test_an_error_or_the_right_answer(name):
    draw_call, expect = RAW_OPS[name]
    rng, verdicts = generator(name), set()
    for _ in range(3000 if FULL else 150):
        draw = Draw(rng)
        call = draw_call(draw)
        mode = draw.one_of(["eager"] * 16 + ["unknown shapes", "unknown shapes", "graph", "XLA"])
        described = {k: (v.shape, v.dtype) if type(v) is Array else v for k, v in call.items()}
        print(mode, described)  # the last line of a failure's output is its call
        try:
            expected = expect(**call)
        except RefusalError:
            verdicts.add("refused")
            check_refused(name, call, mode)
            continue
        verdicts.add("answered")
        for result, (truth, dtype) in zip(run(name, call, mode), expected, strict=True):
            assert result.dtype == dtype
            truth.check(result.numpy(), dtype)
    assert verdicts == {"refused", "answered"}
