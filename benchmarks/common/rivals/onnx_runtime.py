"""ONNX Runtime. It has no backward pass, and on the CPU no bfloat16."""

from functools import partial

import numpy as np
import onnx.parser
import onnxruntime

from benchmarks.common.cases import CROSS_CHANNEL_NORM, L2_NORMALIZE, Case
from benchmarks.common.timing import THREADS, Runner

_TYPES = {"float16": "float16", "float32": "float", "float64": "double"}


def to_numpy(array: np.ndarray) -> np.ndarray:
    return array


def _bodies(case: Case) -> list[str]:
    def inverse_norm(op: str, epsilon: float) -> str:
        return f"""
            squares = ReduceSumSquare<axes = [{case.axis}]>(x)
            given = Constant<value_float = {epsilon:.12f}>()
            epsilon = CastLike(given, x)
            square = {op}(squares, epsilon)
            norm = Sqrt(square)
            inverse = Reciprocal(norm)
        """

    fused = f"LpNormalization<axis = {case.axis}>(x)"  # which has no epsilon
    if case.op == L2_NORMALIZE:
        return [inverse_norm("Max", 1e-12) + "out = Mul(x, inverse)", f"out = {fused}"]
    if case.op == CROSS_CHANNEL_NORM:
        units = [inverse_norm("Add", 1e-6) + "unit = Mul(x, inverse)", f"unit = {fused}"]
        return [f"{unit} out = Mul(unit, y)" for unit in units]
    return ["d = Sub(x, y) rows = Flatten(d) out = ReduceSumSquare<axes = [1]>(rows)"]


def formulations(case: Case, backward: bool) -> dict[str, list[Runner]]:
    if backward or case.dtype not in _TYPES:
        return {}
    inputs = [values.astype(case.dtype) for values, _ in case.arguments()[1:]]
    feed = dict(zip("xy", inputs, strict=False))
    if case.op == CROSS_CHANNEL_NORM:
        feed["y"] = feed["y"].reshape(case.scale_shape)
    kind = _TYPES[case.dtype]
    declared = ", ".join(f"{kind}{list(array.shape)} {name}" for name, array in feed.items())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3

    def runner(body: str) -> Runner:
        model = onnx.parser.parse_model(
            f'<ir_version: 8, opset_import: ["": 17]> op ({declared}) => ({kind}[] out) {{{body}}}'
        )
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return partial(session.run, None, feed)

    return {"ONNX Runtime": [runner(body) for body in _bodies(case)]}
