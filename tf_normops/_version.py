"""Versions. The build reads this file without importing the package."""

__version__ = "0.5.0"

# The releases of TensorFlow that the kernels are built against, oldest first.
KERNEL_RELEASES = ("2.19.1", "2.20.0", "2.21.0", "2.22.1")


def series(tensorflow: str) -> str:
    """Names the releases that one compiled library fits, as "2.22" does 2.22.0 and 2.22.1.

    Abseil's version is in TensorFlow's symbols, and changes with each minor version. A pre-release
    may differ in anything, and so stands alone.
    """
    major, minor, patch = tensorflow.split(".", 2)
    if patch.isdigit():
        return f"{major}.{minor}"
    return tensorflow


KERNEL_SERIES = {series(release): release for release in KERNEL_RELEASES}


def library_name(tensorflow: str) -> str:
    return f"libtf_normops_{series(tensorflow)}.so"
