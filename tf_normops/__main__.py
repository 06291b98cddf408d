"""`python -m tf_normops` prints what to paste into a bug report. It fails if a check does."""

import sys

from tf_normops._self_check import report

if __name__ == "__main__":
    sys.exit(not report())
