"""The activations behind a normalisation in stock ops, as Keras defines them."""

from collections.abc import Callable

import tensorflow as tf

# By the name that the kernels know them by.
ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "": lambda z: z,
    "relu": tf.nn.relu,
    "relu6": tf.nn.relu6,
    "silu": lambda z: z * tf.sigmoid(z),
    "hard_silu": lambda z: z * (tf.nn.relu6(z + 3) / 6),
}
