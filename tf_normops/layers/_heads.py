"""What the layers that add their own loss have in common."""

from typing import ClassVar

import keras
import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._runtime.call_stack import enclosing_layers_inputs, keras_run
from tf_normops._tensors import first_rows
from tf_normops.layers._base import Layer
from tf_normops.losses._batch import require_exact


class Head(Layer):
    """Keras gives the weights of `fit` only to a compiled loss, and a loss is no prediction."""

    _form_with_a_loss: ClassVar[str]  # how to write the same model with a compiled loss

    @property
    def metrics(self) -> list[keras.Metric]:
        # Without a `y`, Keras drops the weights before the step. But each run asks for this.
        self._refuse_what_keras_would_ignore()
        return list(super().metrics)

    def _refuse_what_keras_would_ignore(self) -> None:
        run = keras_run()
        if run is None or run.model.loss is not None or _has_own_training(run.model):
            return
        name = type(self).__name__
        if run.has_weights:
            raise ValueError(
                f"{name}: it adds its own loss, to which Keras gives no sample_weight or "
                "class_weight. Pass the weights to the layer as an input, or "
                f"{self._form_with_a_loss}"
            )
        outputs = getattr(run.model, "outputs", None) or []
        predicts = any(len(output.shape) > 1 for output in outputs)
        if not predicts and any(map(_is_accuracy, run.metrics)):
            raise ValueError(
                f"{name}: its output is each sample's loss, on which an accuracy means nothing. "
                f"Drop that metric, or {self._form_with_a_loss}"
            )


def _has_own_training(model: keras.Model) -> bool:
    """Such a model may put the weights to use."""
    methods = ("compute_loss", "train_step", "test_step")
    return any(getattr(type(model), name) is not getattr(keras.Model, name) for name in methods)


def _is_accuracy(metric: object) -> bool:
    if isinstance(metric, str):
        name = metric
    else:
        name = getattr(metric, "__name__", type(metric).__name__)
    return name.lower() == "acc" or "accuracy" in name.lower()


def require_unrounded(checks: arguments.Checks, argument: str, labels: tf.Tensor) -> None:
    """Under mixed precision, a model around this one may have cast float labels to 16 bits.

    A functional model inside it casts them back, so their own dtype no longer shows that.
    """
    if labels.dtype == tf.string or not labels.shape.rank:
        return
    for given in enclosing_layers_inputs():
        is_alike = (
            given.shape.rank and given.shape[1:].num_elements() == labels.shape[1:].num_elements()
        )
        if is_alike and given.dtype in (tf.float16, tf.bfloat16):
            values = tf.reshape(labels, [-1])
            rounded = first_rows(tf.reshape(given, [-1]), values)
            is_source = tf.equal(tf.cast(rounded, tf.float32), tf.cast(values, tf.float32))
            require_exact(checks, argument, rounded, is_source)
