"""How hard the stress tests try. `make test-full` runs a slice, and `make stress` all."""

import os
import zlib

import numpy as np
import pytest

FULL = bool(os.environ.get("NORMOPS_STRESS"))
SEED = int(os.environ.get("NORMOPS_STRESS_SEED", "0"))


def slow(*values):
    """A case of a parametrised test that only `make stress` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def generator(name):
    return np.random.default_rng([SEED, zlib.crc32(name.encode())])
