"""Random shapes at the kernels that only the CPU has. test_sanitizers.py runs it."""

from functools import partial

import numpy as np
import pytest
import reference
from backend_checks import run
from binding import CROSS_ENTROPY_GRADIENTS, normalization_fields, point_fields
from effort import FULL, generator
from loss_reference import (
    RULES,
    check_cross_entropy,
    check_logsumexps,
    cross_entropy_case,
    euclidean_mining,
    logsumexp_case,
)
from reference import ACTIVATIONS, DTYPES, HARD_KINDS, METRICS, compute_dtype, hard_points, normal
from sanitized_suite import every_dtype, sizes


def check_standardization(name, fields, x, dtype, truths_of, rng, activation=None, moments=()):
    """`moments` are the inputs that a batch norm has more."""
    wide, channels = compute_dtype(dtype), fields["axis"]
    dy, scale, offset = (
        normal(x.shape, dtype, 1),
        normal(channels, wide, 2),
        normal(channels, wide, 3),
    )
    truths_of = partial(truths_of, fields["epsilon"], scale)
    if activation:
        fields = fields | {"activation": list(ACTIVATIONS).index(activation)}
        truths_of = partial(truths_of, activation=activation)
        dy = reference.clear_of_kinks(partial(truths_of, offset), dy, activation)
    inputs = {"x": (x, dtype), "scale": (scale, wide), **dict(moments)}
    gradients = {"dx": (x.shape, dtype), "dscale": (channels, wide)}
    if moments:
        gradients |= {"dmean": (channels, wide), "dvariance": (channels, wide)}
    if name == "rms_norm":
        offset = None
    else:
        inputs["offset"], gradients["doffset"] = (offset, wide), (channels, wide)
    for weight in rng.permutation(list(gradients)[1:])[: rng.integers(len(gradients))]:
        del gradients[weight]
    skip, in_place = rng.integers(2, size=2).tolist()
    results = run(name, fields, inputs, {"y": (x.shape, dtype)}, skip, in_place and ("y", "x"))
    inputs["dy"] = dy, dtype
    results |= run(f"{name}_grad", fields, inputs, gradients, skip, in_place and ("dx", "dy"))
    reference.check_all(results, truths_of(offset, dy), dtype)


@every_dtype
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_layer_and_rms_norm(name, dtype):
    rng = generator(name + dtype)
    for _ in range(60 if FULL else 15):
        shape = sizes(rng, 3000, 70_000, rng.choice([1, 2000]), product=150_000)
        x = reference.with_hard_moments(normal(shape, dtype), dtype)
        fields = normalization_fields(dtype, shape, rng.choice([0, 1e-3]), "add_squared")
        check_standardization(name, fields, x, dtype, partial(reference.layer_norm, x, [1]), rng)


@every_dtype
def test_group_norm(dtype):
    rng = generator(dtype)
    for _ in range(120 if FULL else 30):
        limits = 60, rng.choice([1, 9000]), 70, rng.choice([40, 40, 4000]), rng.choice([1, 9000])
        samples, positions, groups, group_channels, inner = sizes(rng, *limits, product=200_000)
        groups = max(groups, 1)
        channels = groups * group_channels
        x = reference.with_hard_moments(normal((samples, positions, channels, inner), dtype), dtype)
        extents = samples * positions, channels, inner
        fields = normalization_fields(dtype, extents, rng.choice([0, 1e-3]), "add_squared")
        fields |= {"samples": samples, "groups": groups}
        truths_of = partial(reference.group_norm, x, groups, 2)
        activation = rng.choice(list(ACTIVATIONS))
        check_standardization("group_norm", fields, x, dtype, truths_of, rng, activation)


