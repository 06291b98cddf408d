"""The head of a two-tower model."""

import math
from typing import Any

import keras
import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._tensors import COMPUTE_DTYPES
from tf_normops._types import Config, Shape, TensorLike
from tf_normops.layers._base import register
from tf_normops.layers._heads import Head, require_unrounded
from tf_normops.losses._base import whole_vectors
from tf_normops.losses._two_towers import losses_and_mean

# Below this, CLIP's authors found that training became unstable.
_MIN_LEARNED_TEMPERATURE = 0.01


@register
class InfoNCE(Head):
    """`tf_normops.losses.info_nce_loss` as the head of a two-tower model.

    It returns each query's weighted loss. With `add_loss` it adds their sum over the number of
    present queries, so the model is compiled without a loss. Weights are one of its inputs, and it
    refuses those of `fit`.

    Args:
        temperature: A number above 0.
        learn_temperature: Whether it is only the initial value. The layer then has a weight that
            holds its logarithm. It never falls below 0.01, or the initial value if that is lower.
        normalize: As in the function, like the next two.
        symmetric: The reverse direction is that of the right candidates over the queries.
        across_replicas: The mean too is then over the queries of all replicas.

    Call args:
        queries: Of shape `(B, D)`.
        candidates: Of shape `(B, D)`, or `(B, C, D)` with the right one first and hard negatives
            after it. Every query meets the candidates of all.
        ids: One for each candidate. Another with the right one's id is left out. After the first
            column, -1 marks padding.
        sampling_probability: For each candidate, how likely it is to be in a batch.
        weights: Of shape `(B,)`. A query of weight 0, or a masked one, is absent with all of its
            candidates.

    >>> head = tf_normops.layers.InfoNCE(temperature=1.0, learn_temperature=True)
    >>> print(head(tf.eye(2), tf.eye(2)).numpy().round(3), head.temperature)
    [0.313 0.313] 1.0
    """

    _function = "losses.info_nce_loss"
    _has_state = True
    _form_with_a_loss = (
        "end the model in keras.ops.stack([queries, candidates], 1) and compile it with "
        "tf_normops.losses.InfoNCELoss()"
    )
    _options_that_shape_weights = ("learn_temperature",)

    def __init__(
        self,
        temperature: float = 0.07,
        *,
        learn_temperature: bool = False,
        normalize: bool = True,
        symmetric: bool = False,
        across_replicas: bool = False,
        **kwargs: Any,
    ) -> None:
        # Without autocast, which would round float ids and probabilities to 16 bits.
        super().__init__(**{"autocast": False, **kwargs})
        self.learn_temperature = learn_temperature
        self.temperature = temperature
        self.normalize = normalize
        self.symmetric = symmetric
        self.across_replicas = across_replicas

    @property
    def temperature(self) -> float:
        """Its value now. One that is being learned goes on from the value that you set."""
        if not (self.learn_temperature and self.built):
            return self._initial
        return max(math.exp(self.log_temperature.numpy().item()), self._minimum)

    @temperature.setter
    def temperature(self, value: float) -> None:
        initial = arguments.constant(value)
        if initial is None or not 0 < initial < math.inf:
            raise ValueError(
                f"{type(self).__name__}: temperature is {value!r}, but must be a number above 0; "
                "to train it, pass learn_temperature=True"
            )
        self._initial = initial
        self._minimum = min(initial, _MIN_LEARNED_TEMPERATURE)
        if self.learn_temperature and self.built:
            self.log_temperature.assign(math.log(initial))
            self.log_temperature.constraint = _AtLeast(math.log(self._minimum))

    def build(self, queries_shape: Shape, candidates_shape: Shape) -> None:
        if self.learn_temperature:
            self.log_temperature = self.add_weight(
                name="log_temperature",
                shape=(),
                initializer=keras.initializers.Constant(math.log(self._initial)),
                # Or it would sink far below the limit, and take as long to come back.
                constraint=_AtLeast(math.log(self._minimum)),
                autocast=False,
            )

    def call(
        self,
        queries: tf.Tensor,
        candidates: tf.Tensor,
        ids: TensorLike | None = None,
        sampling_probability: TensorLike | None = None,
        weights: TensorLike | None = None,
        queries_mask: tf.Tensor | None = None,
        candidates_mask: tf.Tensor | None = None,
    ) -> tf.Tensor:
        name = type(self).__name__
        self._refuse_what_keras_would_ignore()
        queries, candidates = self._points(queries, candidates)
        if tf.is_tensor(ids):
            checks = arguments.Checks(name)
            require_unrounded(checks, "ids", ids)
            queries = checks.guard(queries)
        if queries_mask is not None:
            queries_mask = whole_vectors(queries_mask, queries)
        if candidates_mask is not None:
            candidates_mask = whole_vectors(candidates_mask, candidates)
        if candidates.shape.rank == 2:
            candidates = tf.expand_dims(candidates, 1)
            if candidates_mask is not None:
                candidates_mask = candidates_mask[:, None]
        losses, mean = losses_and_mean(
            name,
            queries,
            candidates,
            ids=ids,
            sampling_probability=sampling_probability,
            weights=weights,
            query_mask=queries_mask,
            candidate_mask=candidates_mask,
            temperature=self._learned_temperature() if self.learn_temperature else self._initial,
            normalize=self.normalize,
            symmetric=self.symmetric,
            across_replicas=self.across_replicas,
        )
        self.add_loss(mean)
        return losses

    def _points(self, queries: TensorLike, candidates: TensorLike) -> list[tf.Tensor]:
        """In the layer's own dtype, or in 16 bits if both are."""
        sides = [self._floats(side, self.dtype) for side in (queries, candidates)]
        self.compute_output_shape(*(side.shape for side in sides))
        stays = (
            sides[0].dtype == sides[1].dtype and COMPUTE_DTYPES.get(sides[0].dtype) == self.dtype
        )
        if stays:
            return sides
        return [tf.cast(side, self.dtype) for side in sides]

    def _learned_temperature(self) -> tf.Tensor:
        """The limit holds even if the weight was set by hand, and does not stop the gradient."""
        log = tf.convert_to_tensor(self.log_temperature)
        value = tf.stop_gradient(tf.maximum(tf.exp(log), self._minimum))
        return value * tf.exp(log - tf.stop_gradient(log))

    def compute_output_shape(self, queries_shape: Shape, candidates_shape: Shape) -> Shape:
        queries = tf.TensorShape(queries_shape)
        candidates = tf.TensorShape(candidates_shape)
        if not (
            queries.rank == 2
            and candidates.rank in (2, 3)
            and queries.is_compatible_with([candidates[0], candidates[-1]])
            and candidates[1:-1] != [0]
        ):
            raise ValueError(
                f"{type(self).__name__}: queries has shape {queries} and candidates has shape "
                f"{candidates}, but they must be (B, D), and (B, D) or (B, C, D)"
            )
        return (queries[0],)

    def compute_output_spec(
        self, queries: keras.KerasTensor, candidates: keras.KerasTensor, *_: object, **__: object
    ) -> keras.KerasTensor:
        shape = self.compute_output_shape(queries.shape, candidates.shape)
        return keras.KerasTensor(shape, COMPUTE_DTYPES[tf.as_dtype(self.dtype)].name)

    def compute_mask(self, inputs: object, mask: object = None) -> None:
        return None

    def get_config(self) -> Config:
        names = "learn_temperature", "normalize", "symmetric", "across_replicas"
        options = {name: getattr(self, name) for name in names}
        return {**super().get_config(), "temperature": self._initial, **options}


class _AtLeast(keras.constraints.Constraint):
    def __init__(self, minimum: float) -> None:
        self._minimum = minimum

    def __call__(self, weight: tf.Tensor) -> tf.Tensor:
        return tf.maximum(weight, self._minimum)
