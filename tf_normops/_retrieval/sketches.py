"""A table's sketches: a few bytes for each key, which the CPU's kernel reads before the codes.

cc/core/search_args.h describes their panels, and cc/cpu/search/sketches.h their bound.
"""

import numpy as np
import tensorflow as tf

from tf_normops._ops.neighbors.columns import Columns
from tf_normops._ops.neighbors.search import encode_keys
from tf_normops._retrieval import buffers
from tf_normops._runtime import library
from tf_normops._runtime.eager import array_view
from tf_normops._tensors import HOST

WIDTH_STEP = 16
_PANEL_SKETCHES = 16
_MAX_WIDTH = 256
# With its sketches, a float32 index takes at most so many times its keys' memory.
_MAX_MEMORY = 1.45
# What a key takes beside a byte for each coordinate and each axis: two tails, two ids, and so on.
_FIXED_BYTES = 64
_MAX_LENGTH = 2**14  # beyond which a key has no codes


def max_width(length: int, dtype: tf.DType) -> int:
    """The most axes that sketches of such keys may have, which is 0 if they get none."""
    if library.ops is None or dtype == tf.float64 or length > _MAX_LENGTH:
        return 0
    spare_bytes = int((_MAX_MEMORY - 1) * 4 * length) - length - _FIXED_BYTES
    width = min(spare_bytes, length // 2, _MAX_WIDTH)
    return max(width, 0) // WIDTH_STEP * WIDTH_STEP


def with_room(table: Columns, axes: np.ndarray, fixed_axes: int | None, metric: str) -> Columns:
    """With these axes, and no sketches yet. Room that is never written takes no memory."""
    length, width = axes.shape
    room = width if fixed_axes is None else fixed_axes
    if room == 0:
        return table
    all_axes = buffers.copy_of(np.pad(axes, [(0, 0), (0, room - width)]), HOST)
    no_keys = np.zeros((0, length), table.keys.dtype.as_numpy_dtype)
    sketch_bytes = encode_keys(no_keys, table.centre, metric, all_axes).shape[1]
    return table._replace(
        axes=all_axes,
        sketch_width=buffers.copy_of(np.array(width, np.int64), HOST),
        sketches=buffers.zeros([len(table.keys) * sketch_bytes], tf.uint8, HOST),
    )


def write(table: Columns, first: int, keys: tf.Tensor, metric: str) -> None:
    """For the rows from `first` on. It touches no byte of another row, which may be in use."""
    width = int(array_view(table.sketch_width))
    if width == 0:
        return
    if width == table.axes.shape[1]:
        axes = table.axes
    else:
        axes = array_view(table.axes)[:, :width]
    words = array_view(encode_keys(keys, table.centre, metric, axes)).view(np.uint32)
    count, word_count = words.shape
    used_words = array_view(table.sketches).view(np.uint32)[: len(table.keys) * word_count]
    panels = used_words.reshape(-1, word_count, _PANEL_SKETCHES)
    panel, lane = np.divmod(np.arange(first, first + count), _PANEL_SKETCHES)
    panels[panel, :, lane] = words
