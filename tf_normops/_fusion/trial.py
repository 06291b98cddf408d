"""Runs a layer both ways on a small input, to see whether one of our formulas is the layer's own.

The weights are random, since the layer's own may still be ones and zeros. No variable is read or
assigned, and no global generator is drawn from.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import AutocastScope, get_autocast_scope

from tf_normops._fusion.kinds import Arguments, Kind, Run
from tf_normops._runtime.trials import run_apart
from tf_normops._tensors import COMPUTE_DTYPES, HOST
from tf_normops._types import Shape, Tensors

# The share of a result's largest value by which two ways to compute it may differ. A formula that
# is another one is off by tenths.
_ROUNDING = {tf.bfloat16: 2**-5, tf.float16: 2**-8, tf.float32: 2**-10, tf.float64: 2**-10}


class Call(NamedTuple):
    """As much of a layer's call as decides how it goes."""

    shape: tuple[int, ...]  # of a small input
    dtype: tf.DType
    autocast: str | None  # the dtype in which Keras hands out the weights, if not their own
    arguments: tuple[tuple[str, Hashable], ...] = ()  # those that are no tensors

    @staticmethod
    def as_built(layer: keras.Layer) -> "Call | None":
        """None if only its first call will tell."""
        shape = (layer.get_build_config() or {}).get("input_shape")
        dtype = tf.as_dtype(layer.compute_dtype)
        if not layer.built or not shape or dtype not in COMPUTE_DTYPES:
            return None
        autocast = None if layer.compute_dtype == layer.variable_dtype else layer.compute_dtype
        return Call(_small_shape(layer, shape), dtype, autocast)

    @staticmethod
    def under_way(layer: keras.Layer, x: tf.Tensor, arguments: Arguments) -> "Call":
        autocast = getattr(get_autocast_scope(), "dtype", None)
        plain = tuple(item for item in arguments.items() if not tf.is_tensor(item[1]))
        return Call(_small_shape(layer, x.shape), x.dtype, autocast, plain)


def _small_shape(layer: keras.Layer, shape: Shape) -> tuple[int, ...]:
    """It keeps the sizes that the layer was built for. The others get one that fits no weight."""
    built_sizes = {size for weight in layer.weights for size in weight.shape}
    built_sizes.update(getattr(layer.input_spec, "axes", {}).values())
    other_size = next(size for size in itertools.count(3) if size not in built_sizes)

    rank = len(shape)
    normalized_axes = np.ravel(getattr(layer, "axis", -1)).tolist()
    # A weight that is merely broadcast lies along the last axes.
    first_broadcast = rank - max((weight.ndim for weight in layer.weights), default=0)
    sizes = []
    for axis, size in enumerate(shape):
        matters = axis >= first_broadcast or {axis, axis - rank}.intersection(normalized_axes)
        sizes.append(size if matters and size is not None and size in built_sizes else other_size)
    return tuple(sizes)


class Formula(NamedTuple):
    """Our way to make a call that has passed its trial."""

    run: Run
    dtype: tf.DType  # of the layer's own result

    def apply(self, layer: keras.Layer, x: tf.Tensor, **arguments: Any) -> tf.Tensor:
        if self.dtype != x.dtype and self.dtype.size >= x.dtype.size:  # so as to round only once
            x = tf.cast(x, COMPUTE_DTYPES[self.dtype])
        return tf.cast(self.run(layer, x, **arguments), self.dtype)


class Failure(NamedTuple):
    reason: str
    is_the_layers_own: bool = False  # it has raised itself, which says nothing of other inputs


class Trials:
    """Remembers each verdict, so that layers that are alike need one trial."""

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, Formula | Failure] = {}

    def verdict(
        self, kind: Kind, layer: keras.Layer, own_call: Callable[..., Any], call: Call
    ) -> Formula | Failure:
        key = _likeness(layer), call
        if key not in self._verdicts:
            self._verdicts[key] = run_apart(HOST, _tried, kind, layer, own_call, call)
        return self._verdicts[key]


def _likeness(layer: keras.Layer) -> tuple[object, ...]:
    """It is taken at each call, since a user may set an attribute at any time."""
    attributes = tuple(
        (name, _described(value))
        for name, value in vars(layer).copy().items()
        if not name.startswith("_") and name not in ("name", "call")
    )
    return type(layer), layer.dtype_policy.name, layer.trainable, attributes


def _described(value: object) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    if isinstance(value, int | float | str | np.generic):
        return value
    if isinstance(value, keras.Variable):
        return tuple(value.shape), value.dtype
    return type(value)


def _tried(
    kind: Kind, layer: keras.Layer, own_call: Callable[..., Any], call: Call
) -> Formula | Failure:
    experiment = _Experiment(layer, call)
    try:
        expected = experiment.results(own_call)
    except Exception as error:
        return Failure(f"it raises {_summary(error)}", is_the_layers_own=True)
    failures = []
    for run in kind.runs:
        try:
            formula = Formula(run, expected[0][0].dtype)
            if experiment.agrees(formula, expected):
                return formula
            failures.append(Failure("its result differs from ours"))
        except Exception as error:
            failures.append(Failure(f"ours raises {_summary(error)}"))
    return failures[0]


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__} ({first_line})"


class _Experiment:
    """Random weights, and two inputs: an ordinary one, and one so small that epsilon shows."""

    def __init__(self, layer: keras.Layer, call: Call) -> None:
        self._layer = layer
        self._call = call
        random = np.random.default_rng(0)
        self._weights = [
            (weight, tf.cast(random.uniform(0.5, 1.5, weight.shape), weight.dtype))
            for weight in layer.weights
        ]
        values = random.normal(0.5, 1, call.shape)
        self._inputs = [(tf.cast(values, call.dtype), call.autocast)]
        epsilon = getattr(layer, "epsilon", None)
        if isinstance(epsilon, float | np.floating) and epsilon > 0:
            # Not in 16 bits, where the layer's own squares would underflow.
            tiny = tf.cast(values * math.sqrt(epsilon), COMPUTE_DTYPES[call.dtype])
            self._inputs.append((tiny, None))

    def results(self, function: Callable[..., Any]) -> list[Tensors]:
        """For each input, the output and then the weights as the call has left them."""
        results: list[Tensors] = []
        for x, autocast in self._inputs:
            state = keras.StatelessScope(self._weights, initialize_variables=False)
            with state, AutocastScope(autocast):
                y = function(x, **dict(self._call.arguments))
            results.append([y, *(state.get_current_value(w) for w, _ in self._weights)])
        return results

    def agrees(self, formula: Formula, expected: Sequence[Tensors]) -> bool:
        found = self.results(functools.partial(formula.apply, self._layer))
        dtypes = [self._call.dtype, formula.dtype, tf.as_dtype(self._layer.compute_dtype)]
        rounding = max(_ROUNDING[dtype] for dtype in dtypes)
        pairs = zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True)
        return all(_are_close(ours, theirs, rounding) for ours, theirs in pairs)


def _are_close(ours: tf.Tensor, theirs: tf.Tensor, rounding: float) -> bool:
    if ours.shape != theirs.shape:
        return False
    ours, theirs = (np.asarray(side).astype(np.float64) for side in (ours, theirs))
    return bool(np.abs(ours - theirs).max() <= rounding * np.abs(theirs).max())
