"""What the CPU benchmark measures. Every rival's process makes the same data from it."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

L2_NORMALIZE, CROSS_CHANNEL_NORM, DISTANCE = OPS = (
    "l2_normalize",
    "cross_channel_norm",
    "squared_l2_distance",
)
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float64": 8}

# (shape, axis). Every op takes these, in the three dtypes that models train in.
COMMON_SHAPES = (
    ((256, 512), -1),
    ((4096, 768), -1),
    ((65536, 128), -1),
    ((1048576, 3), -1),
    ((8, 38, 38, 512), -1),
    ((8, 512, 38, 38), 1),
)
# Every op takes these in float32. l2_normalize takes both lists in all four dtypes.
AWKWARD_SHAPES = (
    ((1024, 512), -1),  # 1 MiB in 16 bits, where the cost of a call shows
    ((30011, 101), -1),  # no multiple of a SIMD vector
    ((4, 256, 64, 64), 1),  # a stride that is a power of two
    ((6000, 384), -1),  # this and the next fit the last-level cache
    ((20000, 96), -1),
    ((1, 2**23), -1),  # a vector too long for the cache
)


@functools.lru_cache(maxsize=8)
def _normal(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]
    axis: int
    dtype: str

    def __str__(self) -> str:
        where = "" if self.axis == -1 else f" axis {self.axis}"
        return f"{self.op} {self.dtype} {'x'.join(map(str, self.shape))}{where}"

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def scale_shape(self) -> list[int]:
        """The shape in which a scale broadcasts against x."""
        return [-1] + [1] * (len(self.shape) - 1 - self.axis % len(self.shape))

    def arguments(self) -> list[tuple[np.ndarray, str]]:
        """The output's gradient and then the inputs: float32 values, and the dtype to round to."""
        if self.op == DISTANCE:
            # Small enough for the longest row's distance to fit float16.
            sides = [(_normal(seed, self.shape) / 10, self.dtype) for seed in (0, 1)]
            return [(_normal(2, (self.shape[0], 1)), self.dtype), *sides]
        arguments = [(_normal(seed, self.shape), self.dtype) for seed in (2, 0)]
        if self.op == CROSS_CHANNEL_NORM:
            scale_dtype = "float64" if self.dtype == "float64" else "float32"
            arguments.append((_normal(1, (self.shape[self.axis],)) + 20, scale_dtype))
        return arguments


def all_cases() -> Iterator[Case]:
    for op in OPS:
        for shape, axis in COMMON_SHAPES + AWKWARD_SHAPES:
            # A distance flattens its rows, so the two image layouts are the same to it.
            if op == DISTANCE and axis != -1:
                continue
            count = 4 if op == L2_NORMALIZE else 3 if (shape, axis) in COMMON_SHAPES else 1
            yield from (Case(op, shape, axis, dtype) for dtype in list(ITEM_BYTES)[:count])
