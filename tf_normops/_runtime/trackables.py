"""Lets an object decide what TensorFlow's files hold of it, through TensorFlow's private API.

TensorFlow saves and restores variables one by one. These classes gather that into one call of the
object's own, so that it can give all values as of one moment, and take them in one step.
"""

import threading
from collections.abc import Callable, Collection
from typing import Any

import tensorflow as tf
from tensorflow.python.checkpoint.tensor_callable import Callable as LazyTensor
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.trackable.autotrackable import AutoTrackable
from tensorflow.python.trackable.base import VARIABLE_VALUE_KEY

from tf_normops._runtime.private_api import array_view, called_from, unconverted
from tf_normops._tensors import HOST

Entries = dict[str, tf.Tensor]


class _SaveUnderWay(threading.local):
    def __init__(self) -> None:
        self.announced: list[str] = []
        self.values: Entries = {}


class SavedValues:
    """Hands the values of one call of `take` out to the variables, as a save comes to each.

    `take` is given the names that are wanted, and returns at least their values, on the host.
    """

    def __init__(self, take: Callable[[Collection[str]], Entries]) -> None:
        self.dtypes: dict[str, tf.DType] = {}  # of all the variables, in the order of their making
        self._take = take
        self._save = _SaveUnderWay()

    def announce(self, name: str) -> None:
        """A saver announces all its variables before it fetches any."""
        self._save.announced.append(name)

    def fetch(self, name: str) -> tf.Tensor:
        if self._save.announced:
            names = self._save.announced
            self._save.announced = []
            self._begin(names)
        return self._save.values.pop(name)

    def fetch_unannounced(self, name: str) -> tf.Tensor:
        """For a reader that begins with the first variable."""
        if name == next(iter(self.dtypes)) or name not in self._save.values:
            self._begin(list(self.dtypes))
        return self._save.values.pop(name)

    def _begin(self, names: list[str]) -> None:
        @unconverted
        def take() -> list[tf.Tensor]:
            values = self._take(names)
            return [values[name] for name in names]

        self._save.values = {}
        if tf.executing_eagerly():
            values = take()
        else:
            with tf.device(HOST):
                values = tf.py_function(take, [], [self.dtypes[name] for name in names])
        self._save.values = dict(zip(names, values, strict=True))


class SavedByOwner(ResourceVariable):
    """A variable whose files get their value from `saved`, and not from the variable itself.

    Making it directly also keeps it one plain variable under any distribution strategy.
    """

    def __init__(self, saved: SavedValues, name: str, value: tf.Tensor, shape: Any) -> None:
        super().__init__(value, trainable=False, name=name, shape=shape)
        self._saved = saved
        self._entry = name
        saved.dtypes[name] = self.dtype

    def _serialize_to_tensors(self) -> dict[str, Any]:
        """For checkpoints and SavedModels."""
        self._saved.announce(self._entry)
        value = LazyTensor(lambda: self._saved.fetch(self._entry), self.dtype, self.device)
        return {VARIABLE_VALUE_KEY: value}

    @unconverted
    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        """For asynchronous checkpoints, which call it eagerly at first and later in a trace."""
        with tf.device(HOST):
            value = self._saved.fetch_unannounced(self._entry)
            if self in object_map:
                object_map[self].assign(value)
            else:
                shape = tf.TensorShape(None)
                object_map[self] = ResourceVariable(value, trainable=False, shape=shape)

    def numpy(self) -> Any:
        """For the converters to ONNX and LiteRT, which freeze a function's variables by this."""
        return array_view(self._saved.fetch_unannounced(self._entry))


class _Receiver(ResourceVariable):
    """A stand-in that hands on what a checkpoint holds for it."""

    def __init__(self, dtype: tf.DType, receive: Callable[[tf.Tensor], None]) -> None:
        with tf.device(HOST):
            super().__init__(tf.zeros([0], dtype), trainable=False)
        self._receive = receive

    def _restore_from_tensors(self, restored_tensors: Entries) -> Any:
        value = restored_tensors[VARIABLE_VALUE_KEY]
        if tf.executing_eagerly():
            return self._receive(value)
        return tf.py_function(self._receive, [value], [])


class _Restoration:
    """TensorFlow looks up all the entries that a checkpoint has, and only then reads them."""

    def __init__(self, number: int, restore: Callable[[Entries], None]) -> None:
        self.number = number
        self.receivers: dict[str, _Receiver] = {}
        self._restore = restore
        self._entries: Entries = {}

    def receiver(self, name: str, dtype: tf.DType) -> _Receiver:
        if name not in self.receivers:
            self.receivers[name] = _Receiver(dtype, lambda value: self._receive(name, value))
        return self.receivers[name]

    def _receive(self, name: str, value: tf.Tensor) -> None:
        self._entries[name] = value
        if len(self._entries) == len(self.receivers):
            entries = self._entries
            self._entries = {}
            self._restore(entries)


class HasOwnEntries(AutoTrackable):
    """An object that is restored at once, even before it has variables, and from any format."""

    _restoration: _Restoration | None = None

    def _saved_entries(self, is_checkpoint: bool) -> dict[str, tf.Variable]:
        """What a checkpoint or a SavedModel gets, by name."""
        raise NotImplementedError

    def _entry_dtype(self, name: str) -> tf.DType | None:
        """None for a name that no checkpoint of this object has ever had."""
        raise NotImplementedError

    def _restore_entries(self, entries: Entries) -> None:
        """Takes all those that the checkpoint has."""
        raise NotImplementedError

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children: dict[str, Any] = super()._trackable_children(save_type, **kwargs)
        # This check wants every child to have been restored, and it is the receivers that were.
        if self._restoration and called_from("assert_existing_objects_matched"):
            return children | self._restoration.receivers
        return children | self._saved_entries(save_type == "checkpoint")

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        dtype = self._entry_dtype(name)
        if dtype is None:
            return super()._lookup_dependency(name)
        if self._restoration is None or self._restoration.number != self._update_uid:
            self._restoration = _Restoration(self._update_uid, self._restore_entries)
        return self._restoration.receiver(name, dtype)
