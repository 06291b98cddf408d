"""Dtypes, sizes and gradients of tensors. A size may or may not be known while tracing."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_normops._types import Gradients, Size, Tensors

HOST = "CPU:0"

COMPUTE_DTYPES = {
    tf.float16: tf.float32,
    tf.bfloat16: tf.float32,
    tf.float32: tf.float32,
    tf.float64: tf.float64,
}
# By the dtype's name, which NumPy and TensorFlow share. Each type of float has every integer below
# this size, and from there on neighbours share a value.
EXACT_INTEGERS = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**53}


def in_compute_type(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, COMPUTE_DTYPES[x.dtype])


def size(tensor: tf.Tensor, axis: int = 0) -> Size:
    if tensor.shape[axis] is None:
        return tf.shape(tensor)[axis]
    return tensor.shape[axis]


def with_shape(tensor: tf.Tensor, shape: tf.TensorShape | Sequence[int | None]) -> tf.Tensor:
    """Tells the trace what is sure to hold. tf.ensure_shape would leave an op that LiteRT lacks."""
    if not tensor.shape.is_subtype_of(tf.TensorShape(shape)):
        tensor = tf.identity(tensor)
        tensor.set_shape(shape)
    return tensor


def with_ranks(tensors: Sequence[tf.Tensor | None], ranks: Sequence[int]) -> tuple[tf.Tensor, ...]:
    """`with_shape` for the inputs of a node, whose ranks may be unknown. None stays None."""
    return tuple(
        None if tensor is None else with_shape(tensor, [None] * rank)
        for tensor, rank in zip(tensors, ranks, strict=True)
    )


def minimum(a: Size, b: Size) -> Size:
    """Of two sizes. It stays an int if both are."""
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    return tf.minimum(a, b)


def maximum(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    return tf.maximum(a, b)


def ceil_div(a: Size, b: Size) -> Size:
    return (a + (b - 1)) // b


def int64(value: Size) -> tf.Tensor:
    """For arithmetic on many indices. On a GPU, TensorFlow does that of int32 on the host."""
    return tf.cast(value, tf.int64)


def take_rows(table: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """tf.gather with a dense gradient, which the reshape brings about."""
    return tf.gather(tf.reshape(table, tf.shape(table)), rows)


def first_rows(values: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """One row of `values` for each of `rows`.

    XLA drops a check that there are enough. So the last row is repeated where there are too few,
    and a guarded result is then NaN and not an error about shapes. A slice would also lose XLA's
    bound on a batch size that depends on data.
    """
    if rows.shape[0] is not None and values.shape[0] is not None:
        if values.shape[0] == rows.shape[0]:
            return values
        return values[: rows.shape[0]]
    return take_rows(values, tf.minimum(tf.range(size(rows)), size(values) - 1))


def pull_back(function: Callable[..., Tensors], inputs: Tensors, upstream: Tensors) -> Gradients:
    """The gradients of the float inputs, and None for the others."""
    # The copies keep apart two inputs that are the same tensor.
    inputs = [tf.identity(tensor) for tensor in inputs]
    floats = [tensor for tensor in inputs if tensor.dtype.is_floating]
    with tf.GradientTape() as tape:
        tape.watch(floats)
        outputs = list(function(*inputs))
    upstream = [tf.convert_to_tensor(gradient) for gradient in upstream[: len(outputs)]]
    found = iter(tape.gradient(outputs, floats, upstream, unconnected_gradients="zero"))
    return [next(found) if tensor.dtype.is_floating else None for tensor in inputs]
