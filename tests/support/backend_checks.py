"""Runs a back end on buffers of exactly the right size, and holds it to the reference.

NORMOPS_BACKEND_LIBRARY names the build: CUDA on a GPU or the emulator, or sanitized CPU kernels.
NORMOPS_BACKEND_SERVER is instead the command of a server.
"""

import os
import shlex

import numpy as np
import reference
from binding import Library, distance_fields, normalization_fields, point_fields
from reference import METRICS, compute_dtype, normal, stored
from remote_library import RemoteLibrary

if server := os.environ.get("NORMOPS_BACKEND_SERVER"):
    LIBRARY = RemoteLibrary(shlex.split(server))
else:
    LIBRARY = Library(os.environ["NORMOPS_BACKEND_LIBRARY"])
EMULATOR = LIBRARY.emulator


def run(name, fields, inputs, outputs, skip=0, reuse=None):
    """Runs an op twice, the emulator's threads reversed the second time, to the same bits.

    `inputs` are (values, dtype) and `outputs` (shape, dtype). Buffers start `skip` elements past
    an aligned address, and `reuse` is an output and the input whose buffer it takes.
    """
    runs = []
    for reversed_order in (0, 1):
        if EMULATOR is not None:
            EMULATOR.reversed = reversed_order
        buffers = {key: LIBRARY.upload(*value, skip) for key, value in inputs.items()}
        if "y" in inputs and inputs["y"][0] is inputs["x"][0]:  # as for one tensor given twice
            buffers["y"] = buffers["x"]
        for key, (shape, dtype) in outputs.items():
            buffers[key] = LIBRARY.upload(np.full(shape, np.nan), dtype, skip)
        if reuse and reuse[0] in outputs:
            buffers[reuse[0]] = buffers[reuse[1]]
        LIBRARY.run(name, **fields, **buffers)
        runs.append({key: LIBRARY.download(buffers[key], *outputs[key]) for key in outputs})
        LIBRARY.free_all()
    for key in outputs:
        np.testing.assert_array_equal(runs[0][key], runs[1][key], f"{key} depends on the order")
    return runs[0]


def normalize(
    x, dy, dtype, epsilon, mode, scale=None, dnorm=None, omit=None, in_place=False, skip=0
):
    wide = compute_dtype(dtype)
    fields = normalization_fields(dtype, x.shape, epsilon, mode)
    inputs = {"x": (x, dtype)}
    outputs = {"y": (x.shape, dtype)}
    gradients = {"dx": (x.shape, dtype)}
    if scale is not None:
        fields["shared_scale"] = scale.ndim == 0
        inputs["scale"], gradients["dscale"] = (scale, wide), (scale.shape, wide)
    if dnorm is not None:
        outputs["norm"] = (dnorm.shape, wide)
    results = run("normalize", fields, inputs, outputs, skip, in_place and ("y", "x"))
    inputs["dy"] = (dy, dtype)
    if dnorm is not None:
        inputs["dnorm"] = (dnorm, wide)
    gradients.pop(omit, None)
    return results | run(
        "normalize_grad", fields, inputs, gradients, skip, in_place and ("dx", "dy")
    )


def check_normalize(
    x, dtype, epsilon=1e-12, mode="max_squared", dy=None, scale=None, norm=False, **options
):
    x = stored(x, dtype)
    dy = normal(x.shape, dtype, 1) if dy is None else stored(dy, dtype)
    scale = None if scale is None else stored(scale, compute_dtype(dtype))
    dnorm = normal((x.shape[0], 1, x.shape[2]), compute_dtype(dtype), 2) if norm else None
    results = normalize(x, dy, dtype, epsilon, mode, scale, dnorm, **options)
    reference.check_all(
        results, reference.normalize(x, 1, epsilon, mode, dtype, scale, dy, dnorm), dtype
    )


