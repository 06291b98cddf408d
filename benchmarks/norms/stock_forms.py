"""Layer, RMS and group normalisation without the kernels, beside Keras's layers, in a graph."""

from functools import partial
from types import ModuleType

from benchmarks.common.table import Table, check_agreement, chosen  # isort: skip

import keras
import tensorflow as tf

import tf_normops
from benchmarks.common.timing import Runner

CASES = [
    ("LayerNormalization", (4096, 768), {}),
    ("RMSNormalization", (4096, 768), {}),
    ("GroupNormalization", (8, 56, 56, 128), {}),
    ("GroupNormalization", (8, 128, 56, 56), {"axis": 1}),
]


def runner(layer: keras.Layer, x: tf.Tensor, dy: tf.Tensor, with_gradients: bool) -> Runner:
    """It returns the gradient of x, or else the result."""

    def step(x: tf.Tensor, dy: tf.Tensor) -> list[tf.Tensor]:
        y = layer(x)
        if with_gradients:
            return [*tf.gradients(y, [x, *(weight.value for weight in layer.weights)], dy), y]
        return [y]

    layer.build(x.shape)
    with tf_normops.for_device("GPU"):  # whose forms of these are the stock ones
        run = partial(tf.function(step).get_concrete_function(x, dy), x, dy)
    return lambda: run()[0]


def main() -> None:
    table = Table("Stock normalisations", "Keras")
    modules: dict[str, ModuleType] = {"ours": tf_normops.layers, "Keras": keras.layers}
    for name, shape, options in CASES:
        x, dy = tf.unstack(tf.random.normal((2, *shape), seed=0))
        for work, with_gradients in [("forward", False), ("with gradients", True)]:
            if chosen(case := f"{name}, {' x '.join(map(str, shape))}, {work}"):
                runners = {
                    side: runner(getattr(module, name)(**options), x, dy, with_gradients)
                    for side, module in modules.items()
                }
                check_agreement(runners, 1e-4)
                table.add(case, runners, 15)


if __name__ == "__main__":
    main()
