"""Keras 3 callbacks."""

import time
from collections.abc import Iterable

import keras
import numpy as np

from tf_normops import _arguments as arguments
from tf_normops._retrieval.samples import Samples
from tf_normops._retrieval.scores import (
    DEFAULT_SCORES,
    check_ks,
    check_scores,
    scores_with_progress,
)
from tf_normops._runtime.nested_layers import all_layers
from tf_normops._stock.metrics import SEARCH_METRICS
from tf_normops._types import IdLists, TensorLike
from tf_normops.layers import InfoNCE
from tf_normops.losses import InfoNCELoss

__all__ = ["RetrievalScores"]

_SECONDS_WITHOUT_A_BAR = 3


class RetrievalScores(keras.callbacks.Callback):
    """After each epoch, embeds `x` and logs its `retrieval_scores` as `val_map_at_r` and so on.

    List it before the callbacks that monitor those, and give them `mode="max"`. Unless `fit` is
    silent, work that takes more than a few seconds shows a progress bar.

    Args:
        x: The queries, as `model.predict` takes them.
        y: Their labels. Leave it out if `x` is a dataset of `(inputs, labels)`, which may then be
            shuffled. Labels that are given apart, and `exclude`, need a dataset of one order.
        keys: The same for what they search. None searches the queries.
        key_labels: Their labels, as for `y`.
        ks: As in `retrieval_scores`.
        metric: The same.
        scores: The same.
        exclude: The same.
        embedder: The model that gives the embeddings, if that is not the one being trained.
        key_embedder: The model for `keys`, if they have a tower of their own. A model that trains
            two towers by InfoNCE must name it.
        batch_size: For `predict`.

    >>> x, y = np.eye(4)[[0, 0, 1, 1]], np.array([0, 0, 1, 1])
    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> model.compile("sgd", tf_normops.losses.TripletHardLoss())
    >>> scores = tf_normops.callbacks.RetrievalScores(x, y)
    >>> model.fit(x, y, callbacks=[scores], verbose=0).history["val_map_at_r"]
    [1.0]
    """

    def __init__(
        self,
        x: TensorLike,
        y: TensorLike | None = None,
        keys: TensorLike | None = None,
        key_labels: TensorLike | None = None,
        *,
        ks: Iterable[int] = (1,),
        metric: str = "euclidean",
        scores: Iterable[str] = DEFAULT_SCORES,
        exclude: IdLists | None = None,
        embedder: keras.Model | None = None,
        key_embedder: keras.Model | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if keys is None and key_labels is not None:
            raise ValueError(f"{name}: key_labels is given, but there are no keys")
        if keys is None and key_embedder is not None:
            raise ValueError(
                f"{name}: key_embedder is given, but there are no keys for it to embed"
            )
        has_exclude = exclude is not None
        self._queries = Samples(name, ("x", "y"), x, y, has_exclude)
        self._keys = None
        if keys is not None:
            self._keys = Samples(name, ("keys", "key_labels"), keys, key_labels, has_exclude)
        self.ks = check_ks(name, ks)
        self.metric = arguments.choice(name, "metric", metric, SEARCH_METRICS)
        self.scores = check_scores(name, scores)
        self.exclude = exclude
        self.embedder = embedder
        self.key_embedder = key_embedder
        self.batch_size = batch_size

    def on_train_begin(self, logs: dict[str, float] | None = None) -> None:
        self._require_key_embedder()

    def _require_key_embedder(self) -> None:
        if self._keys is None or self.embedder is None or self.key_embedder is not None:
            return
        heads = [layer for layer in all_layers(self.model) if isinstance(layer, InfoNCE)]
        losses = keras.tree.flatten(self.model.loss)
        if not heads and not any(isinstance(loss, InfoNCELoss) for loss in losses):
            return
        known = {id(weight) for part in (self.embedder, *heads) for weight in part.weights}
        others = [weight.path for weight in self.model.weights if id(weight) not in known]
        if others:
            raise ValueError(
                f"{type(self).__name__}: the model has weights outside embedder, such as "
                f"{others[0]}, so the keys may have a tower of their own. Pass that as "
                "key_embedder, or pass embedder there too if it embeds both"
            )

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._require_key_embedder()  # a subclassed model has had no weights until now
        embedder = self.model if self.embedder is None else self.embedder
        if self.key_embedder is None:
            key_embedder = embedder
        else:
            key_embedder = self.key_embedder
        queries, labels = self._embed(embedder, self._queries)
        keys = key_labels = None
        if self._keys is not None:
            keys, key_labels = self._embed(key_embedder, self._keys)
        options = {name: getattr(self, name) for name in ("ks", "metric", "scores", "exclude")}
        progress = self._progress("query")
        scores = scores_with_progress(queries, labels, keys, key_labels, progress.show, **options)
        if logs is not None:
            logs.update({f"val_{name}": score for name, score in scores.items()})

    def _progress(self, unit: str) -> "_Progress":
        return _Progress(unit, (self.params or {}).get("verbose", 0))

    def _embed(self, model: keras.Model, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        embeddings, labels = samples.embedded(
            model, batch_size=self.batch_size, verbose=0, callbacks=[self._progress("batch")]
        )
        if getattr(embeddings, "ndim", None) != 2:
            raise ValueError(
                f"{type(self).__name__}: the model must give one tensor of shape (batch, "
                "features); pass the model that does as `embedder`"
            )
        return embeddings, labels


class _Progress(keras.callbacks.Callback):
    """A bar that appears only once the work has proved to be long. It can follow `predict` too."""

    def __init__(self, unit: str, verbose: int | str) -> None:
        super().__init__()
        self._unit = unit
        self._verbose = 1 if verbose == "auto" else verbose
        self._start = time.monotonic()
        self._bar = None

    def show(self, done: int, total: int | None) -> None:
        is_long = time.monotonic() - self._start >= _SECONDS_WITHOUT_A_BAR
        if self._bar is None and is_long and self._verbose:
            self._bar = keras.utils.Progbar(total, verbose=self._verbose, unit_name=self._unit)
        if self._bar is not None:
            self._bar.update(done)

    def on_predict_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        self.show(batch + 1, self.params["steps"])
