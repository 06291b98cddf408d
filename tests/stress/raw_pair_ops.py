"""Random calls at the ops behind the losses and the index, for test_raw_ops.py."""

import contextlib
from typing import NamedTuple

import loss_reference
import numpy as np
import reference
from raw_calls import Array, RefusalError, require, require_arrays
from reference import METRICS, compute_dtype

SEARCH_METRICS = [*METRICS, "dot"]


class Near(NamedTuple):
    """Right if it is within `tolerance` of the value's largest size, or of 1."""

    value: np.ndarray
    tolerance: float = 1e-4

    def check(self, result, dtype):
        tolerance = max(self.tolerance, 1e-2 if "16" in dtype else 0)
        size = np.abs(np.nan_to_num(self.value, posinf=0, neginf=0)).max(initial=1)
        assert result.shape == np.shape(self.value)
        np.testing.assert_allclose(result.astype(float), self.value, 0, tolerance * size)


class Shaped(NamedTuple):
    """Of an output that only another op can read."""

    shape: tuple | None

    def check(self, result, _):
        assert self.shape in (None, result.shape)


def require_integers(array, shape, dtype="int64"):
    require(array.dtype == dtype and array.shape == tuple(shape))


def two_sets(draw):
    return ([1] * 3 + draw.shape([3], 400_000))[-3:]


def require_two_sets(x, y):
    require_arrays([y], x.dtype)
    require(len(x.shape) == len(y.shape) == 2 and x.shape[1] == y.shape[1])


def draw_logsumexp(draw, gradient):
    # From 32 coordinates on, the gradient reads products that only the forward op can lay out.
    (n, m, length), dtype = two_sets(draw), draw.type(draw.wide)
    length = min(length, 31) if gradient else length
    call = {"x": draw.array([n, length], dtype), "y": draw.array([m, length], dtype)}
    call |= {"bias": draw.array([m], dtype), "counted": draw.integers([n], 0, 2, "bool")}
    call |= {"x_ids": draw.integers([n], 0, 4), "y_ids": draw.integers([m], 0, 4)}
    call["by_columns"] = draw.one_of([False, True])
    if not gradient:
        return call
    columns = m if call["by_columns"] else 0
    shapes = {"drows": n, "dcolumns": columns, "rows": n, "columns": columns, "saved_products": 0}
    extras = {name: draw.array([size], dtype) for name, size in shapes.items()}
    with contextlib.suppress(RefusalError):
        for name, (truth, _) in zip(("rows", "columns"), expect_logsumexp(**call), strict=False):
            if extras[name].shape == truth.value.shape and extras[name].dtype == dtype:
                extras[name] = Array(truth.value, dtype)
    return call | extras


def expect_logsumexp(x, y, bias, x_ids, y_ids, counted, by_columns, **more):
    require_two_sets(x, y)
    n, m, dtype = len(x.values), len(y.values), x.dtype
    require(dtype == compute_dtype(dtype))
    require_arrays([bias], dtype, (m,))
    for array, size, kind in ((x_ids, n, "int64"), (y_ids, m, "int64"), (counted, n, "bool")):
        require_integers(array, [size], kind)
    columns, upstream = m * by_columns, [np.zeros(n), np.zeros(m)]
    if more:
        require_arrays([more["drows"], more["rows"]], dtype, (n,))
        require_arrays([more["dcolumns"], more["columns"]], dtype, (columns,))
        require(x.shape[1] < 32)
        require_arrays([more["saved_products"]], dtype, (0,))
        upstream = [more["drows"].values, np.resize(more["dcolumns"].values, m)]
    inputs = [array.values for array in (x, y, bias, x_ids, y_ids)]
    results = loss_reference.logsumexps(*inputs, counted.values > 0, *upstream)
    if more:
        return [(Near(result), dtype) for result in results[2:]]
    return [(item, dtype) for item in (Near(results[0]), Near(results[1][:columns]), Shaped(None))]


SAVED = [f"saved_d{name}" for name in ("x", "y", "scale", "bias", "offsets", "weights")]


def draw_cross_entropy(draw, gradient):
    n, m, length = two_sets(draw)
    shapes = {"x": [n, length], "y": [m, length], "scale": [], "bias": [m]}
    shapes |= {"offsets": [n], "weights": [n]}
    call = {key: draw.array(shapes[key], None if key in "xy" else draw.wide) for key in shapes}
    call |= {"x_ids": draw.integers([n], 0, 4), "y_ids": draw.integers([m], 0, 4)}
    call |= {"labels": draw.integers([n], -2, m + 2), "normalize": draw.one_of([False, True])}
    if not gradient:
        return call | {"saves_gradients": draw.one_of([False, True])}
    call |= {
        key: draw.array(shape, draw.wide) for key, shape in zip(SAVED, shapes.values(), strict=True)
    }
    dscale = call["saved_dscale"]  # NaN says that nothing was saved
    call["saved_dscale"] = dscale._replace(values=dscale.values * np.nan)
    return call | {"dlosses": draw.array([n], draw.wide)}


