"""Random shapes at the kernels that only the CPU has. test_sanitizers.py runs it."""

from backend_checks import check_mining
from effort import FULL, generator
from loss_reference import RULES
from sanitized_suite import every_dtype, sizes


@every_dtype
def test_mining(dtype):
    rng = generator(dtype)
    for rule in RULES * (10 if FULL else 2):
        rows, length, classes = sizes(rng, 200, 400, 60, product=200_000)
        x = rng.integers(-30, 30, (rows, length)) / 64  # on which float32 makes the same choices
        check_mining(
            x, rng.integers(classes + 1, size=rows), rng.integers(4, size=rows), dtype, rule
        )
