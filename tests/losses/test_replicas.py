"""The batch-wise losses under tf.distribute, and under tf_keras."""

from replicas import on_mirrored, on_two_workers

FIT = """
import contextlib
import numpy as np
from reference import normal
from tf_normops import losses

P, P_LABELS = np.float32([[0, 0], [2, 0], [1, 0], [5, 0]]), np.array([0, 0, 1, 1])

def step(scope, loss, x, labels, **options):
    '''The loss of an epoch, and the weights after it.'''
    with scope:
        dense = keras.layers.Dense(2, use_bias=False, kernel_initializer="identity")
        model = keras.Sequential([keras.Input(x.shape[1:]), dense])
        model.compile(keras.optimizers.SGD(0.1), loss)
    options = {"batch_size": len(x), "shuffle": False, "verbose": 0, **options}
    return [model.fit(x, labels, **options).history["loss"][0], *model.get_weights()[0].ravel()]

def check_each_given_the_same(loss, x=P, labels=P_LABELS, **options):
    alone = step(contextlib.nullcontext(), loss, x, labels, **options)
    twice = step(strategy.scope(), loss, np.vstack([x, x]), np.tile(labels, 2), **options)
    np.testing.assert_allclose(twice, alone, 1e-5, 1e-6)
    return alone
"""


def test_fit_on_two_replicas():
    on_mirrored(
        "import keras"
        + FIT
        + """
assert check_each_given_the_same(losses.TripletSemiHardLoss())[0] == 1
assert check_each_given_the_same(losses.triplet_semihard_loss)[0] == 1
for loss in (losses.triplet_hard_loss, losses.lifted_struct_loss, losses.LiftedStructLoss()):
    check_each_given_the_same(loss)
assert check_each_given_the_same(losses.TripletHardLoss(), class_weight={0: 9, 1: 1})[0] == 10.5

# The last batch is split unevenly, and with 9 samples one replica gets none.
x, labels = np.float32(normal((15, 2), "float32")), np.arange(15) % 3
for cls, size in [(losses.TripletSemiHardLoss, 15), (losses.LiftedStructLoss, 9)]:
    options = {"batch_size": 8, "sample_weight": np.arange(size) % 4}
    alone, shared = (
        step(scope, cls(across_replicas=True), x[:size], labels[:size], **options)
        for scope in (contextlib.nullcontext(), strategy.scope())
    )
    np.testing.assert_allclose(shared, alone, 1e-5, 1e-6)

# A function never divides, and a class does when Keras's own would.
each = lambda loss: np.sum(strategy.run(lambda: loss(P_LABELS, P)).values[0])
assert each(losses.triplet_semihard_loss) == each(losses.TripletSemiHardLoss(reduction="sum")) == 1
assert each(losses.TripletSemiHardLoss()) == 0.5
"""
    )


def test_a_custom_loop_on_two_workers():
    on_two_workers(
        """
        import numpy as np
        from reference import normal
        from tf_normops import losses

        x, labels = tf.constant(normal((11, 3), "float32"), tf.float32), tf.range(11) % 3
        with strategy.scope():
            kernel = tf.Variable(tf.eye(3))

        def loss_and_gradient(function, rows, replicas):
            with tf.GradientTape() as tape:
                embeddings = tf.gather(x, rows) @ kernel
                loss = function(tf.gather(labels, rows), embeddings, across_replicas=True)
                share = tf.reduce_sum(loss) / replicas
            return share, tape.gradient(share, kernel)

        for function in (losses.triplet_hard_loss, losses.triplet_semihard_loss):
            @tf.function
            def step():
                rows = strategy.experimental_distribute_values_from_function(
                    lambda context: tf.range(*[(0, 4), (4, 11)][context.replica_id_in_sync_group])
                )
                parts = strategy.run(lambda rows: loss_and_gradient(function, rows, 2), (rows,))
                return [strategy.reduce("SUM", part, None) for part in parts]

            for found, expected in zip(step(), loss_and_gradient(function, tf.range(11), 1)):
                np.testing.assert_allclose(found, expected, 1e-5, 1e-6)
        """
    )


def test_keras_2():
    on_mirrored(
        "import pytest, tf_keras as keras, tf_normops"
        + FIT
        + """
assert check_each_given_the_same(losses.triplet_semihard_loss)[0] == 1
assert check_each_given_the_same(losses.triplet_hard_loss)[0] == 2.5
np.testing.assert_allclose(check_each_given_the_same(losses.lifted_struct_loss)[0], 7.603, 1e-3)

def contrastive(loss):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Activation("linear")])
    model.compile(loss=loss)
    inputs = np.float32([[1], [3]]), np.ones(2)
    return model.evaluate(*inputs, sample_weight=np.float32([1, 0]), verbose=0)

assert contrastive(losses.contrastive_loss) == 0.5
with pytest.raises(TypeError, match="losses.contrastive_loss"):
    contrastive(losses.ContrastiveLoss())
with pytest.raises(TypeError, match="losses.triplet_hard_loss"):
    step(contextlib.nullcontext(), losses.TripletHardLoss(), P, P_LABELS)
with pytest.raises(TypeError, match="tf_normops.l2_normalize"):
    tf_normops.layers.L2Normalization()(keras.Input((2,)))
"""
    )
