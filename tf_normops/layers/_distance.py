"""The layers that compare two inputs."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.distance.cosine_similarity import cosines_shape, unrounded_cosines
from tf_normops._ops.distance.row_distance import L2_DISTANCE, SQUARED_L2_DISTANCE, row_count
from tf_normops._tensors import COMPUTE_DTYPES
from tf_normops._types import Config, Masks, Shape, Tensors
from tf_normops.layers._base import Layer, register


class _PairLayer(Layer):
    """Called on `[x, y]`. Under mixed precision it gives float32, and rounds nothing to 16 bits."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})

    def _pair(self, items: Any) -> tuple[Any, Any]:
        is_pair = isinstance(items, list | tuple) and len(items) == 2
        if not is_pair or any(item is None or isinstance(item, int) for item in items):
            raise ValueError(
                f"{type(self).__name__}: got {items}, but must be called on a list of two tensors"
            )
        return items[0], items[1]

    def _operands(self, inputs: Sequence[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """The inputs in this layer's dtype, or in 16 bits where the kernels widen them to it."""
        name = type(self).__name__
        x, y = (
            arguments.float_tensor(name, "an input", self._floats(item, self.dtype))
            for item in self._pair(inputs)
        )
        if x.shape.rank is not None and y.shape.rank is not None:
            self.compute_output_shape([tuple(x.shape), tuple(y.shape)])
        if x.dtype == y.dtype and COMPUTE_DTYPES[x.dtype] == self.dtype:
            return x, y
        return tf.cast(x, self.dtype), tf.cast(y, self.dtype)

    def build(self, input_shape: Sequence[Shape]) -> None:
        self.compute_output_shape(input_shape)

    def compute_output_spec(self, inputs: Sequence[keras.KerasTensor]) -> keras.KerasTensor:
        shape = self.compute_output_shape([item.shape for item in self._pair(inputs)])
        return keras.KerasTensor(shape, self.dtype)


class _RowDistance(_PairLayer):
    """A row of the output is masked when either input has that row wholly masked."""

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        return (row_count(type(self).__name__, *self._pair(input_shape)), 1)

    def compute_mask(self, inputs: Tensors, mask: Masks | None = None) -> tf.Tensor | None:
        if mask is None or all(item is None for item in mask):
            return None
        # An input without a mask still counts: the other one may have a single row.
        x_rows, y_rows = (
            _any_in_row(keras.ops.ones_like(tensor[:, :1], "bool") if item is None else item)
            for tensor, item in zip(inputs, mask, strict=True)
        )
        return keras.ops.logical_and(x_rows, y_rows)


def _any_in_row(mask: tf.Tensor) -> tf.Tensor:
    return keras.ops.any(mask, axis=list(range(1, len(mask.shape))))


@register
class SquaredL2Distance(_RowDistance):
    """The squared distance between the rows of `[x, y]`. See `tf_normops.squared_l2_distance`.

    >>> print(tf_normops.layers.SquaredL2Distance()([np.zeros((1, 2)), np.array([[3, 4]])]).numpy())
    [[25.]]
    """

    _function = "squared_l2_distance"

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        x, y = self._operands(inputs)
        return SQUARED_L2_DISTANCE(x, y, num_differences=0, Tout=tf.as_dtype(self.dtype))[0]


@register
class L2Distance(_RowDistance):
    """The distance between the rows of `[x, y]`. See `tf_normops.l2_distance`.

    >>> print(tf_normops.layers.L2Distance()([np.zeros((1, 2)), np.array([[3, 4]])]).numpy())
    [[5.]]
    """

    _function = "l2_distance"

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        x, y = self._operands(inputs)
        return tf.cast(L2_DISTANCE(x, y, Tout=COMPUTE_DTYPES[x.dtype])[0], self.dtype)


@register
class CosineSimilarity(_PairLayer):
    """The cosine between the vectors of `[x, y]`. See `tf_normops.cosine_similarity`.

    A cosine is masked when either of its vectors is wholly masked.

    >>> print(tf_normops.layers.CosineSimilarity()([np.eye(2), np.array([[2, 0]])]).numpy())
    [1. 0.]
    """

    _function = "cosine_similarity"

    def __init__(self, axis: int = -1, epsilon: float = 1e-12, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = arguments.integer(type(self).__name__, "axis", axis)
        self.epsilon = arguments.epsilon(type(self).__name__, epsilon)

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        x, y = self._operands(inputs)
        return tf.cast(unrounded_cosines(x, y, self.axis, float(self.epsilon)), self.dtype)

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        x, y = map(tf.TensorShape, self._pair(input_shape))
        return cosines_shape(type(self).__name__, x, y, self.axis)

    def compute_mask(self, inputs: Tensors, mask: Masks | None = None) -> tf.Tensor | None:
        if mask is None or all(item is None for item in mask):
            return None
        x, y = (keras.ops.ones_like(tensor, "bool") for tensor in inputs)
        kept = keras.ops.logical_and(x, y)
        for tensor, item in zip(inputs, mask, strict=True):
            if item is not None:
                # A Keras mask covers the leading axes of its tensor.
                for _ in range(len(tensor.shape) - len(item.shape)):
                    item = keras.ops.expand_dims(item, -1)
                kept = keras.ops.logical_and(kept, item)
        return keras.ops.any(kept, axis=self.axis)

    def get_config(self) -> Config:
        return {**super().get_config(), "axis": self.axis, "epsilon": self.epsilon}
