"""What the CPU benchmark measures, and how each op is written in stock TensorFlow."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

import tf_normops

OPS = ("l2_normalize", "cross_channel_norm", "squared_l2_distance")
DTYPES = ("float32", "bfloat16", "float16")
SHAPES = (
    ((256, 512), -1),
    ((4096, 768), -1),
    ((65536, 128), -1),
    ((1048576, 3), -1),
    ((8, 38, 38, 512), -1),
    ((8, 512, 38, 38), 1),
)


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]
    axis: int
    dtype: str

    def __str__(self) -> str:
        where = "" if self.axis == -1 else f" axis {self.axis}"
        return f"{self.op} {self.dtype} {'x'.join(map(str, self.shape))}{where}"

    def _random(self, seed: int, shape: tuple[int, ...], spread: float = 1.0) -> tf.Tensor:
        values = np.random.default_rng(seed).standard_normal(shape, np.float32) * spread
        return tf.cast(values, self.dtype)

    def inputs(self) -> list[tf.Tensor]:
        if self.op == "squared_l2_distance":
            # Small enough for the longest row's distance to fit float16.
            return [self._random(seed, self.shape, 0.1) for seed in (0, 1)]
        x = self._random(0, self.shape)
        if self.op == "l2_normalize":
            return [x]
        return [x, tf.cast(self._random(1, (self.shape[self.axis],)), tf.float32) + 20]

    def output_gradient(self) -> tf.Tensor:
        return self._random(2, (self.shape[0], 1) if self.op == OPS[2] else self.shape)

    def ours(self) -> Callable[..., tf.Tensor]:
        if self.op == "squared_l2_distance":
            return tf_normops.squared_l2_distance
        function = getattr(tf_normops, self.op)
        return lambda *inputs: function(*inputs, axis=self.axis)

    def stock(self) -> Callable[..., tf.Tensor]:
        """The line that a user would write, in the input's own dtype."""
        axis, rank = self.axis % len(self.shape), len(self.shape)

        def l2_normalize(x: tf.Tensor) -> tf.Tensor:
            return tf.math.l2_normalize(x, axis)

        def cross_channel_norm(x: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
            scale = tf.reshape(tf.cast(scale, x.dtype), [-1] + [1] * (rank - 1 - axis))
            return x * tf.math.rsqrt(tf.reduce_sum(tf.square(x), axis, True) + 1e-6) * scale

        def squared_l2_distance(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
            squares = tf.reshape(tf.math.squared_difference(x, y), [self.shape[0], -1])
            return tf.reduce_sum(squares, 1, keepdims=True)

        return {f.__name__: f for f in (l2_normalize, cross_channel_norm, squared_l2_distance)}[
            self.op
        ]


def all_cases() -> Iterator[Case]:
    for op in OPS:
        for dtype in DTYPES:
            for shape, axis in SHAPES:
                # A distance flattens its rows, so the two image layouts are the same to it.
                if op != "squared_l2_distance" or axis == -1:
                    yield Case(op, shape, axis, dtype)
