"""The batch-wise losses under tf.distribute, and under tf_keras."""

import pytest
from processes import ROOT
from replicas import on_mirrored, on_two_workers

pytestmark = pytest.mark.full

FIT = """
import contextlib
import numpy as np
from reference import normal
from tf_normops import layers, losses

P, P_LABELS = np.float32([[0, 0], [2, 0], [1, 0], [5, 0]]), np.array([0, 0, 1, 1])

def step(scope, loss, x, labels, **options):
    '''The loss of an epoch, and the weights after it.'''
    with scope:
        dense = keras.layers.Dense(2, use_bias=False, kernel_initializer="identity")
        model = keras.Sequential([keras.Input(x.shape[1:]), dense])
        model.compile(keras.optimizers.SGD(0.1), loss)
    options = {"batch_size": len(x), "shuffle": False, "verbose": 0, **options}
    return [model.fit(x, labels, **options).history["loss"][0], *model.get_weights()[0].ravel()]

def one_and_two():
    return contextlib.nullcontext(), strategy.scope()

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
        for scope in one_and_two()
    )
    np.testing.assert_allclose(shared, alone, 1e-5, 1e-6)

pairs = np.stack([x, x[::-1]], 1)
for loss, inputs, ids in [
    (losses.SupConLoss(0.5, across_replicas=True), x, labels),
    (losses.InfoNCELoss(0.5, symmetric=True, across_replicas=True), pairs, np.arange(15) % 6),
]:
    options = {"batch_size": 8, "sample_weight": np.arange(15) % 4}
    alone, shared = (step(scope, loss, inputs, ids, **options) for scope in one_and_two())
    np.testing.assert_allclose(shared, alone, 1e-5, 1e-6)
check_each_given_the_same(losses.InfoNCELoss(0.5), pairs[:4], np.arange(4))

def arcface_step(scope):
    with scope:
        inputs = [keras.Input((2,)), keras.Input(())]
        head = layers.ArcFace(3, 4.0, centers_initializer="identity")
        model = keras.Model(inputs, head(inputs))
        model.compile("sgd")
    model.fit([x[:8], labels[:8]], verbose=0)
    return head.centers.numpy()

np.testing.assert_allclose(*map(arcface_step, one_and_two()), 1e-5)

# A function never divides, and a class does when Keras's own would.
each = lambda loss: np.sum(strategy.run(lambda: loss(P_LABELS, P)).values[0])
assert each(losses.triplet_semihard_loss) == each(losses.TripletSemiHardLoss(reduction="sum")) == 1
assert each(losses.TripletSemiHardLoss()) == 0.5
"""
    )


