"""The aliases in the package's annotations."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy.typing as npt
import tensorflow as tf

# A tensor, or what converts to one.
TensorLike: TypeAlias = tf.Tensor | tf.Variable | npt.ArrayLike
Tensors: TypeAlias = Sequence[tf.Tensor]
# One for each input of an op, and None for an input that has none.
Gradients: TypeAlias = list[tf.Tensor | None]
# Keras's, one for each input of a layer.
Masks: TypeAlias = Sequence[tf.Tensor | None]
# An int if it is known while tracing, and otherwise a scalar tensor.
Size: TypeAlias = int | tf.Tensor
# None stands for a size that is not known.
Shape: TypeAlias = tuple[int | None, ...]
# None stands for all of them.
Axes: TypeAlias = int | Sequence[int] | tf.Tensor | None
# Ids for all queries, or a row of them for each. The rows may be sets, and differ in length.
IdLists: TypeAlias = TensorLike | tf.RaggedTensor | Iterable[int] | Iterable[Iterable[int]]
# Of a Keras object.
Config: TypeAlias = dict[str, Any]
# What the `get` of keras.initializers, keras.regularizers or keras.constraints takes.
Identifier: TypeAlias = str | Config | Callable[..., tf.Tensor] | None
# Of an index: a tensor, an array, a variable or an entry of a file; or None, if it is absent.
Column: TypeAlias = Any