@every_dtype
def test_batch_norm(dtype):
    rng, wide = generator(dtype), compute_dtype(dtype)
    for _ in range(120 if FULL else 30):
        shape = sizes(rng, 9000, 3000, rng.choice([1, 9000]), product=200_000)
        x, channels = normal(shape, dtype), shape[1]
        fields = normalization_fields(dtype, shape, rng.choice([0, 1e-3]), "add_squared")
        if rng.integers(2):
            x = reference.with_hard_channels(x, dtype, 1)
            outputs = {"mean": channels, "variance": channels, "measured": (2, channels)}
            outputs = {name: (size, wide) for name, size in outputs.items()}
            moments, given = run("batch_moments", fields, {"x": (x, dtype)}, outputs), None
        else:
            given = [normal(channels, wide, 4), np.abs(normal(channels, wide, 5))]
            moments = dict(zip(["mean", "variance"], given, strict=True))
        moments = {name: (values, wide) for name, values in moments.items()}
        truths_of = partial(reference.batch_norm, x, 1, moments=given)
        activation = rng.choice(list(ACTIVATIONS))
        check_standardization("batch_norm", fields, x, dtype, truths_of, rng, activation, moments)


def check_mining(x, labels, weights, dtype, rule):
    wide = compute_dtype(dtype)
    fields = {
        "dtype": DTYPES.index(dtype),
        "rule": RULES.index(rule),
        "rows": x.shape[0],
        "length": x.shape[1],
    }
    inputs = {"x": (x, dtype), "labels": (labels, "int64"), "weights": (weights, wide)}
    inputs["margin"] = 0.3, wide
    shapes = {"loss": (), "dx": x.shape, "dweights": len(x), "dmargin": ()}
    found = run(
        "mining",
        fields | {"saves_gradients": True},
        inputs,
        {name: (shape, wide) for name, shape in shapes.items()},
    )
    loss, dx = euclidean_mining(rule, labels, x, 0.3, weights)
    np.testing.assert_allclose([found["loss"], found["dweights"] @ weights], loss, 1e-4, 1e-6)
    np.testing.assert_allclose(found["dx"], dx, 0, 1e-4 * np.abs(dx).max(initial=1e-3))

    del shapes["loss"]
    for saved in (found, found | {"dx": x, "dmargin": np.nan}):  # the second has saved nothing
        scaled = run(
            "mining_grad",
            fields,
            inputs
            | {"dloss": (2.0, wide)}
            | {f"saved_{key}": (saved[key], wide) for key in shapes},
            {name: (shape, dtype if name == "dx" else wide) for name, shape in shapes.items()},
        )
        for name, result in scaled.items():
            np.testing.assert_allclose(result, 2 * found[name], 1e-2, 1e-7)


@every_dtype
def test_mining(dtype):
    rng = generator(dtype)
    for rule in RULES * (10 if FULL else 2):
        rows, length, classes = sizes(rng, 200, 400, 60, product=200_000)
        x = rng.integers(-30, 30, (rows, length)) / 64  # on which float32 makes the same choices
        check_mining(
            x, rng.integers(classes + 1, size=rows), rng.integers(4, size=rows), dtype, rule
        )


