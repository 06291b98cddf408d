"""Makes a search take the stages that it would leave out on small or hard data."""

import contextlib

import numpy as np
import pytest
from harness import counter

from tf_normops._retrieval import principal_axes, sketches
from tf_normops._runtime import library


@contextlib.contextmanager
def forced_screen(stage="screened_tasks"):
    before = counter(stage)
    library.functions.tf_normops_force_screen(True)
    try:
        yield
    finally:
        library.functions.tf_normops_force_screen(False)
    assert counter(stage) > before


@contextlib.contextmanager
def any_index_is_sketched(fitted=True):
    """From 1,100 keys on, with 16 axes that are fitted or else random."""

    def random_directions(sample, count):
        return np.random.default_rng(0).standard_normal((sample.shape[1], count), np.float32)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sketches, "max_width", lambda *_: 16)
        patch.setattr(principal_axes, "MIN_SKETCHED_KEYS", 1100)
        patch.setattr(principal_axes, "_cheapest_width", lambda *_: 16)
        if not fitted:
            patch.setattr(principal_axes, "_leading_directions", random_directions)
        yield
