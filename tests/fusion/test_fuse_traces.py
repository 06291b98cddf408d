"""That fuse takes effect on a model that has been traced, and says so where it does nothing."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from op_table import custom_ops
from test_fuse import Block, OwnCall

import tf_normops
from tf_normops import fuse

X = np.ones((8, 4), np.float32)


def model_of_a_norm():
    return keras.Sequential([keras.Input((4,)), keras.layers.LayerNormalization()])


@pytest.fixture
def traces_ours(monkeypatch):
    """Whether a function makes a new trace with our op in it. That holds without kernels too."""
    traced = []

    def spy(x, *arguments):
        traced.append(not tf.executing_eagerly())
        return tf_normops.layer_norm(x, *arguments)

    monkeypatch.setattr("tf_normops._fusion.kinds.layer_norm", spy)

    def ask(function):
        traced.clear()
        function()
        return any(traced)

    return ask


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_model_is_traced_again_even_if_its_part_was_fused_before(jit_compile, traces_ours):
    inner = model_of_a_norm()
    outer = keras.Sequential([keras.Input((4,)), inner])
    outer.compile("sgd", "mse", jit_compile=jit_compile)
    runs = [
        lambda: outer.fit(X, X, verbose=0),
        lambda: outer.evaluate(X, X, verbose=0),
        lambda: outer.predict(X, verbose=0),
    ]
    assert not any(map(traces_ours, runs))
    assert (fuse(inner), fuse(outer)) == (1, 0)
    assert all(map(traces_ours, runs))


def test_functions_that_a_model_keeps_are_traced_again(traces_ours):
    class Generator(keras.Model):
        def __init__(self):
            super().__init__()
            self.backbone = model_of_a_norm()
            # As keras-hub does.
            self.generate_function = tf.function(lambda x: self.backbone(x), jit_compile=True)

        @tf.function
        def call(self, x):
            return self.backbone(x)

    model = Generator()
    runs = [lambda: model.generate_function(X), lambda: model(X)]
    assert not any(map(traces_ours, runs))
    assert fuse(model) == 1
    assert all(map(traces_ours, runs))
    assert model.generate_function.experimental_get_compiler_ir(X)("hlo")


def test_from_a_callback_the_run_goes_on_fused(traces_ours):
    model = model_of_a_norm()
    model.compile("sgd", "mse")
    fusing = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: fuse(model))
    assert traces_ours(lambda: model.fit(X, X, 2, 1, 0, [fusing], validation_data=(X, X)))
    assert model.optimizer.iterations == 4


def test_beside_a_prediction_in_another_thread():
    model = model_of_a_norm()
    turns = threading.Barrier(2, timeout=60)

    class Pause(keras.callbacks.Callback):
        def on_predict_batch_end(self, batch, logs=None):
            if batch == 0:
                turns.wait(), turns.wait()

    with ThreadPoolExecutor(1) as pool:
        predicting = pool.submit(model.predict, X, 2, 0, None, [Pause()])
        turns.wait()
        assert fuse(model) == 1
        turns.wait()
        np.testing.assert_allclose(predicting.result(), 0 * X, 0, 1e-5)


@pytest.mark.kernels
def test_a_function_of_the_users_own_keeps_its_trace():
    model = model_of_a_norm()
    own = tf.function(lambda x: model(x))
    own(X)
    fuse(model)
    assert not custom_ops(own.get_concrete_function(X))


@pytest.mark.filterwarnings("ignore:You passed `rms_scaling")
def test_the_report(capsys):
    class PixelNorm(keras.layers.Identity):
        pass

    before = keras.layers.LayerNormalization()
    fuse(before)
    stack = [
        *(keras.layers.LayerNormalization(rms_scaling=scaling) for scaling in (False, True, False)),
        before,
        keras.layers.RMSNormalization(axis=1),
        keras.layers.RMSNormalization(epsilon=None),
        OwnCall(),
        PixelNorm(),
        tf_normops.layers.L2Normalization(),
        keras.layers.Dense(4),
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert fuse(keras.Sequential([keras.Input((4, 4)), *stack]), verbose=True) == 2
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == (
        "LayerNormalization: 2 changed; 1 left, since rms_scaling=True is neither a layer nor an "
        "RMS normalisation; 1 fused already"
    )
    assert lines[1].startswith(
        "RMSNormalization: 0 changed; 1 left, since its result differs from ours; 1 left, since "
        "ours raises TypeError (rms_norm: epsilon"
    )
    assert lines[2:] == [
        "OwnCall: 0 changed; 1 left, since it has its own call",
        "PixelNorm: 0 changed; 1 left, since fuse does not know this class",
        "L2Normalization: 0 changed; 1 left, since it runs by our ops as it is",
    ]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (Block, "Block: 0 changed; 1 left, since it is not built yet"),
        (lambda: keras.layers.Dense(1), "no normalisation layer that fuse knows"),
        (OwnCall, "it has its own call"),
    ],
)
def test_a_warning_says_why_no_layer_is_fused(make, reason, capsys):
    with pytest.warns(match=f"no layer of the model is fused.\n.*{reason}") as caught:
        assert fuse(make()) == 0
    assert caught[0].filename == __file__ and not capsys.readouterr().out


def test_fusing_twice_gives_no_warning():
    model = model_of_a_norm()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (fuse(model), fuse(model)) == (1, 0)
