"""The search op, with all that an index needs of it, and the op that encodes an index's keys."""

import functools
import math
import os
import sys
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.neighbors.columns import FORMS, Columns
from tf_normops._ops.neighbors.search_gradient import search_gradient
from tf_normops._runtime import library
from tf_normops._runtime.op import Kernel, Op
from tf_normops._runtime.targets import Target
from tf_normops._runtime.tracing import tracing_for_a_file, unconverted
from tf_normops._stock.filters import KeyMetadata, Queries
from tf_normops._stock.metrics import between_rows
from tf_normops._stock.rounding import unless_keys_are_rounded
from tf_normops._stock.search import ShortlistSearch
from tf_normops._tensors import COMPUTE_DTYPES, HOST, ceil_div, int64, size, take_rows, with_shape
from tf_normops._types import Size, Tensors

# About as many multiplications as the kernels, which are for Linux only, make in a second.
_WORK_OF_A_CALL = 2**35 * (len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1)
# The inputs that may have a row for each query.
_OF_EACH_QUERY = ("queries", "exclude", "spans", "where")


def needed_columns(columns: Columns, has_where: bool) -> Columns:
    form = "kernel" if SEARCH.kernel_can_run() else "stock form"
    return columns.read_by(form, *["where"] * has_where)


class SearchInputs(NamedTuple):
    """The op's inputs, in its order. cc/ops/search.cc describes them. None is absent."""

    queries: tf.Tensor
    keys: tf.Tensor
    key_count: tf.Tensor
    places: tf.Tensor | None = None
    exclude: tf.Tensor | None = None
    ids: tf.Tensor | None = None
    codes: tf.Tensor | None = None
    centre: tf.Tensor | None = None
    squares: tf.Tensor | None = None
    ragged_exclude: tf.Tensor | None = None
    spans: tf.Tensor | None = None
    valid: tf.Tensor | None = None
    attributes: tf.Tensor | None = None
    where: tf.Tensor | None = None
    axes: tf.Tensor | None = None
    sketch_width: tf.Tensor | None = None
    sketches: tf.Tensor | None = None

    def of_queries(self, rows: slice) -> "SearchInputs":
        """The eager inputs for some queries. One that all queries share stays whole."""
        parts = {}
        for name in _OF_EACH_QUERY:
            given = getattr(self, name)
            if given is not None and len(given) == len(self.queries):
                parts[name] = given[rows]
        return self._replace(**parts)


def unfilled_distance(metric: str) -> float:
    if metric == "dot":
        return -math.inf
    return math.inf


