"""The labelled inputs that the callback embeds after each epoch: arrays, or a dataset."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.src.trainers.data_adapters import get_data_adapter
from keras.src.trainers.data_adapters.array_data_adapter import can_convert_arrays

from tf_normops._retrieval.labels import label_array
from tf_normops._types import TensorLike


class Samples:
    """`names` are those of the caller's two arguments. Without `labels`, the dataset holds them.

    `has_exclude` says that the caller refers to the samples by their positions in any case.
    """

    def __init__(
        self,
        function: str,
        names: tuple[str, str],
        inputs: Any,
        labels: TensorLike | None,
        has_exclude: bool,
    ) -> None:
        self._function = function
        self._name, self._labels_name = names
        self._inputs = inputs
        self._labels = None if labels is None else label_array(function, names[1], labels)
        if keras.tree.is_nested(inputs) or can_convert_arrays(inputs):
            if labels is None:
                raise self._no_labels()
            return
        dataset = get_data_adapter(inputs).get_tf_dataset()
        if (
            isinstance(dataset, tf.data.Dataset)
            and dataset.cardinality() == tf.data.INFINITE_CARDINALITY
        ):
            raise ValueError(f"{function}: {self._name} is an endless dataset; `take` a part of it")
        self._input_spec, label_spec, _ = keras.utils.unpack_x_y_sample_weight(dataset.element_spec)
        if labels is None and not isinstance(label_spec, tf.TensorSpec):
            raise self._no_labels()
        if labels is not None:
            self._require_one_order(self._labels_name, "let the dataset hold the labels, or ")
        elif has_exclude:
            self._require_one_order("exclude", "")

    def _no_labels(self) -> ValueError:
        return ValueError(
            f"{self._function}: {self._labels_name} is None, which it may be only if {self._name} "
            "is a dataset of (inputs, labels) with one label for each sample"
        )

    def _require_one_order(self, argument: str, remedy: str) -> None:
        first, second = (_digest(self._inputs) for _ in range(2))
        # Random augmentation changes the inputs, but not the labels.
        by_labels = first.labels_vary and first.labels == second.labels
        if first != second and not by_labels:
            raise ValueError(
                f"{self._function}: two passes over {self._name} have come in different orders, or "
                f"with other values, but {argument} goes by position; {remedy}do not shuffle it"
            )

    def embedded(self, model: keras.Model, **options: Any) -> tuple[Any, np.ndarray]:
        """What `model.predict` gives with these options, and the labels in that order."""
        if self._labels is not None:
            return model.predict(self._inputs, **options), self._labels
        labels = []

        def inputs_of_one_pass() -> Iterator[Any]:
            for batch_inputs, batch_labels in _batches(self._inputs):
                labels.append(batch_labels.numpy())
                yield (batch_inputs,)

        # Not `predict_on_batch`, which would give every replica the whole batch.
        one_pass = inputs_of_one_pass()
        signature = (self._input_spec,)
        dataset = tf.data.Dataset.from_generator(lambda: one_pass, output_signature=signature)
        embeddings = model.predict(dataset, **options)
        argument = f"the labels of {self._name}"
        return embeddings, label_array(self._function, argument, np.concatenate(labels))


def _batches(dataset: Any) -> Iterator[tuple[Any, Any]]:
    """One pass, as `predict` makes it, over any kind of dataset that Keras takes."""
    adapter = get_data_adapter(dataset)
    adapter.on_epoch_begin()
    try:
        for batch in adapter.get_tf_dataset():
            inputs, labels, _ = keras.utils.unpack_x_y_sample_weight(batch)
            yield inputs, labels
    finally:
        adapter.on_epoch_end()


class _Digest(NamedTuple):
    """Of one pass over a dataset."""

    inputs: bytes
    labels: bytes
    labels_vary: bool  # unlike dummies, which would be the same in any order


def _digest(dataset: Any) -> _Digest:
    of_inputs = hashlib.sha256()
    of_labels = hashlib.sha256()
    distinct_labels: set[bytes] = set()
    for inputs, labels in _batches(dataset):
        for part in tf.nest.flatten(inputs, expand_composites=True):
            of_inputs.update(tf.io.serialize_tensor(part).numpy())
        if isinstance(labels, tf.Tensor) and labels.shape.rank:
            fingerprints = tf.fingerprint(labels).numpy()
            of_labels.update(fingerprints)
            distinct_labels.update(map(bytes, fingerprints))
    return _Digest(of_inputs.digest(), of_labels.digest(), len(distinct_labels) > 1)