def expect_cross_entropy(x, y, x_ids, y_ids, labels, normalize, dlosses=None, **floats):
    require_two_sets(x, y)
    n, m, wide = len(x.values), len(y.values), compute_dtype(x.dtype)
    shapes = {"scale": (), "bias": (m,), "offsets": (n,), "weights": (n,)}
    all_shapes = [x.shape, y.shape, *shapes.values()]
    if dlosses:
        shapes |= dict(zip(SAVED, all_shapes, strict=True))
        require_arrays([dlosses], wide, (n,))
    for key, shape in shapes.items():
        require_arrays([floats[key]], wide, shape)
    for array, size in ((x_ids, n), (y_ids, m), (labels, n)):
        require_integers(array, [size])
    inputs = [x, y, *(floats[key] for key in list(shapes)[:4]), x_ids, y_ids, labels]
    with np.errstate(invalid="ignore"):
        losses, *gradients = loss_reference.cross_entropy(
            *(array.values for array in inputs),
            normalize,
            dlosses.values if dlosses else np.ones(n),
        )
    if not dlosses:
        return [(item, wide) for item in (Near(losses), *map(Shaped, all_shapes))]
    truths = [Near(np.asarray(gradient), 1e-3) for gradient in gradients]
    if x.dtype == "bfloat16":  # dscale sums products of the points with rounded weights
        # A lone term can be off by all of the 2^-8 that docs/numerics.md allows each.
        truths[2] = Near(truths[2].value, max(2**-9 * n * x.shape[1], 2**-8))
    return list(zip(truths, [x.dtype] * 2 + [wide] * 4, strict=True))


def draw_mining(draw, gradient):
    rows, length = ([1] * 2 + draw.shape([2], 3000))[-2:]
    rows = min(rows, 65)
    x = draw.array([rows, length])
    # On a grid, rounding cannot change which triplets are chosen.
    call = {
        "embeddings": x._replace(values=np.round(x.values * 4)),
        "labels": draw.integers([rows], 0, 3),
    }
    call["weights"] = draw.integers([rows], 0, 3, draw.wide)
    call |= {"margin": draw.array([], draw.wide), "rule": draw.one_of(loss_reference.RULES, [""])}
    call["metric"] = draw.one_of(METRICS[:2], ["", "dot"])
    if not gradient:
        return call
    shapes = {
        "dloss": [],
        "saved_dembeddings": [rows, length],
        "saved_dweights": [rows],
        "saved_dmargin": [],
    }
    return call | {name: draw.array(shape, draw.wide) for name, shape in shapes.items()}


def expect_mining(embeddings, labels, weights, margin, rule, metric, dloss=None, **saved):
    x, wide = embeddings.values, compute_dtype(embeddings.dtype)
    require_arrays([embeddings], embeddings.dtype)
    require(x.ndim == 2 and rule in loss_reference.RULES and metric in METRICS)
    require(rule != "lifted" or metric == "euclidean")
    require_integers(labels, x.shape[:1])
    require_arrays([weights], wide, x.shape[:1])
    require_arrays([margin, dloss or margin], wide, ())
    shapes = [x.shape, x.shape[:1], ()]
    if dloss:
        for array, shape in zip(saved.values(), shapes, strict=True):
            require_arrays([array], wide, shape)
        scaled = [Near(array.values * dloss.values) for array in saved.values()]
        return list(zip(scaled, [embeddings.dtype, wide, wide], strict=True))
    distances = reference.pairwise(x, x, metric).value
    loss = loss_reference.mining_loss(
        rule, labels.values, distances, margin.values, weights.values
    )[0]
    return [(item, wide) for item in (Near(np.array(loss)), *map(Shaped, shapes))]


