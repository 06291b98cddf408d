"""Makes a model trace its steps again, through the private API of TensorFlow and Keras.

Each function is replaced in one assignment, and is never None. So a run that is under way, in this
thread or in another, goes on with the old function or with the new one.
"""

import keras
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function


def renew_traces(layer: keras.Layer) -> None:
    """Of this layer alone."""
    steps = []
    if isinstance(layer, keras.Model):
        steps = ["train_function", "test_function", "predict_function"]
    for name, value in list(vars(layer).items()):
        if name in steps and value is not None:
            getattr(layer, f"make_{name}")(force=True)
        elif type(value) is Function:  # such as keras-hub's `generate_function`
            setattr(layer, name, value._clone(value.python_function))
    # A method that is decorated with tf.function keeps a copy of itself for each instance.
    for cls in type(layer).__mro__:
        for method in vars(cls).values():
            if type(method) is Function:
                method._descriptor_cache.pop(layer, None)
