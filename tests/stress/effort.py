"""How hard the stress tests try. `make test` runs a slice of them, and `make stress` all."""

import os
import zlib

import numpy as np
import pytest

FULL = bool(os.environ.get("NORMOPS_STRESS"))
SEED = int(os.environ.get("NORMOPS_STRESS_SEED", "0"))

full_only = pytest.mark.skipif(not FULL, reason="`make stress` runs it")


def repeats(in_the_slice):
    return in_the_slice * (20 if FULL else 1)


def generator(name):
    return np.random.default_rng([SEED, zlib.crc32(name.encode())])
