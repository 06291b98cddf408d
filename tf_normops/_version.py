"""Versions. The build reads this file without importing the package."""

__version__ = "0.2.0"

# A compiled plugin fits one minor version of TensorFlow: Abseil's release is in its symbol names.
SUPPORTED_TENSORFLOW = "2.22"
