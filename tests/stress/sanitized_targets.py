"""Which sanitized builds to test. Run as a program, it prints their Bazel labels."""

from effort import FULL
from processor import supported_targets


def chosen_targets():
    """All that this machine has, or for the slice the one that it would use."""
    return supported_targets()[0 if FULL else -1 :]


if __name__ == "__main__":
    print(*(f"//tests/stress:libsanitized_{target}.so" for target in chosen_targets()))