def eager_parts(queries: tf.Tensor, keys: tf.Tensor, k: Size) -> list[slice]:
    """Python notices Ctrl-C only between ops, so a long eager search takes its queries in parts."""
    if not tf.executing_eagerly():
        return [slice(None)]
    rows = queries.shape[0]
    count, length = keys.shape
    work = rows * (count * (length + 16) + 2**12 * int(k))
    # A call with very few queries would sum in another order, and so change the last bits.
    parts = max(min(ceil_div(work, _WORK_OF_A_CALL), rows // 16), 1)
    return [slice(rows * i // parts, rows * (i + 1) // parts) for i in range(parts)]


@unconverted
def search(
    queries: tf.Tensor,
    columns: Columns,
    k: int | tf.Tensor,
    metric: str,
    exclude: arguments.Exclusions | None = None,
    where: tf.Tensor | None = None,
    *,
    exclude_self: bool = False,
    distinct_ids: bool = False,
    name: str | None = None,
) -> Tensors:
    """Distances in the compute type, and indices. Every negative value of `where` matches all."""
    of_keys = needed_columns(columns, has_where=where is not None)._asdict()
    inputs = SearchInputs(queries, key_count=of_keys.pop("used"), where=where, **of_keys)
    if exclude is not None and exclude.spans is None:
        inputs = inputs._replace(exclude=exclude.values)
    elif exclude is not None:
        inputs = inputs._replace(ragged_exclude=exclude.values, spans=exclude.spans)
    attrs = {"metric": metric, "exclude_self": exclude_self, "distinct_ids": distinct_ids}
    return SEARCH(*inputs, name=name, options={"k": k}, **attrs)


def _call_kernel(
    kernel: Kernel, *given: tf.Tensor | None, k: Size, exclude_self: bool, **attrs: Any
) -> Tensors:
    places = _empty((k, 0), tf.int32) if isinstance(k, int) else tf.zeros([k, 0], tf.int32)
    inputs = SearchInputs(*given)._replace(places=places)
    parts = eager_parts(inputs.queries, inputs.keys, k)
    if len(parts) == 1:
        return kernel(*_with_empty_inputs(inputs), exclude_self=exclude_self, **attrs)

    # A result that cannot fit must fail now, and not after hours of parts that do.
    tf.raw_ops.Empty(shape=[len(inputs.queries), k], dtype=tf.int64)
    if exclude_self:  # a part's queries are not numbered as the keys are
        inputs = _excluding_own_indices(inputs)
    results = [
        kernel(*_with_empty_inputs(inputs.of_queries(part)), exclude_self=False, **attrs)
        for part in parts
    ]
    return [tf.concat(pieces, 0) for pieces in zip(*results, strict=True)]


def _excluding_own_indices(inputs: SearchInputs) -> SearchInputs:
    rows = len(inputs.queries)
    exclude = tf.range(rows, dtype=tf.int64)[:, None]
    if inputs.exclude is not None:
        given = tf.broadcast_to(inputs.exclude, [rows, inputs.exclude.shape[1]])
        exclude = tf.concat([given, exclude], 1)
    return inputs._replace(exclude=exclude)


def _with_empty_inputs(inputs: SearchInputs) -> list[tf.Tensor | Tensors]:
    """An absent input is empty, but for the last three, which are lists of no or one tensor."""
    filled = []
    for name, value in inputs._asdict().items():
        if name in SearchInputs._fields[-3:]:
            value = [] if value is None else [value]
        elif value is None:
            shape = (1, 0) if name in ("exclude", "where") else (0,)
            dtype = FORMS[name].dtype_beside(inputs.keys.dtype) if name in FORMS else tf.int64
            value = _empty(shape, dtype)
        filled.append(value)
    return filled


def _empty(shape: tuple[int, ...], dtype: tf.DType) -> tf.Tensor:
    """An eager call shares these, since making them would take longer than a small search."""
    if tf.executing_eagerly():
        return _shared_empty(shape, dtype)
    return tf.constant(np.empty(shape, dtype.as_numpy_dtype))


@functools.lru_cache(64)
def _shared_empty(shape: tuple[int, ...], dtype: tf.DType) -> tf.Tensor:
    with tf.device(HOST):
        return tf.zeros(shape, dtype)


def encode_keys(
    keys: tf.Tensor, centre: tf.Tensor, metric: str, axes: tf.Tensor | None = None
) -> tf.Tensor:
    """The codes that the CPU's kernel screens by, or with `axes` the sketches, a row for each key.

    Without kernels, they have no columns.
    """
    if library.ops is None:
        return tf.zeros([size(keys), 0], tf.uint8)
    with tf.device(HOST):
        optional_axes = [] if axes is None else [axes]
        return ENCODE_KEYS.raw(keys, centre, optional_axes, metric)


def _present(tensor: tf.Tensor | None) -> tf.Tensor | None:
    if tensor is None or tensor.shape.num_elements() == 0:
        return None
    return tensor


def _present_rows(tensor: tf.Tensor | None) -> tf.Tensor | None:
    if tensor is None or _present(tensor) is None or tensor.shape[1:] == [0]:
        return None
    return with_shape(tensor, [None, None])


def stock_search(
    *given: tf.Tensor | None,
    metric: str,
    exclude_self: bool,
    target: Target,
    distinct_ids: bool = False,
    k: int | tf.Tensor | None = None,
) -> Tensors:
    """`k` stands in for `places`."""
    inputs = SearchInputs(*given)
    queries = with_shape(inputs.queries, [None, None])
    keys = with_shape(inputs.keys, [None, None])
    if k is None:
        k = size(with_shape(inputs.places, [None, None]))
    if isinstance(k, int) and k == 0:
        return [tf.zeros([size(queries), 0], t) for t in (COMPUTE_DTYPES[keys.dtype], tf.int64)]
    exclude = _present_rows(inputs.exclude)
    where = _present_rows(inputs.where)
    if exclude is not None and exclude.shape[1] is None and target.is_export:
        # ONNX Runtime reshapes nothing that is empty, so the rows get one place of padding.
        exclude = tf.pad(exclude, [[0, 0], [0, 1]], constant_values=-1)
    count = tf.minimum(inputs.key_count, int64(size(keys)))
    if keys.shape[0] == 0:  # there must be a row to gather, even if it is never found
        keys = tf.zeros([1, size(keys, 1)], keys.dtype)
        where = None

    own = int64(tf.range(size(queries))) if exclude_self else None
    ragged = _present(inputs.ragged_exclude)
    spans = None if ragged is None else _present(inputs.spans)
    asked = Queries(queries, own, exclude, spans, where)
    metadata = KeyMetadata(count, *map(_present, (inputs.ids, inputs.valid, inputs.attributes)))
    squares = _present(inputs.squares)
    searcher = ShortlistSearch(
        asked, keys, metadata, ragged, squares, k, metric, distinct_ids, target
    )
    indices = searcher.indices()
    if target.is_export or tracing_for_a_file():
        indices = unless_keys_are_rounded(indices, keys)

    # The keys that were found are measured again, this time with a gradient.
    filled = indices >= 0
    found = take_rows(keys, tf.maximum(indices, 0))
    found = tf.where(tf.expand_dims(filled, 2), found, tf.ones([], keys.dtype))
    distances = between_rows(queries[:, None], found, metric)
    return tf.where(filled, distances, unfilled_distance(metric)), indices


def _stock_codes(
    keys: tf.Tensor, _: tf.Tensor, *axes: tf.Tensor, metric: str, target: Target
) -> Tensors:
    """Bytes of 255 mark a key that has no codes, which the screen always lets through."""
    coordinates = size(axes[0] if axes else keys, 1)
    width = ceil_div(coordinates, 16) * 16 + 16  # CodeBytes of cc/core/search_args.h
    return [tf.fill([size(keys), width], tf.constant(255, tf.uint8))]


def query_rows(op: tf.Operation, varies: list[bool]) -> list[int] | None:
    """Under tf.vectorized_map, examples that search the same keys are just more queries."""
    names = SearchInputs._fields
    varied = {name for name, is_varied in zip(names, varies, strict=False) if is_varied}
    if op.get_attr("exclude_self") or not varied <= {"queries", "exclude", "where"}:
        return None
    chosen = []
    for i, (name, given) in enumerate(zip(names, op.inputs, strict=False)):
        is_shared = name not in _OF_EACH_QUERY or given.shape[:1] in ([0], [1])
        if name == "queries" or name in varied or not is_shared:
            chosen.append(i)
    if any(op.inputs[i].shape.rank != 2 for i in chosen):
        return None
    return chosen


SEARCH = Op(
    "SearchV2",
    ("exclude_self", "distinct_ids", "metric"),
    stock_search,
    search_gradient,
    call_kernel=_call_kernel,
    batched_rows=query_rows,
)
ENCODE_KEYS = Op(
    "EncodeKeys",
    ("metric",),
    _stock_codes,
    call_kernel=lambda kernel, keys, centre, *axes, **attrs: kernel(keys, centre, axes, **attrs),
)
