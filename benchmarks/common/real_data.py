"""Real points to search: Fashion-MNIST's pixels, and sentence embeddings of WordNet's glosses.

FASHION_MNIST and WORDNET name the datasets' folders, by default those of Debian's packages.
"""

import itertools
import os
from pathlib import Path

import numpy as np

from examples.public_data import fashion_mnist, wordnet

ENCODER = "Xenova/all-MiniLM-L6-v2"
CACHE = Path(__file__).parents[2] / "build/glosses.npy"


def labelled_images() -> tuple[np.ndarray, np.ndarray]:
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    return fashion_mnist(folder, "train")


def images() -> np.ndarray:
    return labelled_images()[0]


def principal_components(points: np.ndarray, count: int) -> np.ndarray:
    centred = points - points.mean(0)
    return centred @ np.linalg.eigh(centred.T @ centred)[1][:, -count:]


def moved_images(queries: int, keys: int, length: int = 200) -> tuple[np.ndarray, np.ndarray]:
    """Up to a million keys: images moved by a pixel each way or mirrored, and reduced by PCA.

    A random rotation then spreads the leading directions over all coordinates, as an embedder does.
    No key comes from a query's image.
    """
    points = images()
    mean = points.mean(0)
    basis = np.linalg.eigh((points - mean).T @ (points - mean))[1][:, -length:]
    basis = basis @ np.linalg.qr(np.random.default_rng(0).standard_normal((length, length), "f"))[0]
    squares = points[queries:].reshape(-1, 28, 28)
    moves = itertools.product((1, -1), (0, 1, -1), (0, 1, -1))
    parts = [
        (np.roll(squares[:, :, ::mirror], move, (1, 2)).reshape(len(squares), -1) - mean) @ basis
        for mirror, *move in itertools.islice(moves, keys // len(squares) + 1)
    ]
    return (points[:queries] - mean) @ basis, np.concatenate(parts)[:keys]


def _embed(texts: list[str]) -> np.ndarray:
    """Mean pooled, at unit length."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER, "tokenizer.json"))
    tokenizer.no_padding()
    session = onnxruntime.InferenceSession(hf_hub_download(ENCODER, "onnx/model.onnx"))
    encoded = [item.ids for item in tokenizer.encode_batch(texts)]
    lengths = np.array([len(ids) for ids in encoded])
    points = np.empty((len(texts), 384), np.float32)
    for length in set(lengths):  # so that nothing is padded
        rows = np.flatnonzero(lengths == length)
        for batch in np.array_split(rows, len(rows) // 64 + 1):
            ids = np.array([encoded[row] for row in batch])
            feed = {
                "input_ids": ids,
                "attention_mask": np.ones_like(ids),
                "token_type_ids": np.zeros_like(ids),
            }
            points[batch] = session.run(None, feed)[0].mean(1)
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def glosses() -> np.ndarray:
    if not CACHE.exists():
        senses = wordnet(Path(os.environ.get("WORDNET", "/usr/share/wordnet")))[:40_000]
        CACHE.parent.mkdir(exist_ok=True)
        np.save(CACHE, _embed([gloss for _, gloss in senses]))
    return np.load(CACHE)


DATASETS = {"Fashion-MNIST": images, "glosses": glosses}