def test_other_losses_of_the_model_stay_each_replicas_own():
    on_mirrored(
        """
        import contextlib, keras, numpy as np, pytest, tf_normops
        from reference import normal
        from tf_normops import layers, losses

        x, ids = np.float32(normal((8, 2, 3), "float32")), np.arange(8) // 4 * 7

        # Keras's activity regularizer will not do: in 3.10 it is a sum over the replica's batch.
        class MeanPenalty(keras.layers.Layer):
            def call(self, points):
                self.add_loss(keras.ops.mean(keras.ops.cast(points, "float32") ** 2))
                return points

        def step(scope, loss, y=ids, policy="float32", eagerly=False):
            keras.mixed_precision.set_global_policy(policy)
            with scope:
                keras.utils.set_random_seed(0)
                inputs = keras.Input((2, 3))
                out = MeanPenalty()(keras.layers.Dense(4)(inputs))
                if loss is None:
                    out = layers.InfoNCE(0.5, across_replicas=True)(out[:, 0], out[:, 1])
                elif isinstance(loss, losses.ArcFaceLoss):
                    out = layers.ClassCenters(8)(out[:, 0])
                elif not isinstance(loss, losses.InfoNCELoss):
                    out = out[:, 0]
                model = keras.Model(inputs, out)
                model.compile(keras.optimizers.SGD(0.1), loss, run_eagerly=eagerly)
            history = model.fit(x, y, batch_size=8, shuffle=False, verbose=0).history
            return [*history["loss"], *model.get_weights()[0].ravel()]

        info_nce = losses.InfoNCELoss(0.5, across_replicas=True)
        for loss, options in [
            (None, {}),
            (None, {"eagerly": True}),
            (None, {"policy": "mixed_bfloat16"}),
            (info_nce, {}),  # each replica has one id throughout, and the whole batch has two
            (info_nce, {"y": ids * 0, "eagerly": True}),
            (losses.TripletHardLoss(across_replicas=True), {}),
            (losses.ArcFaceLoss(4.0), {}),
        ]:
            one = step(contextlib.nullcontext(), loss, **options)
            two = step(strategy.scope(), loss, **options)
            tolerance = 1e-2 if "policy" in options else 1e-5
            np.testing.assert_allclose(two, one, tolerance, tolerance, err_msg=f"{loss} {options}")

        # XLA cannot hand over to another replica, and a function that does so cannot be traced.
        @tf.function(jit_compile=True)
        def compiled(pairs):
            with tf.GradientTape() as tape:
                tape.watch(pairs)
                loss = losses.InfoNCELoss(symmetric=True, across_replicas=True)(tf.range(8), pairs)
            return tape.gradient(loss, pairs)

        with tf_normops.for_device("GPU"):
            whole = tf.function(lambda: strategy.run(compiled, (tf.constant(x),)))
            graph = whole.get_concrete_function().graph.as_graph_def()
        ops = {node.op for function in graph.library.function for node in function.node_def}
        assert {op for op in ops if op.startswith("Collective")} == {"CollectiveReduceV2"}
        """
    )


def test_batches_of_changing_size_and_several_strategies():
    on_mirrored(
        """
        import contextlib, keras, numpy as np
        from reference import normal
        from tf_normops import losses

        x, labels = np.float32(normal((22, 3), "float32")), np.arange(22) % 3
        data = tf.data.Dataset.from_tensor_slices((x, labels))

        def fit(scope, batch_size):
            keras.utils.set_random_seed(0)
            with scope:
                model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
                model.compile("sgd", losses.TripletHardLoss(across_replicas=True))
            model.fit(x, labels, batch_size, shuffle=False, verbose=0)
            return model.get_weights()[0]

        def two_losses(points, labels):
            # Their sums have one size, and nothing orders those of their gradients.
            sides = [points, tf.sin(points)]
            return sum(losses.triplet_hard_loss(labels, p, across_replicas=True) for p in sides)

        def step(points, labels):
            with tf.GradientTape() as tape:
                tape.watch(points)
                loss = tf.reduce_sum(tf.function(two_losses, autograph=False)(points, labels))
            replicas = tf.distribute.get_strategy().num_replicas_in_sync
            return loss / replicas + tf.reduce_sum((tape.gradient(loss, points) / replicas) ** 2)

        def traced_loop(strategy, batches):
            def add(total, batch):
                parts = strategy.experimental_local_results(strategy.run(step, batch))
                return total + tf.add_n(parts)

            return tf.function(lambda: batches.reduce(tf.constant(0.0), add), autograph=False)

        to_one_device = tf.distribute.ReductionToOneDevice()
        for batch_size, chosen in [(8, None), (12, None), (6, to_one_device)]:
            strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], chosen)
            alone = fit(contextlib.nullcontext(), batch_size)
            np.testing.assert_allclose(fit(strategy.scope(), batch_size), alone, 1e-5, 1e-6)

            batches = data.batch(batch_size)  # the last one is short
            loop = traced_loop(strategy, strategy.experimental_distribute_dataset(batches))
            expected = sum(step(*batch) for batch in batches)
            np.testing.assert_allclose([loop(), loop()], expected, 1e-5)
        """
    )