@pytest.mark.parametrize("dtype", ["float32", "float64"] if FULL else ["float32"])
@pytest.mark.parametrize("edges", ["many", "fewer than expected", "more than expected"])
def test_mining_in_several_rounds(edges, dtype):
    """The first sample's class sets what is expected, and each round then corrects that."""
    rng = generator(dtype)
    x, labels = rng.integers(-30, 30, (1301, 17)) / 64, rng.integers(2, size=1301)
    if edges == "fewer than expected":
        x[:, 0] += 2 * labels
    if edges == "more than expected":
        labels[0] = 2
    check_mining(x, labels, rng.integers(1, 3, size=len(x)), dtype, "semihard")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logsumexp(dtype):
    rng = generator(dtype)
    for _ in range(80 if FULL else 15):
        rows, columns, length = sizes(rng, 1500, 1500, 600, product=2_000_000)
        case = logsumexp_case(rng, rows, columns, length)
        names = ["x", "y", "bias", "x_ids", "y_ids", "row_mask", "drows", "dcolumns"]
        dtypes = [dtype] * 3 + ["int64", "int64", "bool", dtype, dtype]
        inputs = list(zip(names, zip(case, dtypes, strict=True), strict=True))
        fields = {"dtype": DTYPES.index(dtype), "x_rows": rows, "y_rows": columns, "length": length}
        shapes = {"rows": rows, "columns": columns}
        shapes |= {"products": rows * -(-columns // 32) * 32} if rng.integers(2) else {}
        results = run(
            "logsumexp", fields, dict(inputs[:6]), {k: (v, dtype) for k, v in shapes.items()}
        )
        gradients = run(
            "logsumexp_grad",
            fields,
            dict(inputs) | {key: (value, dtype) for key, value in results.items()},
            {f"d{name}": (case[i].shape, dtype) for i, name in enumerate(names[:3])},
        )
        check_logsumexps([results["rows"], results["columns"], *gradients.values()], case, dtype)


@every_dtype
def test_cross_entropy(dtype):
    rng, wide = generator(dtype), compute_dtype(dtype)
    for _ in range(60 if FULL else 12):
        rows, columns, length = sizes(rng, 1500, 1500, 600, product=2_000_000)
        case = cross_entropy_case(rng, rows, columns, length, dtype)
        dtypes = [dtype] * 2 + [wide] * 4 + ["int64"] * 3
        inputs = dict(zip(case, zip(case.values(), dtypes, strict=True), strict=True))
        normalize, saves, as_expected = rng.random(3) < [0.5, 0.8, 0.5]
        fields = {"dtype": DTYPES.index(dtype), "x_rows": rows, "y_rows": columns, "length": length}
        fields["normalize"] = bool(normalize)
        shapes = {name: np.shape(case[name[1:]]) for name in CROSS_ENTROPY_GRADIENTS}
        saved = run(
            "cross_entropy",
            fields | {"saves_gradients": bool(saves)},
            inputs,
            {"losses": (rows, wide)} | {f"saved_{key}": (shapes[key], wide) for key in shapes},
        )
        losses = saved.pop("losses")
        dlosses = np.full(rows, 0.5) if as_expected else rng.random(rows)
        gradients = run(
            "cross_entropy_grad",
            fields,
            inputs | {key: (value, wide) for key, value in (saved | {"dlosses": dlosses}).items()},
            {f"out_{key}": (shapes[key], inputs[key[1:]][1]) for key in shapes},
        )
        check_cross_entropy([losses, *gradients.values()], case, normalize, dlosses, dtype)


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_the_screen(dtype):
    rng = generator(dtype)
    for form, metric in [(0, "euclidean"), (1, "cosine"), (2, "dot")] * (10 if FULL else 1):
        rows, extra_keys, extra_length, k = sizes(rng, 40, 500, 60, 8, product=50_000)
        rows += 5 * (form > 0)  # which is enough for tiles and for nominees
        count, length, k = 2048 + extra_keys, 32 + extra_length, k + 1
        kind = rng.choice(HARD_KINDS[:4])
        x, y = (hard_points(kind, (n, length), dtype, n) for n in (rows, count))
        fields = {"dtype": DTYPES.index(dtype), "form": form, "rows": count, "length": length}
        shape, centre = (count, (length + 31) // 16 * 16), {"centre": (y[0], "float32")}
        codes = run("encode", fields, {"keys": (y, dtype)} | centre, {"codes": (shape, "uint8")})[
            "codes"
        ]
        width = 16 * int(rng.integers(1, length // 16 + 1))
        widths = {"axes_columns": width, "axes_width": width}
        sketched = {"axes": (np.linalg.qr(rng.standard_normal((length, width)))[0], "float32")}
        inputs = {"keys": (y, dtype)} | centre | sketched
        rows_of = run("encode", fields | widths, inputs, {"codes": ((count, width + 16), "uint8")})
        padded = np.pad(rows_of["codes"], [(0, -count % 16), (0, 0)])
        sketched["sketches"] = padded.reshape(-1, 16, width // 4 + 4, 4).swapaxes(1, 2), "uint8"
        fields = point_fields(dtype, metric.replace("dot", "cosine"), x[None].shape, y[None].shape)
        fields |= {"k": k, "by_product": metric == "dot"}
        outputs = {"distances": ((rows, k), "float32"), "indices": ((rows, k), "int64")}
        coded = {"codes": (codes, "uint8")} | centre
        for prepared in ({}, coded, coded | sketched):
            inputs = {"x": (x, dtype), "y": (y, dtype)} | prepared
            found = run("search", fields | widths, inputs, outputs)
            reference.check_neighbors(*found.values(), x, y, metric, "float32")


@every_dtype
def test_the_search_at_any_size(dtype):
    rng, wide = generator(dtype), compute_dtype(dtype)
    for metric in [*METRICS, "dot"] * (20 if FULL else 4):
        rows, count, length, k = sizes(rng, 60, 2000, 60, 20, product=200_000)
        count, k = max(count, 1), min(k + 1, max(count, 1))
        x, y = (hard_points("duplicates and zeros", (n, length), dtype, n) for n in (rows, count))
        fields = point_fields(dtype, metric.replace("dot", "cosine"), x[None].shape, y[None].shape)
        found = run(
            "search",
            fields
            | {
                "k": k,
                "by_product": metric == "dot",
                "excluded_rows": rows,
                "excluded_per_query": 2,
            },
            {"x": (x, dtype), "y": (y, dtype), "excluded": (np.full((rows, 2), -1), "int64")},
            {"distances": ((rows, k), wide), "indices": ((rows, k), "int64")},
        )
        reference.check_neighbors(*found.values(), x, y, metric, wide)


@every_dtype
def test_filters_a_large_k_and_a_radius(dtype):
    rng, wide = generator(dtype), compute_dtype(dtype)
    for _ in range(40 if FULL else 8):
        rows, count, length = rng.integers(1, 50), rng.choice([1, 200, 2300]), rng.choice([3, 37])
        x, y = (rng.integers(-3, 4, (n, length)) for n in (rows, count))
        k, where_rows, excluded_rows = rng.choice([3, 80]), *rng.choice([1, rows], 2)
        filters = {
            "valid": rng.random(count) < 0.9,
            "attributes": rng.integers(6, size=(count, 2)),
            "where": rng.integers(-2, 6, (where_rows, 2)),
            "excluded": rng.integers(-1, count, (excluded_rows, 3)),
            "ragged": rng.integers(-1, count, 9),
            "spans": rng.integers(10, size=(rows, 2)),
        }
        fields = point_fields(dtype, "sqeuclidean", x[None].shape, y[None].shape)
        counts = {"attribute_count": 2, "where_rows": where_rows, "ragged_count": 9}
        counts |= {"excluded_rows": excluded_rows, "excluded_per_query": 3, "k": k}
        points = {"x": (x, dtype), "y": (y, dtype)}
        found = run(
            "search",
            fields | counts,
            points | {key: (value, value.dtype.name) for key, value in filters.items()},
            {"distances": ((rows, k), wide), "indices": ((rows, k), "int64")},
        )
        squares, keys = ((x[:, None] - y) ** 2).sum(2), np.arange(count)
        for i, (begin, end) in enumerate(filters["spans"]):
            where = filters["where"][i % where_rows]
            excluded = filters["excluded"][i % excluded_rows]
            eligible = filters["valid"] & ((filters["attributes"] == where) | (where < 0)).all(1)
            eligible &= ~np.isin(keys, [*excluded, *filters["ragged"][begin:end]])
            best = keys[eligible][np.argsort(squares[i, eligible], kind="stable")[:k]]
            np.testing.assert_array_equal(found["indices"][i], [*best, *[-1] * (k - len(best))])

        near = squares <= (radius := np.floor(np.quantile(squares, 0.02)) + 0.5)
        total = int(near.sum())
        sizes_of = {"indices": total, "row_lengths": rows, "total": ()}
        found = run(
            "within",
            fields | {"k": total, "max_pairs": total},
            points | {"radius": (radius, wide)},
            {"distances": (total, wide)} | {key: (size, "int64") for key, size in sizes_of.items()},
        )
        np.testing.assert_array_equal(found["row_lengths"], near.sum(1))
        np.testing.assert_array_equal(
            found["distances"], squares[near.nonzero()[0], found["indices"]]
        )
