"""Keras 3 callbacks."""

from collections.abc import Iterable
from typing import Any

import keras

from tf_normops import _arguments as arguments
from tf_normops._retrieval.labels import label_array
from tf_normops._retrieval.scores import check_ks, retrieval_scores
from tf_normops._stock.metrics import SEARCH_METRICS

__all__ = ["RetrievalScores"]


class RetrievalScores(keras.callbacks.Callback):
    """After each epoch, embeds `x` and logs its `retrieval_scores` as `val_map_at_r` and so on.

    List it before the callbacks that monitor those, and give them `mode="max"`.

    Args:
        x: The queries, as `model.predict` takes them.
        y: Their labels.
        keys: The same for what they search. None searches the queries.
        key_labels: Their labels.
        ks: As in `retrieval_scores`.
        metric: The same.
        embedder: The model that gives the embeddings, if that is not the one being trained.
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
        x: Any,
        y: Any,
        keys: Any = None,
        key_labels: Any = None,
        *,
        ks: Iterable[int] = (1,),
        metric: str = "euclidean",
        embedder: keras.Model | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if (keys is None) != (key_labels is None):
            raise ValueError(f"{name}: one of keys and key_labels is None, but they go together")
        self.x, self.y = x, label_array(name, "y", y)
        self.keys, self.key_labels = keys, key_labels
        self.ks, self.metric = (
            check_ks(name, ks),
            arguments.choice(name, "metric", metric, SEARCH_METRICS),
        )
        self.embedder, self.batch_size = embedder, batch_size

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        queries, keys = self._embed(self.x), None if self.keys is None else self._embed(self.keys)
        scores = retrieval_scores(
            queries, self.y, keys, self.key_labels, ks=self.ks, metric=self.metric
        )
        if logs is not None:
            logs.update({f"val_{name}": score for name, score in scores.items()})

    def _embed(self, inputs: Any) -> Any:
        model = self.model if self.embedder is None else self.embedder
        embeddings = model.predict(inputs, self.batch_size, verbose=0)
        if getattr(embeddings, "ndim", None) != 2:
            raise ValueError(
                f"{type(self).__name__}: the model must give one tensor of shape (batch, "
                "features); pass the model that does as `embedder`"
            )
        return embeddings