def check_distance(x, y, dtype, difference=False, wide_out=False, omit=None, skip=0):
    out_dtype = compute_dtype(dtype) if wide_out else dtype
    fields = distance_fields(dtype, out_dtype, len(x), len(y), x.shape[1])
    shape = (fields["rows"], x.shape[1])
    inputs, outputs = {"x": (x, dtype), "y": (y, dtype)}, {"out": ((shape[0], 1), out_dtype)}
    if difference:
        outputs["difference"] = (shape, dtype)
    results = run("distance", fields, inputs, outputs, skip)
    dout, ddifference = normal((shape[0], 1), out_dtype, 2), None
    inputs["dout"] = (dout, out_dtype)
    if difference:
        ddifference = normal(shape, dtype, 3)
        inputs["ddifference"] = (ddifference, dtype)
    gradients = {key: (side.shape, dtype) for key, side in (("dx", x), ("dy", y)) if key != omit}
    results |= run("distance_grad", fields, inputs, gradients, skip)
    truths = reference.squared_distance(x, y, dout, ddifference)
    truths["out"].check(results.pop("out"), out_dtype, "out")
    reference.check_all(results, truths, dtype)


def check_cosine(x, y, dtype, epsilon, skip=0):
    x, y, wide = stored(x, dtype), stored(y, dtype), compute_dtype(dtype)
    dout = normal(x.shape[::2], wide, 2)
    fields = normalization_fields(dtype, x.shape, epsilon, "max_squared")
    inputs = {"x": (x, dtype), "y": (y, dtype)}
    truths = reference.cosine(x, y, 1, epsilon, dtype, dout)
    out = run("cosine", fields, inputs, {"out": (dout.shape, wide)}, skip)["out"]
    truths["out"].check(out, wide)
    outputs = {"dx": (x.shape, dtype), "dy": (x.shape, dtype)}
    gradients = run("cosine_grad", fields, inputs | {"dout": (dout, wide)}, outputs, skip)
    reference.check_all(gradients, truths, dtype)


def check_root_distance(x, y, dtype):
    wide = compute_dtype(dtype)
    fields = distance_fields(dtype, wide, len(x), len(y), x.shape[1]) | {"root": True}
    outputs = {"out": ((fields["rows"], 1), wide)}
    out = run("distance", fields, {"x": (x, dtype), "y": (y, dtype)}, outputs)["out"]
    reference.root_distance(x, y, 1)["out"].check(out, wide)


def check_pairwise(x, y, dtype, metric):
    """For points of shape (batch, rows, length). Returns the distances."""
    fields, wide = point_fields(dtype, metric, x.shape, y.shape), compute_dtype(dtype)
    outputs = {"out": ((*x.shape[:2], y.shape[1]), wide)}
    out = run("pairwise", fields, {"x": (x, dtype), "y": (y, dtype)}, outputs)["out"]
    reference.pairwise(x, y, metric).check(out, wide)
    return out


def check_pull(x, y, dtype):
    weights = normal((*x.shape[:2], y.shape[1]), dtype, 2)
    inputs = {"x": (x, dtype), "y": (y, dtype), "weights": (weights, dtype)}
    fields = point_fields(dtype, METRICS[0], x.shape, y.shape)
    out = run("pull", fields, inputs, {"out": (x.shape, dtype)})["out"]
    reference.pull(x, y, weights).check(out, dtype)


def check_neighbors(queries, keys, dtype, metric, k):
    x, y = queries[None], (queries if keys is None else keys)[None]
    fields, wide = point_fields(dtype, metric, x.shape, y.shape), compute_dtype(dtype)
    found = run(
        "neighbors",
        fields | {"k": k, "exclude_self": keys is None},
        {"x": (x, dtype), "y": (y, dtype)},
        {"distances": ((len(queries), k), wide), "indices": ((len(queries), k), "int64")},
    )
    reference.check_neighbors(*found.values(), queries, keys, metric, wide)
    (matrix,) = check_pairwise(x, y, dtype, metric)
    if keys is None:
        np.fill_diagonal(matrix, np.inf)
    np.testing.assert_array_equal(found["indices"], np.argsort(matrix, 1, kind="stable")[:, :k])
