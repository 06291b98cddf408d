"""All that the package reads off the call stack, for where a framework has no hook.

A function that has been renamed would simply never be found there. So each one that is sought is a
`Caller`, and `python -m tf_normops` checks that the installed frameworks still have them all.
"""

import contextlib
import enum
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_normops._runtime.nested_layers import all_layers

_TRAINER = "keras.src.backend.tensorflow.trainer"
_ARCHIVE_PACKAGE = keras.export.ExportArchive.__module__.rpartition(".")[0] + "."


class Caller(enum.Enum):
    """A function of a framework: its module, its name, and the variables that are read of it."""

    EXPORT = "keras.src.models.model", "export", "format", "kwargs"
    LITERT_CONVERSION = "tensorflow.lite.python.lite", "convert", "self"
    SAVING_H5 = "keras.src.legacy.saving.legacy_h5_format", "save_model_to_hdf5"
    LOADING_A_MODEL = "keras.src.models.functional", "functional_from_config"
    LAYER = "keras.src.layers.layer", "__call__", "args", "kwargs"
    FIT = _TRAINER, "fit", "self", "sample_weight", "class_weight"
    EVALUATE = _TRAINER, "evaluate", "self", "sample_weight"
    TRAIN_ON_BATCH = _TRAINER, "train_on_batch", "self", "sample_weight", "class_weight"
    TEST_ON_BATCH = _TRAINER, "test_on_batch", "self", "sample_weight"
    TRAIN_STEP = _TRAINER, "train_step", "self", "sample_weight"
    TEST_STEP = _TRAINER, "test_step", "self", "sample_weight"
    # Keras 2 takes an object of Keras 3 for a plain function. It then drops sample weights, and
    # never trains the object's own weights.
    KERAS_2_LAYER = "tf_keras.src.engine.base_layer", "__call__"
    KERAS_2_LOSS = "tf_keras.src.losses", "__call__"

    def __init__(self, module: str, function: str, *variables: str) -> None:
        self.module = module
        self.function = function
        self.variables = variables

    def runs_in(self, frame: FrameType) -> bool:
        return frame.f_code.co_name == self.function and _module_of(frame) == self.module

    def is_missing(self) -> bool:
        """Whether its framework is installed, but has no such function with these variables."""
        if importlib.util.find_spec(self.module.partition(".")[0]) is None:
            return False
        try:
            loader: Any = importlib.import_module(self.module).__loader__
        except ImportError:
            return True
        return not any(
            code.co_name == self.function
            and {*code.co_varnames, *code.co_cellvars}.issuperset(self.variables)
            for code in _nested_code(loader.get_code(self.module))
        )


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_code(constant)


def _frames() -> Iterator[FrameType]:
    """Innermost first."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def called_from(caller: Caller) -> bool:
    return caller.module in sys.modules and any(map(caller.runs_in, _frames()))


class Exporter(NamedTuple):
    """Mostly a converter to ONNX, LiteRT or OpenVINO, none of which can run our kernels."""

    rounds_weights: bool = False  # to int8 or float16
    calibrates: bool = False  # so that the activations are in int8 too
    writes_saved_model: bool = False  # and so is no converter, but Keras's ExportArchive


def exporter() -> Exporter | None:
    """The one that has called this code, if any."""
    archive = None  # which a converter may have called in turn
    for frame in _frames():
        if _module_of(frame).startswith(_ARCHIVE_PACKAGE):
            archive = Exporter(writes_saved_model=True)
        if Caller.LITERT_CONVERSION.runs_in(frame):
            return _litert_exporter(vars(frame.f_locals["self"]))
        if _module_of(frame).partition(".")[0] in ("tf2onnx", "openvino"):
            return Exporter()
        # Keras traces the model before it calls the converter.
        if Caller.EXPORT.runs_in(frame) and frame.f_locals["format"] in ("onnx", "openvino"):
            return Exporter()
        if Caller.EXPORT.runs_in(frame) and frame.f_locals["format"] == "litert":
            return _litert_exporter(frame.f_locals["kwargs"])
    return archive


def _litert_exporter(options: Mapping[str, Any]) -> Exporter:
    optimizations = set(options.get("optimizations") or ())
    # Every other optimisation is a name for quantisation.
    rounds_weights = bool(optimizations - {tf.lite.Optimize.EXPERIMENTAL_SPARSITY})
    calibrates = bool(options.get("representative_dataset"))
    return Exporter(rounds_weights or calibrates, calibrates)


class KerasRun(NamedTuple):
    model: keras.Model
    has_weights: bool
    metrics: list[Any]  # as given to `compile`


_RUNS = [caller for caller in Caller if caller.module == _TRAINER]


def keras_run() -> KerasRun | None:
    """The call of Keras's own `fit`, `evaluate` or one of their steps that is under way, if any."""
    for frame in _frames():
        if any(run.runs_in(frame) for run in _RUNS):
            arguments = frame.f_locals
            model = arguments["self"]
            compiled = model._compile_metrics
            if compiled:
                metrics = [compiled._user_metrics, compiled._user_weighted_metrics]
            else:
                metrics = []
            weights = [arguments.get(name) for name in ("sample_weight", "class_weight")]
            has_weights = any(weight is not None for weight in weights)
            return KerasRun(model, has_weights, keras.tree.flatten(metrics))
    return None


def enclosing_layers_inputs() -> Iterator[tf.Tensor]:
    """The inputs of each layer and model that is being called, after Keras has cast them."""
    for frame in filter(Caller.LAYER.runs_in, _frames()):
        inputs = keras.tree.flatten([frame.f_locals["args"], frame.f_locals["kwargs"]])
        yield from (item for item in inputs if isinstance(item, tf.Tensor))


@contextlib.contextmanager
def keeping_added_losses() -> Iterator[None]:
    """Afterwards, the Keras layers that this thread's callers name have the losses they had.

    It is for a replica without collectives, such as an eager one, which must let the others run
    before it can have their sum. It depends on the name of no function.
    """
    named = [
        value
        for frame in _frames()
        for value in [*frame.f_locals.values(), *frame.f_globals.values()]
        if issubclass(type(value), keras.Layer)
    ]
    kept = [(layer, list(layer._losses)) for root in named for layer in all_layers(root)]
    yield
    for layer, losses in kept:
        layer._losses[:] = losses