def test_nccl_is_used_only_where_the_strategy_uses_it():
    on_mirrored(
        """
        from tf_normops import losses

        def hints(chosen):
            strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], chosen)
            # As it is on GPUs.
            options = strategy.extended._collective_ops._options
            options.implementation = tf.distribute.experimental.CommunicationImplementation.NCCL
            loss = lambda: losses.triplet_hard_loss([0, 0, 1], tf.eye(3), across_replicas=True)
            graph = tf.function(lambda: strategy.run(loss)).get_concrete_function().graph
            sums = [op for op in graph.get_operations() if op.type == "CollectiveReduceV2"]
            return {op.get_attr("communication_hint") for op in sums}

        assert hints(None) == {b"nccl"}
        assert hints(tf.distribute.HierarchicalCopyAllReduce()) == {b"ring"}
        """
    )


def test_variables_batches_and_scopes_on_two_replicas(tmp_path):
    on_mirrored(
        f"""
        import keras, numpy as np, tf_normops
        from op_table import custom_ops
        from reference import normal
        from tf_normops import layers, losses

        x, labels = np.float32(normal((41, 2), "float32")), np.minimum(np.arange(41) // 10, 4)
        # The last class has one sample, and each replica gets one class.
        batches = tf_normops.class_balanced_batches(labels, 2, 4, full_batches=True).map(
            lambda rows: ((tf.gather(x, rows), tf.gather(labels, rows)), tf.gather(labels, rows))
        )
        with strategy.scope():
            inputs = [keras.Input((2,)), keras.Input((), dtype="int64")]
            scale, margin = keras.Variable(4.0), keras.Variable([0.2])
            scale.constraint = keras.constraints.NonNeg()
            embeddings = keras.layers.Dense(3)(inputs[0])
            head = layers.ArcFace(5, scale, margin, name="head")([embeddings, inputs[1]])
            model = keras.Model(inputs, embeddings + 0 * head[:, None])
            model.compile("sgd", losses.SupConLoss(keras.Variable(0.5), across_replicas=True))
        model.fit(batches, steps_per_epoch=12, verbose=0)
        seeded = tf_normops.class_balanced_batches(labels, 2, 4, seed=1, full_batches=True)
        shared = strategy.experimental_distribute_dataset(seeded.take(3))
        assert len({{str([part.values for part in shared]) for _ in range(3)}}) == 3
        model.save("{tmp_path}/model.keras")
        loaded = keras.saving.load_model("{tmp_path}/model.keras")
        head = loaded.get_layer("head")
        assert head.scale.numpy() == scale.numpy() != 4 and head.margin.numpy() == margin.numpy()
        assert isinstance(head.scale.constraint, keras.constraints.NonNeg)
        assert head.margin.constraint is None and loaded.loss.temperature == 0.5

        inner = tf.function(lambda x: losses.triplet_hard_loss([0, 0, 1], x))
        replica = lambda x: inner(tf_normops.l2_normalize(x))
        step = tf.function(lambda x: strategy.run(replica, (x,)))
        traced = lambda: custom_ops(step.get_concrete_function(tf.TensorSpec([3, 64])))
        assert ("Normops>MiningLossV2" in traced()) == tf_normops.build_info()["kernels"]
        with tf_normops.for_device("GPU"):
            assert traced() <= {{"Normops>L2Normalize"}}
        with tf_normops.portable():
            assert not traced()
        """
    )


