"""How hard the stress tests try. `make test` runs a slice of them, and `make stress` all."""

import os
import zlib

import numpy as np

FULL = bool(os.environ.get("NORMOPS_STRESS"))
SEED = int(os.environ.get("NORMOPS_STRESS_SEED", "0"))


def generator(name):
    return np.random.default_rng([SEED, zlib.crc32(name.encode())])
