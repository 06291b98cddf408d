"""Without XLA, a GPU pays a launch for each op that a graph runs."""

import numpy as np
import pytest
import tensorflow as tf
from effort import slow
from gpu_route import gpu_route

import tf_normops
from tf_normops import _plain_lines as plain
from tf_normops import losses

pytestmark = pytest.mark.full

# These only pass a tensor on, or describe it.
NO_LAUNCH = {"Const", "Identity", "IdentityN", "NoOp", "StopGradient", "Reshape", "ExpandDims"}
NO_LAUNCH |= {"Squeeze", "Shape", "ShapeN", "Switch", "Merge", "_Arg", "_Retval"}

X, Y = np.random.default_rng(0).standard_normal((2, 64, 48), np.float32)
LABELS = np.arange(64) // 4


def plain_cosface(labels, x, centers):
    margins = tf.one_hot(labels, len(Y), 64 * 0.35)
    return plain.cross_entropy(labels, plain.logits(x, centers, 64.0) - margins)


def plain_arcface(labels, x, centers):
    cosines = tf.clip_by_value(plain.logits(x, centers, 1.0), -0.9999, 0.9999)
    widened = cosines * np.cos(0.5) - tf.sqrt(1 - cosines * cosines) * np.sin(0.5)
    widened = tf.where(cosines > -np.cos(0.5), widened, cosines - 0.5 * np.sin(0.5))
    own = tf.one_hot(labels, len(Y), True, False)
    return plain.cross_entropy(labels, 64 * tf.where(own, widened, cosines))


CASES = {
    "InfoNCE": (losses.info_nce_loss, plain.info_nce, [X, Y]),
    "SupCon": (losses.supcon_loss, plain.supcon, [LABELS, X]),
    "CosFace": (losses.cosface_loss, plain_cosface, [LABELS, X, Y]),
    "ArcFace": (losses.arcface_loss, plain_arcface, [LABELS, X, Y]),
    "hard": (losses.triplet_hard_loss, plain.batch_hard, [LABELS, X]),
    "semi-hard": (losses.triplet_semihard_loss, plain.batch_hard, [LABELS, X]),
}


def launches(loss, arrays, batch):
    """The ops that one step runs, but for the host's arithmetic on shapes."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        shapes = [[batch if i < 2 else len(a), *a.shape[1:]] for i, a in enumerate(arrays)]
        inputs = [v1.placeholder(a.dtype, shape) for a, shape in zip(arrays, shapes, strict=True)]
        step = tf.function(plain.with_gradients(loss), autograph=False)(*inputs)
        options, trace = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE), v1.RunMetadata()
        session.run(step, dict(zip(inputs, arrays, strict=True)), options, trace)

    def is_launched(node):
        kind = node.timeline_label.partition(" = ")[2].partition("(")[0]
        outputs = [output.tensor_description for output in node.output]
        return kind not in NO_LAUNCH and any(
            out.dtype != tf.int32 or np.prod([d.size for d in out.shape.dim]) > 8 for out in outputs
        )

    return sum(
        is_launched(node) for device in trace.step_stats.dev_stats for node in device.node_stats
    )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("batch", [slow(64), None])
def test_at_most_three_times_the_plain_lines(name, batch):
    """Even inside portable(), where no kernel stands for a normalisation's ops."""
    ours, line, arrays = CASES[name]
    with gpu_route(), tf_normops.portable():
        count = launches(ours, arrays, batch)
    assert 10 < count <= 3 * launches(line, arrays, batch)
