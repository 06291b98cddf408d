"""class_balanced_batches."""

import numpy as np
import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._retrieval.labels import class_numbers, label_array
from tf_normops._types import TensorLike


def class_balanced_batches(
    labels: TensorLike,
    classes_per_batch: int,
    samples_per_class: int,
    *,
    seed: int | None = None,
    full_batches: bool = False,
) -> tf.data.Dataset:
    """An endless dataset of batches of indices, in which every sample has others of its class.

    Each batch draws its classes, and then their samples, evenly and without replacement. A class
    with too few samples gives what it has, so a batch may be smaller. Each pass over the dataset
    gives new batches.

    The classes take turns in a batch, two or three samples at a time. So when a `tf.distribute`
    strategy splits a full batch, each share of 4 or more has both positives and negatives.

    Args:
        labels: Of shape `(samples,)` or `(samples, 1)`: numbers or strings.
        classes_per_batch: At most the number of classes.
        samples_per_class: 1 or more.
        seed: Makes the whole run reproducible, as for `tf.data.Dataset.shuffle`.
        full_batches: Whether to draw only classes that have enough samples, so that all batches
            have one size.

    >>> labels = np.arange(100) % 10
    >>> batch = next(iter(tf_normops.class_balanced_batches(labels, 3, 4))).numpy()
    >>> print(np.unique(labels[batch], return_counts=True)[1])
    [4 4 4]
    """
    function = "class_balanced_batches"
    (labels,) = class_numbers(function, labels=label_array(function, "labels", labels))
    classes = arguments.integer(function, "classes_per_batch", classes_per_batch)
    samples = arguments.integer(function, "samples_per_class", samples_per_class)
    if samples < 1:
        raise ValueError(f"{function}: samples_per_class is {samples}, but must be 1 or more")

    # `members` lists the samples class by class, and each class has its start and its size in that.
    members = np.argsort(labels, kind="stable")
    sizes = np.bincount(labels)
    starts = sizes.cumsum() - sizes
    if full_batches:
        starts = starts[sizes >= samples]
        sizes = sizes[sizes >= samples]
    if not 1 <= classes <= len(sizes):
        which = f" that have {samples} samples or more" if full_batches else ""
        raise ValueError(
            f"{function}: classes_per_batch is {classes}, but must be from 1 to the number of "
            f"classes{which}, {len(sizes)}"
        )
    samples = min(samples, int(sizes.max()))

    static_size = classes * samples if sizes.min() >= samples else None

    def batch(seeds: tf.Tensor) -> tf.Tensor:
        chosen = _distinct(tf.constant([len(sizes)], tf.int64), classes, seeds[:2])[0]
        places = _distinct(tf.gather(sizes, chosen), samples, seeds[2:])
        in_members = tf.gather(starts, chosen)[:, None] + places
        is_drawn = places >= 0
        order = tf.argsort(tf.boolean_mask(_turns(is_drawn), is_drawn), stable=True)
        indices = tf.gather(members, tf.gather(tf.boolean_mask(in_members, is_drawn), order))
        return tf.ensure_shape(indices, [static_size])

    return (
        tf.data.Dataset.random(seed, rerandomize_each_iteration=True)
        .batch(4, drop_remainder=True)
        .map(tf.autograph.experimental.do_not_convert(batch))
    )


def _turns(is_drawn: tf.Tensor) -> tf.Tensor:
    """For each class's row of samples, when each comes in the batch, from 0 to 1.

    They come in pairs, which are spread evenly. One that is left over joins the last pair.
    """
    drawn = tf.cast(is_drawn, tf.int32)
    pairs = tf.maximum(tf.reduce_sum(drawn, 1, keepdims=True) // 2, 1)
    pair = tf.minimum(tf.cumsum(drawn, 1, exclusive=True) // 2, pairs - 1)
    return (2 * pair + 1) / (2 * pairs)


def _distinct(sizes: tf.Tensor, count: int, seed: tf.Tensor) -> tf.Tensor:
    """For each size, `count` distinct numbers below it, and negative ones where it is too small.

    This is Floyd's algorithm, whose time does not depend on the sizes.
    """
    limits = sizes[:, None] - count + tf.range(count, dtype=tf.int64)
    fractions = tf.random.stateless_uniform(limits.shape, seed, dtype=tf.float64)
    draws = tf.minimum(tf.cast(fractions * tf.cast(limits + 1, tf.float64), tf.int64), limits)

    def step(j: tf.Tensor, picks: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        taken = tf.reduce_any(tf.equal(picks[:, :j], picks[:, j, None]), 1, keepdims=True)
        after = tf.where(taken & tf.equal(tf.range(count), j), limits, picks)
        return j + 1, tf.ensure_shape(after, picks.shape)

    return tf.while_loop(lambda j, _: j < count, step, (1, draws))[1]
