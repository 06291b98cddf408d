"""Which values a stock normalisation takes together. Every result broadcasts against the values."""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_normops._tensors import maximum, size
from tf_normops._types import Size

# Where along each axis a vector is probed, as in cc/cpu/vectors/moments/moment_rule.h.
_PROBE_SHARES = (0.29, 0.54, 0.83)

# tf.reduce_sum or tf.reduce_mean.
Reduce = Callable[..., tf.Tensor]
Map = Callable[[tf.Tensor], tf.Tensor]


def scaled(values: tf.Tensor, scale: tf.Tensor | None) -> tf.Tensor:
    if scale is None:
        return values
    return values * scale


class Vectors:
    """The values along some axes of one sign. Each place in a vector is a channel of its own."""

    def __init__(self, axes: Sequence[int]) -> None:
        self._axes = axes

    def within_channels(self, terms: tf.Tensor, reduce: Reduce = tf.reduce_sum) -> tf.Tensor:
        """The first step of a reduction: over the values of a vector that share their weights."""
        return terms

    def across_channels(self, terms: tf.Tensor, reduce: Reduce = tf.reduce_sum) -> tf.Tensor:
        """The second step."""
        return _reduced(terms, self._axes, reduce)

    def reduced(self, terms: tf.Tensor, reduce: Reduce = tf.reduce_sum) -> tf.Tensor:
        return self.across_channels(self.within_channels(terms, reduce), reduce)

    def count(self, values: tf.Tensor) -> tf.Tensor:
        """Of the values in a vector. It is 1 for none, so that their mean is 0."""
        sizes = (tf.cast(length, values.dtype) for length in self._sizes(values))
        return maximum(math.prod(sizes), 1)

    def mean(self, terms: tf.Tensor) -> tf.Tensor:
        return self.reduced(terms) / self.count(terms)

    def factors(self, terms: tf.Tensor, function: Map, scale: tf.Tensor | None) -> tf.Tensor:
        """`function(tf.reduce_mean(terms)) * scale`, for an export."""
        return scaled(function(self.reduced(terms, tf.reduce_mean)), scale)

    def probe(self, x: tf.Tensor, number: int) -> tf.Tensor:
        """One of three values of each vector."""
        return _probe(x, self._axes, number)

    def _sizes(self, values: tf.Tensor) -> list[Size]:
        return [size(values, axis) for axis in self._axes]


class Channels(Vectors):
    """All values of one channel, which lie along these axes."""

    def within_channels(self, terms: tf.Tensor, reduce: Reduce = tf.reduce_sum) -> tf.Tensor:
        return _reduced(terms, self._axes, reduce)

    def across_channels(self, terms: tf.Tensor, reduce: Reduce = tf.reduce_sum) -> tf.Tensor:
        return terms

    def probe(self, x: tf.Tensor, number: int) -> tf.Tensor:
        """The sum is over one value, or over none in an empty batch, whose mean is then 0."""
        return tf.reduce_sum(super().probe(x, number), self._axes, keepdims=True)


class Groups(Channels):
    """Each sample's values in a group of adjacent channels, at all positions.

    Only the sums of the channels are reshaped into groups. With the values themselves in that
    shape, the innermost loop of each op would be as short as a group.
    """

    def __init__(self, rank: int, channel_axis: int, groups: Size, group_size: Size) -> None:
        super().__init__([axis for axis in range(1, rank) if axis != channel_axis])
        self._groups = groups
        self._group_size = group_size

    def across_channels(self, terms: tf.Tensor, reduce: Reduce = tf.reduce_sum) -> tf.Tensor:
        return self._of_each_group(terms, lambda groups: reduce(groups, 2, keepdims=True))

    def factors(self, terms: tf.Tensor, function: Map, scale: tf.Tensor | None) -> tf.Tensor:
        """The product spreads the function's result over the group.

        Were that spread already, LiteRT would multiply it in place, and so calibrate it wrongly.
        """
        if scale is not None:
            scale = tf.reshape(scale, [self._groups, self._group_size])
        return self._of_each_group(
            self.within_channels(terms, tf.reduce_mean),
            lambda groups: scaled(function(tf.reduce_mean(groups, 2, keepdims=True)), scale),
        )

    def probe(self, x: tf.Tensor, number: int) -> tf.Tensor:
        channels = _probe(x, self._axes, number)
        return self._of_each_group(channels, lambda groups: _probe(groups, [2], number))

    def _sizes(self, values: tf.Tensor) -> list[Size]:
        return [*super()._sizes(values), self._group_size]

    def _of_each_group(self, channels: tf.Tensor, pick: Map) -> tf.Tensor:
        """From a value for each channel, to that of its group."""
        shape = [size(channels, axis) for axis in range(channels.shape.rank)]
        # It is 0 where a probe has found no position.
        rows = math.prod([shape[0], *(shape[axis] for axis in self._axes)])
        in_groups = [rows, self._groups, self._group_size]
        picked = pick(tf.reshape(channels, in_groups))
        return tf.reshape(tf.broadcast_to(picked, in_groups), shape)


def _reduced(terms: tf.Tensor, axes: Sequence[int], reduce: Reduce) -> tf.Tensor:
    """Axis by axis, since a CPU adds along any but the last in one chain, whose error grows."""
    for axis in axes:
        terms = reduce(terms, axis, keepdims=True)
    return terms


def _probe(x: tf.Tensor, axes: Sequence[int], number: int) -> tf.Tensor:
    places = {}
    unknown_axes = []
    for axis in axes:
        if x.shape[axis] is None:  # XLA cannot slice by a size that depends on data
            places[axis] = slice(number + 1)
            unknown_axes.append(axis)
        else:
            first = int(x.shape[axis] * _PROBE_SHARES[number])
            places[axis] = slice(first, first + 1)
    return _sliced(_sliced(x, places), dict.fromkeys(unknown_axes, slice(-1, None)))


def _sliced(x: tf.Tensor, places: dict[int, slice]) -> tf.Tensor:
    """`places` has a slice for each of some axes of one sign. The rank of x may be unknown."""
    if not places:
        return x
    if min(places) >= 0:
        return x[tuple(places.get(axis, slice(None)) for axis in range(max(places) + 1))]
    return x[(..., *(places.get(axis, slice(None)) for axis in range(min(places), 0)))]
