"""Readers of the public datasets that the examples and benchmarks use.

Fashion-MNIST is by Zalando Research, and WordNet by Princeton University. Debian packages them as
dataset-fashion-mnist and wordnet-base. The photographs come with scikit-learn, which credits them.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_sample_images


def _read(folder: Path, name: str, dataset: str) -> bytes:
    """A file, whether or not it has been unpacked."""
    if (folder / name).is_file():
        return (folder / name).read_bytes()
    if (folder / f"{name}.gz").is_file():
        return gzip.decompress((folder / f"{name}.gz").read_bytes())
    sys.exit(f"{folder} is not the folder of {dataset}: it has no {name} or {name}.gz")


def fashion_mnist(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """The images of "train" or "t10k", as rows of 784 values from 0 to 255, and their labels."""
    images = _read(folder, f"{part}-images-idx3-ubyte", "Fashion-MNIST")
    labels = _read(folder, f"{part}-labels-idx1-ubyte", "Fashion-MNIST")
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784)
    return pixels.astype(np.float32), np.frombuffer(labels, np.uint8, offset=8).astype(np.int64)


def wordnet(folder: Path) -> list[tuple[str, str]]:
    """Each sense's words, and its definition without the examples, in a fixed, mixed order."""
    senses = []
    for part in ("noun", "verb", "adj", "adv"):
        for line in _read(folder, f"data.{part}", "WordNet").decode("latin-1").splitlines():
            if not line.startswith(" "):  # which the lines of the licence do
                head, _, gloss = line.partition("|")
                fields = head.split()
                words = fields[4 : 4 + 2 * int(fields[3], 16) : 2]
                text = ", ".join(word.partition("(")[0].replace("_", " ") for word in words)
                senses.append((text, gloss.partition('; "')[0].strip()))
    return [senses[i] for i in np.random.default_rng(0).permutation(len(senses))]


def photographs(count: int, side: int) -> np.ndarray:
    """Random square crops of scikit-learn's two sample photographs, with values from -1 to 1."""
    random = np.random.default_rng(0)
    pictures = load_sample_images().images
    crops = []
    for number in range(count):
        picture = pictures[number % len(pictures)]
        top, left = (random.integers(length - side) for length in picture.shape[:2])
        crops.append(picture[top : top + side, left : left + side])
    return np.float32(crops) / 127.5 - 1
