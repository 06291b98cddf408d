"""Each function that is sought on the call stack is found there, in the installed frameworks."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_normops import _self_check
from tf_normops._runtime import call_stack
from tf_normops._runtime.call_stack import Caller, Exporter, called_from

X = np.ones((2, 3), np.float32)
DEFAULT = [tf.lite.Optimize.DEFAULT]


class Seen(BaseException):
    """It carries what a reader has seen, and ends the work. No framework catches it."""


def seen_by(reader, run):
    """`run` is given a model, whose layer calls `reader` when it is called, saved or loaded."""
    is_armed = False

    def look():
        if is_armed:
            raise Seen(reader())

    @keras.saving.register_keras_serializable("tests")
    class Probe(keras.layers.Dense):
        @tf.autograph.experimental.do_not_convert
        def call(self, inputs):
            look()
            return super().call(inputs)

        @property
        def weights(self):
            look()
            return super().weights

        def build(self, input_shape):
            look()
            super().build(input_shape)

    inputs = keras.Input((3,))
    model = keras.Model(inputs, Probe(3)(inputs))
    model.compile("sgd", "mse", metrics=["mae"])
    model(X)
    is_armed = True
    with pytest.raises(Seen) as seen:
        run(model)
    return seen.value.args[0]


def converted(model, **options):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    vars(converter).update(options)
    return converter.convert()


def by_tf2onnx(model):
    import tf2onnx

    tf2onnx.convert.from_function(tf.function(lambda x: model(x)), [tf.TensorSpec([1, 3])])


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda model: model(X), None),
        (lambda model: model.export("unwritten"), Exporter(writes_saved_model=True)),
        (converted, Exporter()),
        (lambda model: converted(model, optimizations=DEFAULT), Exporter(rounds_weights=True)),
        (
            lambda model: converted(model, optimizations=DEFAULT, representative_dataset=list),
            Exporter(rounds_weights=True, calibrates=True),
        ),
        pytest.param(by_tf2onnx, Exporter(), marks=pytest.mark.dev),
        pytest.param(lambda m: m.export("m.onnx", "onnx"), Exporter(), marks=pytest.mark.dev),
        pytest.param(
            lambda model: model.export("m.tflite", "litert", optimizations=DEFAULT),
            Exporter(rounds_weights=True),
            marks=pytest.mark.dev,
        ),
    ],
)
def test_the_exporter(run, expected):
    assert seen_by(call_stack.exporter, run) == expected


def test_the_exporter_is_known_before_keras_imports_its_converter(monkeypatch):
    """This needs no converter, and so runs on every Keras."""
    monkeypatch.setattr("keras.src.export.export_onnx", lambda model, *_, **__: model(X))
    assert seen_by(call_stack.exporter, lambda m: m.export("m.onnx", "onnx")) == Exporter()


@pytest.mark.parametrize(
    ("caller", "run"),
    [
        (Caller.SAVING_H5, lambda model: model.save("model.h5")),
        (Caller.LOADING_A_MODEL, lambda model: keras.Model.from_config(model.get_config())),
    ],
)
def test_saving_and_loading(caller, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert seen_by(lambda: called_from(caller), run)
    assert not seen_by(lambda: called_from(caller), lambda model: model(X))


@pytest.mark.parametrize(
    ("caller", "run"),
    [
        (Caller.FIT, lambda model: model.fit(X, X, sample_weight=X[:, 0], verbose=0)),
        (Caller.EVALUATE, lambda model: model.evaluate(X, X, sample_weight=X[:, 0], verbose=0)),
        (Caller.TRAIN_ON_BATCH, lambda model: model.train_on_batch(X, X, X[:, 0])),
        (Caller.TEST_ON_BATCH, lambda model: model.test_on_batch(X, X, X[:, 0])),
        (Caller.TRAIN_STEP, lambda model: model.train_step((X, X, X[:, 0]))),
        (Caller.TEST_STEP, lambda model: model.test_step((X, X, X[:, 0]))),
    ],
    ids=lambda item: getattr(item, "name", ""),
)
def test_each_run_of_keras(caller, run, monkeypatch):
    monkeypatch.setattr(call_stack, "_RUNS", [caller])  # since one run contains another
    found = seen_by(call_stack.keras_run, run)
    assert found.has_weights and "mae" in found.metrics


def test_the_inputs_of_enclosing_layers():
    x = tf.constant(X * 7)
    inputs = seen_by(lambda: [*call_stack.enclosing_layers_inputs()], lambda model: model(x))
    np.testing.assert_array_equal(inputs, [x, x])  # the layer's, and the model's


def test_added_losses_are_kept():
    layer = keras.layers.ActivityRegularization(l1=1.0)
    layer(X)
    expected = layer.losses
    with call_stack.keeping_added_losses():
        layer(X * 2)
    assert layer.losses == expected != []


def test_the_self_check_finds_every_caller():
    assert _self_check._check_callers()


@pytest.mark.parametrize(
    ("field", "value"), [("function", "renamed"), ("module", "keras.gone"), ("variables", ["gone"])]
)
def test_the_self_check_notices_a_change(field, value, monkeypatch, capsys):
    monkeypatch.setattr(Caller.FIT, field, value)
    assert not _self_check._check_callers()
    assert "FAILED (changed or gone: keras." in capsys.readouterr().out