@pytest.mark.dev
def test_the_triplet_example_takes_the_same_step_on_one_replica_and_on_two():
    on_mirrored(
        f"""
        import contextlib, sys
        import keras, numpy as np

        sys.path.append("{ROOT}/examples")
        import triplet_retrieval as example

        batch = next(iter(example.training_batches(*example.digits())))
        batches = tf.data.Dataset.from_tensors(batch)

        def change(scope):
            keras.utils.set_random_seed(0)
            with scope:
                model = example.make_embedder(64)
                model.compile("sgd", model.loss)  # Adam would hide a step that is twice as long
            before = model.get_weights()[0]
            model.fit(batches, steps_per_epoch=1, class_weight=example.CLASS_WEIGHT, verbose=0)
            return model.get_weights()[0] - before

        alone = change(contextlib.nullcontext())
        assert alone.any()
        np.testing.assert_allclose(change(strategy.scope()), alone, 0, 1e-3 * np.abs(alone).max())
        """
    )


def test_a_custom_loop_on_two_workers():
    on_two_workers(
        """
        import numpy as np
        from reference import normal
        from tf_normops import losses

        from tf_normops._runtime import devices, library

        # Each worker's CPU stands in for a GPU, and a trial must not run on the other's.
        class Trial:
            tried = []
            failure_on = tried.append

        build_info = library.build_info
        library.build_info = lambda: {"cuda_architectures": ["sm_90"]}
        for device in tf.config.list_logical_devices("CPU"):
            devices.problem_on(device._replace(device_type="GPU"), Trial)
        library.build_info = build_info
        own = f"/task:{strategy.cluster_resolver.task_id}/"
        assert len(tf.config.list_logical_devices("CPU")) == 2
        assert [own in name for name in Trial.tried] == [True]

        x, labels = tf.constant(normal((11, 3), "float32"), tf.float32), tf.range(11) % 3
        with strategy.scope():
            kernel = tf.Variable(tf.eye(3))

        def loss_and_gradient(function, rows, replicas):
            with tf.GradientTape() as tape:
                embeddings = tf.gather(x, rows) @ kernel
                loss = function(tf.gather(labels, rows), embeddings, across_replicas=True)
                share = tf.reduce_sum(loss) / replicas
            return share, tape.gradient(share, kernel)

        def info_nce(labels, points, **options):
            own = losses.info_nce_loss(points, tf.sin(points), 0.5, symmetric=True, **options)
            return own * tf.distribute.get_strategy().num_replicas_in_sync / 11

        for function in (losses.triplet_hard_loss, losses.triplet_semihard_loss, info_nce):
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


@pytest.mark.dev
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
with_weights = tf_normops.layers.CrossChannelNormalization()
with pytest.raises(TypeError, match="tf_normops.cross_channel_norm"):
    keras.layers.Lambda(lambda x: with_weights(x))(P)  # where only the call stack shows it
"""
    )


def test_a_classifier_with_normalisations_trains_as_with_the_layers_of_keras(tmp_path):
    on_mirrored(
        f"""
        import contextlib, keras, numpy as np, tf_normops
        from reference import normal
        from tf_normops import layers, losses

        x, labels = np.float32(normal((12, 3, 4), "float32")), np.arange(12) % 5

        def trained(module, scope=contextlib.nullcontext(), fuses=False, jit_compile=False):
            keras.utils.set_random_seed(0)
            with scope:
                stack = [module.LayerNormalization(), module.GroupNormalization(2)]
                stack += [module.RMSNormalization(), keras.layers.Flatten(), layers.ClassCenters(5)]
                model = keras.Sequential([keras.Input((3, 4)), *stack])
                model.compile("sgd", losses.ArcFaceLoss(4.0), jit_compile=jit_compile)
            assert not fuses or tf_normops.fuse(model) == 3
            model.fit(x, labels, 6, class_weight={{0: 3.0}}, shuffle=False, verbose=0)
            model.save("{tmp_path}/model.keras")
            return keras.saving.load_model("{tmp_path}/model.keras")(x)

        expected = trained(keras.layers)
        for found in (
            trained(layers, jit_compile=True),
            trained(layers, strategy.scope()),
            trained(keras.layers, strategy.scope(), fuses=True),
        ):
            np.testing.assert_allclose(found, expected, 0, 1e-5)
        """
    )
