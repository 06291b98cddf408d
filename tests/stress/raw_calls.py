"""Draws the arguments of a raw op, and says what it must give."""

import math
from typing import NamedTuple

import numpy as np
import reference
from reference import ACTIVATIONS, DTYPES, MODES, compute_dtype

SIZES = [0, 1, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 16, 17, 31, 32, 33, 65, 130, 600]
WILD_INTEGERS = [-(2**63), -(2**31) - 1, -7, -2, -1, 0, 1, 2, 6, 2**31, 2**32, 2**63 - 1]


class Array(NamedTuple):
    values: np.ndarray
    dtype: str

    @property
    def shape(self):
        return self.values.shape


class Draw:
    """Draws arguments that are valid, except now and then."""

    def __init__(self, rng):
        self._rng = rng
        self.dtype = self.one_of(DTYPES)
        self.wide = compute_dtype(self.dtype)

    def one_of(self, valid, invalid=()):
        choices = invalid if invalid and self._spoils() else valid
        return choices[self._rng.integers(len(choices))]

    def _spoils(self):
        return self._rng.random() < 0.07

    def shape(self, ranks=range(5), limit=20_000):
        while True:
            shape = [self.one_of(SIZES) for _ in range(self.one_of(ranks, range(6)))]
            if math.prod(size or 1 for size in shape) <= limit:
                return shape

    def array(self, shape, dtype=None):
        shape = list(shape)
        if self._spoils():
            at = self._rng.integers(len(shape) + 1)
            shape[at : at + self.one_of([0, 1])] = self.one_of([[], [0], [1], [2], [3]])
        dtype = self.one_of([dtype or self.dtype], [*DTYPES, "int32"])
        values = self._rng.standard_normal(shape) * self.one_of([1, 1, 1, 0])
        return Array(reference.stored(values, dtype), dtype)

    def integers(self, shape, low, high, dtype="int64"):
        shape = self.array(shape).shape
        return Array(self._rng.integers(low, high, shape), self.one_of([dtype], ["float32"]))

    def type(self, *valid):
        return self.one_of(valid, DTYPES)

    def count(self):
        return self.one_of([0, 1, 1], [-1, 2, 3])

    def axis(self, shape):
        return self.one_of(range(-len(shape), len(shape)) or [0], WILD_INTEGERS)

    def epsilon(self):
        return self.one_of(["0", "1e-12", "0.5"], ["", "-1", "nan", "inf", "1e999", "one", "1,5"])

    def activation(self):
        return self.one_of([name or "" for name in ACTIVATIONS], ["swish", "RELU", "gelu"])

    def normalization(self, shape):
        mode = self.one_of(MODES, ["", "max"])
        attrs = {"axis": self.axis(shape), "epsilon": self.epsilon(), "epsilon_mode": mode}
        return {"x": self.array(shape), **attrs}


class RefusalError(Exception):
    pass


def require(condition):
    if not condition:
        raise RefusalError


def require_arrays(arrays, dtype, shape=None):
    require(dtype in DTYPES)
    require(all(item.dtype == dtype and shape in (None, item.shape) for item in arrays))
