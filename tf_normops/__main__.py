"""Checks every op on every device, and prints what to paste into a bug report."""

import argparse
import sys

from tf_normops import _self_check, _speed

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tf_normops", description=__doc__)
    parser.add_argument(
        "--speed",
        action="store_true",
        help="also time the normalisations, the losses and the search beside stock TensorFlow",
    )
    options = parser.parse_args()
    passed = _self_check.report()
    if options.speed:
        _speed.report()
    sys.exit(not passed)
