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

from tf_normops._runtime.eager import array_view
from tf_normops._runtime.tracing import unconverted
from tf_normops._tensors import HOST

Entries = dict[str, tf.Tensor]


class _SaveUnderWay(threading.local):
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.announced: set[str] = set()
        self.values: Entries = {}


class SavedValues:
    """Hands the values of one call of `take` out to the variables, as a save comes to each.

    `take` is given the names that are wanted, and returns at least their values, on the host.
    """

    def __init__(self, take: Callable[[Collection[str]], Entries]) -> None:
        self.dtypes: dict[str, tf.DType] = {}  # of all the variables, in the order of their making
        # The name of a variable that no trace reads, and that a save so reaches only by the owner.
        self.sign_of_the_owner: str | None = None
        self._take = take
        self._save = _SaveUnderWay()

    def forget(self) -> None:
        """Drops whatever an earlier save has left, as one does that fails."""
        self._save.clear()

    def announce(self, name: str) -> None:
        """A saver announces all its variables before it asks for any value or shape."""
        if name not in self._save.values:
            self._save.announced.add(name)

    def holds_the_owner(self) -> bool:
        return self.sign_of_the_owner in self._save.announced

    def peek(self, name: str) -> tf.Tensor:
        """The value that `fetch` will give."""
        if self._save.announced:
            self._begin(sorted(self._save.announced))
        return self._save.values[name]

    def fetch(self, name: str) -> tf.Tensor:
        value = self.peek(name)
        del self._save.values[name]
        return value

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

        self.forget()
        if tf.executing_eagerly():
            values = take()
        else:
            with tf.device(HOST):
                values = tf.py_function(take, [], [self.dtypes[name] for name in names])
        self._save.values = dict(zip(names, values, strict=True))


class _Unsplit:
    """A tensor that a sharding policy takes for a scalar, and so writes as it is.

    MaxShardSizePolicy would leave an empty tensor out of the file, and fail on an unknown shape.
    """

    shape = tf.TensorShape([])

    def __init__(self, tensor: tf.Tensor) -> None:
        self._tensor = tensor
        self.dtype = tensor.dtype
        self.device = tensor.device

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return self._tensor


def _file_entry(variable: tf.Variable, fetch: Callable[[], tf.Tensor]) -> dict[str, Any]:
    def shardable() -> tf.Tensor | _Unsplit:
        value = fetch()
        return value if value.shape.num_elements() else _Unsplit(value)

    return {VARIABLE_VALUE_KEY: LazyTensor(shardable, variable.dtype, variable.device)}


class _Copy(ResourceVariable):
    """What an asynchronous checkpoint writes in place of a `SavedByOwner`."""

    def _serialize_to_tensors(self) -> dict[str, Any]:
        return _file_entry(self, self.read_value)


class SavedByOwner(ResourceVariable):
    """A variable whose files get their value from `saved`, and not from the variable itself.

    Making it directly also keeps it one plain variable under any distribution strategy.
    """

    def __init__(self, saved: SavedValues, name: str, value: tf.Tensor, shape: Any) -> None:
        super().__init__(value, trainable=False, name=name, shape=shape)
        self._saved = saved
        self._entry = name
        saved.dtypes[name] = self.dtype

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Every save begins by asking each object for these."""
        self._saved.forget()
        return {}

    def _export_to_saved_model_graph(self, *args: Any, **kwargs: Any) -> Any:
        self._saved.announce(self._entry)
        return super()._export_to_saved_model_graph(*args, **kwargs)

    def _write_object_proto(self, proto: Any, options: Any) -> None:
        """The shape stays open only for the sake of the owner's later checkpoints.

        Keras's `export` stores no owner, and its TFSMLayer takes no variable of an open shape.
        """
        super()._write_object_proto(proto, options)
        if not self._saved.holds_the_owner():
            proto.variable.shape.CopyFrom(self._saved.peek(self._entry).shape.as_proto())

    def _serialize_to_tensors(self) -> dict[str, Any]:
        """For checkpoints and SavedModels."""
        self._saved.announce(self._entry)
        return _file_entry(self, lambda: self._saved.fetch(self._entry))

    @unconverted
    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        """For asynchronous checkpoints, which call it eagerly at first and later in a trace."""
        with tf.device(HOST):
            value = self._saved.fetch_unannounced(self._entry)
            if self in object_map:
                object_map[self].assign(value)
            else:
                object_map[self] = _Copy(value, trainable=False, shape=tf.TensorShape(None))

    def numpy(self) -> Any:
        """For the converters to ONNX and LiteRT, which freeze a function's variables by this."""
        return array_view(self._saved.fetch_unannounced(self._entry))


class _Receiver(ResourceVariable):
    """A stand-in that hands on what a checkpoint holds for it, which is of int64."""

    def __init__(self, receive: Callable[[tf.Tensor], None]) -> None:
        with tf.device(HOST):
            super().__init__(tf.zeros([0], tf.int64), trainable=False)
        self._receive = receive

    def _restore_from_tensors(self, restored_tensors: Entries) -> Any:
        value = restored_tensors[VARIABLE_VALUE_KEY]
        if tf.executing_eagerly():
            return self._receive(value)
        return tf.py_function(self._receive, [value], [])


class HasOwnEntries(AutoTrackable):
    """An object that is restored at once, even before it has variables, and from any format.

    TensorFlow first looks up all the entries of a checkpoint, and only then reads any. This object
    owns up to just one, so TensorFlow sets the others aside for variables that may be made later.
    When that one is read, the object takes the others from there.
    """

    _entry_of_every_format: str
    _receiver: _Receiver

    def _saved_entries(self, is_checkpoint: bool) -> dict[str, tf.Variable]:
        """What a checkpoint or a SavedModel gets, by name."""
        raise NotImplementedError

    def _is_entry(self, name: str) -> bool:
        """Whether any checkpoint of this object has ever had it."""
        raise NotImplementedError

    def _restore_entries(self, entries: Entries) -> None:
        """Takes all those that the checkpoint has."""
        raise NotImplementedError

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children: dict[str, Any] = super()._trackable_children(save_type, **kwargs)
        return children | self._saved_entries(save_type == "checkpoint")

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        if name != self._entry_of_every_format:
            return super()._lookup_dependency(name)
        # TensorFlow holds it only weakly, and would take a tracked attribute for one more child.
        object.__setattr__(self, "_receiver", _Receiver(self._receive))
        return self._receiver

    def _receive(self, value: tf.Tensor) -> None:
        set_aside = self._deferred_dependencies
        positions = {name: set_aside.pop(name)[-1] for name in filter(self._is_entry, [*set_aside])}
        with tf.device(HOST):
            entries = {name: p.value_tensors()[VARIABLE_VALUE_KEY] for name, p in positions.items()}
        self._restore_entries(entries | {self._entry_of_every_format: value})

        # A restore's assertions want an object for each entry, and an entry for each variable. An
        # older format has fewer entries, so the variables are listed under keys of their own.
        for position in positions.values():
            position.bind_object(self._receiver)
        restored = next(iter(positions.values())).checkpoint.object_by_proto_id
        for name, variable in self._saved_entries(is_checkpoint=True).items():
            restored[id(self), name] = variable
