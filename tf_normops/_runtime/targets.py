"""All that the choice of a form, and the stock forms themselves, know of where a call runs."""

import math
from dataclasses import dataclass

import tensorflow as tf


@dataclass(frozen=True)
class Target:
    """A kind of device, and how a call is traced. `devices.current_target` gives that of a call.

    Attributes:
        kind: "CPU" or "GPU".
        has_tf32: Whether its float32 matmul may round the operands to 11 bits.
        has_fast_16_bit_matmul: Whether a 16-bit matmul beats a float32 one.
        matmul_tile: Under XLA, its matmuls work on a multiple of so many columns.
        max_width_for_differences: Up to this D, our pair kernels beat a matmul there.
        max_mined_differences: A batch with no more differences than this is mined on its whole
            matrix of distances.
        max_kept_logits: A softmax with no more logits than this keeps them for its gradient.
        block_logits: The logits in one block of a larger softmax.
        block_estimates: The elements of the largest tensor for one block of a search's queries.
        under_xla: Whether the function that is being traced, or one that calls it, is compiled.
        is_export: Whether a graph is being traced for a runtime that lacks this package.
    """

    kind: str
    has_tf32: bool
    has_fast_16_bit_matmul: bool
    matmul_tile: int
    max_width_for_differences: float
    max_mined_differences: int
    max_kept_logits: int
    block_logits: int
    block_estimates: int
    under_xla: bool = False
    is_export: bool = False

    def rounds_to_tf32(self, points: tf.Tensor) -> bool:
        return self.has_tf32 and points.dtype == tf.float32

    def favours_differences(self, points: tf.Tensor) -> bool:
        """Whether a pair kernel is the faster way for these. An unknown width counts as large."""
        width: float | None = points.shape[-1]
        if width is None:
            width = math.inf
        return width <= self.max_width_for_differences


CPU = Target(
    kind="CPU",
    has_tf32=False,
    has_fast_16_bit_matmul=False,
    matmul_tile=1,
    max_width_for_differences=math.inf,
    max_mined_differences=2**18,
    max_kept_logits=2**22,
    block_logits=2**22,  # which stay in the cache
    block_estimates=2**24,
)
GPU = Target(
    kind="GPU",
    has_tf32=True,
    has_fast_16_bit_matmul=True,
    matmul_tile=256,
    # At an H100's float32 peak, differences take 0.06 ps for each coordinate of a pair. A matmul is
    # bound by writing and reading its result, which takes 2 to 3 ps a pair at any usual width.
    max_width_for_differences=32,
    max_mined_differences=2**18,
    max_kept_logits=2**22,
    # Each block costs launches and a read of all the keys, so blocks fill about a gigabyte.
    block_logits=2**26,
    block_estimates=3 * 2**26,
)
TARGETS = {target.kind: target for target in (CPU, GPU)}