def code_bytes(length):
    return -(-length // 16) * 16 + 16


def draw_encode(draw):
    _, rows, length = two_sets(draw)
    metric = draw.one_of(SEARCH_METRICS, ["", "L2"])
    return {
        "keys": draw.array([rows, length]),
        "centre": draw.array([length], draw.wide),
        "axes": [draw.array([length, 16], "float32") for _ in range(draw.one_of([0, 0, 1], [2]))],
        "metric": metric,
    }


def expect_encode(keys, centre, axes, metric):
    require_arrays([keys], keys.dtype)
    require(len(keys.shape) == 2 and metric in SEARCH_METRICS)
    require_arrays([centre], compute_dtype(keys.dtype), keys.shape[1:])
    width = length = keys.shape[1]
    if axes:
        require_arrays(axes, "float32")
        require(len(axes) == 1 and len(axes[0].shape) == 2 and axes[0].shape[0] == length)
        width = axes[0].shape[1]
        require(0 < width <= length and width % 16 == 0)
    return [(Shaped((keys.shape[0], code_bytes(width))), "uint8")]


def draw_search(draw):
    n, m, length = two_sets(draw)
    return {
        "queries": draw.array([n, length]),
        "keys": draw.array([m, length]),
        "key_count": Array(np.array(draw.one_of([m, m, m // 2, -1, 2**62])), "int64"),
        "places": draw.integers([draw.one_of([0, 1, 2, 9, m]), 0], 0, 1, "int32"),
        "exclude": draw.integers([n, draw.one_of([0, 1, 5])], -1, 9),
        "ids": draw.integers([draw.one_of([0, m])], 0, 9),
        # Bytes of 255 stand for no codes, whatever the keys are.
        "codes": draw.integers(draw.one_of([[0], [m, code_bytes(length)]]), 255, 256, "uint8"),
        "centre": draw.array([length], draw.wide),
        "squares": draw.array([draw.one_of([0, m])], draw.wide),
        "exclude_self": draw.one_of([False, True]),
        "metric": draw.one_of(SEARCH_METRICS, ["", "L2"]),
    }


def draw_search_v2(draw):
    call = draw_search(draw)
    n, m = (len(np.atleast_1d(call[side].values)) for side in ("queries", "keys"))
    columns, length = draw.one_of([0, 1, 2, 40]), call["centre"].values.size
    count = draw.one_of([0, 1], [2])
    widths = [16, 16, 0, 7, 32, -16, 2**62]  # one that does not fit only leaves the sketches out
    return call | {
        "axes": [draw.array([length, 16], "float32") for _ in range(count)],
        "sketch_width": [Array(np.array(draw.one_of(widths)), "int64")] * count,
        "sketches": [draw.integers([draw.one_of([5, 32 * (m + 15)])], 255, 256, "uint8")] * count,
        "distinct_ids": draw.one_of([False, False, True]),
        "exclude": draw.integers([draw.one_of([1, n]), draw.one_of([0, 1, 5])], -1, 9),
        "ragged_exclude": draw.integers([draw.one_of([0, 9])], -1, 9),
        "spans": draw.integers(draw.one_of([[0], [n, 2]]), -3, 13),
        "valid": draw.integers([draw.one_of([0, m])], 0, 4, "bool"),
        "attributes": draw.integers([m, columns], 0, 2),
        "where": draw.integers([draw.one_of([1, n]), columns], -columns, 2),
    }


def filtered_out(n, key_ids, ragged_exclude, spans, valid, attributes, where):
    m = len(key_ids)
    require(len(ragged_exclude.shape) == 1 and ragged_exclude.dtype == attributes.dtype == "int64")
    require(len(where.shape) == 2 and where.shape[0] in (1, n) and where.dtype == "int64")
    require_integers(spans, [n, 2] if spans.values.size else spans.shape)
    require_integers(valid, [m] if valid.values.size else valid.shape, "bool")
    out = np.zeros((n, m), bool) | (valid.values == 0 if valid.values.size else False)
    if where.shape[1]:
        require_integers(attributes, [m, where.shape[1]])
        wanted = where.values[:, None]
        out |= ((attributes.values != wanted) & (wanted >= 0)).any(2)
    for i, (begin, end) in enumerate(np.maximum(spans.values, 0) if spans.values.size else []):
        out[i] |= np.isin(key_ids, ragged_exclude.values[begin:end])
    return out


def draw_within(draw):
    n, m, length = two_sets(draw)
    sides = {"queries": draw.array([n, length]), "keys": draw.array([m, length])}
    # On a grid, with a radius between its distances, rounding changes nothing.
    call = {name: side._replace(values=np.round(side.values)) for name, side in sides.items()}
    radius = draw.array([], draw.wide)
    return call | {
        "radius": radius._replace(values=np.round(radius.values * length) + 0.5),
        "max_pairs": Array(np.array(draw.one_of([-1, 0, 9, 2**63 - 1, 2**63 - 1])), "int64"),
        "room": draw.integers([draw.one_of([0, 9, n * m, n * m]), 0], 0, 1, "int32"),
        "exclude_self": draw.one_of([False, True]),
        "metric": draw.one_of(["sqeuclidean", "dot"], ["", "L2"]),
    }


class Begins(NamedTuple):
    value: np.ndarray
    size: int

    def check(self, result, _):
        assert result.shape == (self.size,)
        np.testing.assert_array_equal(result[: len(self.value)], self.value)


def expect_within(queries, keys, radius, max_pairs, room, exclude_self, metric):
    require_two_sets(queries, keys)
    wide, sign = compute_dtype(keys.dtype), -1 if metric == "dot" else 1
    require_arrays([radius], wide, ())
    require(metric in SEARCH_METRICS and len(room.shape) == 2 and room.dtype == "int32")
    matrix = np.round(reference.pairwise(queries.values, keys.values, metric).value.astype(float))
    near = (sign * matrix <= sign * radius.values) & ~(
        np.eye(*matrix.shape, dtype=bool) & exclude_self
    )
    limit, size = max(int(max_pairs.values), 0), room.shape[0]
    total = min(int(near.sum()), limit + 1)
    rows, columns = np.nonzero(near & (total <= min(limit, size)))
    order = np.lexsort([sign * matrix[rows, columns], rows])
    lengths = np.bincount(rows, minlength=len(matrix))
    found = [
        (Begins(matrix[rows, columns][order], size), wide),
        (Begins(columns[order], size), "int64"),
    ]
    return [*found, (Near(lengths, 0), "int64"), (Near(np.array(total), 0), "int64")]


class Found(NamedTuple):
    """Right if they name distinct keys at the least distances, and are -1 where those are inf."""

    matrix: np.ndarray
    smallest: np.ndarray

    def check(self, indices, _):
        np.testing.assert_array_equal(indices < 0, np.isinf(self.smallest))
        Near(self.smallest).check(np.take_along_axis(self.matrix, indices, 1), "float32")
        assert all(len(set(row[row >= 0])) == np.sum(row >= 0) for row in indices)


def expect_search(
    queries,
    keys,
    key_count,
    places,
    exclude,
    ids,
    codes,
    centre,
    squares,
    exclude_self,
    metric,
    axes=(),
    sketch_width=(),
    sketches=(),
    distinct_ids=False,
    **filters,
):
    require_two_sets(queries, keys)
    (n, length), m, wide = queries.shape, keys.shape[0], compute_dtype(keys.dtype)
    require(metric in SEARCH_METRICS and len(places.shape) == 2 and places.dtype == "int32")
    require(
        len(exclude.shape) == 2
        and exclude.shape[0] in (n, 1 if filters else n)
        and exclude.dtype == "int64"
    )
    require_arrays([centre, squares], wide)
    for array, shape, dtype in [
        (ids, [m], "int64"),
        (codes, [m, code_bytes(length)], "uint8"),
        (squares, [m], wide),
    ]:
        require_integers(array, shape if array.values.size else array.shape, dtype)
    require(not codes.values.size or centre.shape == (length,))
    require(len(axes) < 2)
    for matrix, panels in zip(axes, sketches, strict=True):
        require(matrix.dtype == "float32" and len(matrix.shape) == 2 and matrix.shape[0] == length)
        require(panels.dtype == "uint8" and len(panels.shape) == 1)

    sign, k = -1 if metric == "dot" else 1, places.shape[0]
    matrix = sign * reference.pairwise(queries.values, keys.values, metric).value.astype(float)
    key_ids = ids.values if ids.values.size else np.arange(m)
    out = (key_ids[:, None] == exclude.values[:, None]).any(2) | (np.arange(m) >= key_count.values)
    out = out | np.eye(n, m, dtype=bool) & exclude_self
    out |= filtered_out(n, key_ids, **filters) if filters else False
    matrix = np.hstack([np.where(out, np.inf, matrix), np.full((n, k + 1), np.inf)])
    of_each_id = matrix
    if distinct_ids:
        best = [matrix[:, :m][:, key_ids == one].min(1, keepdims=True) for one in set(key_ids)]
        of_each_id = np.hstack([*best, matrix[:, m:]])
    smallest = np.sort(of_each_id, 1)[:, :k]
    return [(Near(sign * smallest), wide), (Found(matrix, smallest), "int64")]


RAW_PAIR_OPS = {
    "pairwise_log_sum_exp": (lambda draw: draw_logsumexp(draw, False), expect_logsumexp),
    "pairwise_log_sum_exp_grad": (lambda draw: draw_logsumexp(draw, True), expect_logsumexp),
    "mining_loss": (lambda draw: draw_mining(draw, False), expect_mining),
    "mining_loss_v2": (
        lambda draw: draw_mining(draw, False) | {"saves_gradients": draw.one_of([False, True])},
        expect_mining,
    ),
    "pairwise_cross_entropy": (lambda draw: draw_cross_entropy(draw, False), expect_cross_entropy),
    "pairwise_cross_entropy_grad": (
        lambda draw: draw_cross_entropy(draw, True),
        expect_cross_entropy,
    ),
    "mining_loss_grad": (lambda draw: draw_mining(draw, True), expect_mining),
    "search": (draw_search, expect_search),
    "search_v2": (draw_search_v2, expect_search),
    "neighbors_within": (draw_within, expect_within),
    "encode_keys": (draw_encode, expect_encode),
}
