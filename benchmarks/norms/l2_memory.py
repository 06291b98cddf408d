"""What a normalisation and its gradient need at their peak. Set TF_ENABLE_ONEDNN_OPTS=0."""

from functools import partial

import tensorflow as tf

from benchmarks.common.cases import CROSS_CHANNEL_NORM, DISTANCE, L2_NORMALIZE, Case
from benchmarks.common.rivals import ours, stock
from benchmarks.common.steps import peak_growth


def memory(case: Case, use_ours: bool = True) -> tuple[int, int]:
    """The peak bytes that a forward and backward pass adds, and those of its results."""
    run = partial(
        tf.function(stock.step(ours.function(case) if use_ours else stock.formula(case), True)),
        *stock.tensors(case),
    )
    grown, results = peak_growth(run)
    return grown, sum(result.shape.num_elements() * result.dtype.size for result in results)


def main() -> None:
    title = (
        "Peak memory with backward, beyond the output and the gradients, as a share of an input."
    )
    print(f"{title}\n\n| Case | ours | TF graph |\n|---|--:|--:|")
    for case in [
        Case(L2_NORMALIZE, (32768, 768), -1, "float32"),
        Case(L2_NORMALIZE, (2**24, 3), -1, "bfloat16"),
        Case(L2_NORMALIZE, (1, 2**25), -1, "float16"),
        Case(CROSS_CHANNEL_NORM, (32, 38, 38, 512), -1, "float32"),
        Case(CROSS_CHANNEL_NORM, (1, 512, 256, 256), 1, "bfloat16"),
        Case(CROSS_CHANNEL_NORM, (1, 32768, 1024), 1, "bfloat16"),
        Case(CROSS_CHANNEL_NORM, (16, 2**21), -1, "bfloat16"),
        Case(DISTANCE, (32768, 768), -1, "float32"),
    ]:
        found = [memory(case, use_ours) for use_ours in (True, False)]
        shares = [f"{(peak - results) / case.bytes:.1%}" for peak, results in found]
        print(f"| {case} | {' | '.join(shares)} |", flush=True)


if __name__ == "__main__":
    main()
