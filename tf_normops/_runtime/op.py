"""The record that describes an op, and all that follows from it."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_normops._runtime import batching, interrupts, library
from tf_normops._runtime.devices import kernel_can_run

Tensors = Sequence[tf.Tensor]
Gradients = list[tf.Tensor | None]

OPS: dict[str, "Op"] = {}


@dataclass(frozen=True)
class Op:
    """A registered op. Making the record gives TensorFlow its gradient and its batching rule.

    Attributes:
        name: The registered name, after "Normops>".
        attrs: The attributes that the stock form takes as keywords.
        stock: The op in stock TensorFlow ops, from its inputs to a list of its outputs. It serves
            for export, for higher derivatives, and wherever the kernel cannot run.
        gradient: As for `tf.RegisterGradient`. By default, that of the stock form.
        batched_inputs: How the kernel takes a batch axis. By default the stock form is batched.
        devices: The kinds of device that have the kernel.
        saved_outputs: So many last outputs only carry work from the kernel to its gradient op. The
            stock form leaves them out, and they have no derivative.
    """

    name: str
    attrs: tuple[str, ...]
    stock: Callable[..., Tensors]
    gradient: Callable[..., Any] | None = None
    batched_inputs: batching.Rule | None = None
    devices: tuple[str, ...] = ("CPU", "GPU")
    saved_outputs: int = 0

    def __post_init__(self) -> None:
        op_type = f"Normops>{self.name}"
        OPS[op_type] = self
        tf.RegisterGradient(op_type)(self.gradient or self._stock_gradient)
        batching.register(op_type, self.batched_inputs, self.stock_form_of)

    def __call__(self, *inputs: tf.Tensor, name: str | None = None, **attrs: Any) -> Tensors:
        """The outputs, from the kernel if it can run and every attribute is a constant."""
        if any(map(tf.is_tensor, attrs.values())) or not kernel_can_run(self.devices):
            with tf.name_scope(name or self._raw_name.removeprefix("normops_")):
                return self.stock(*inputs, **attrs)
        # A float attribute would be rounded to 32 bits, so the ops take theirs as text.
        attrs = {
            key: repr(value) if type(value) is float else value for key, value in attrs.items()
        }
        try:
            outputs: Tensors = tf.nest.flatten(self.raw(*inputs, name=name, **attrs))
        except RuntimeError:
            interrupts.let_one_strike()
            raise
        return outputs[: len(outputs) - self.saved_outputs]

    @property
    def raw(self) -> Any:
        """The function that TensorFlow has generated for the op."""
        return getattr(library.ops, self._raw_name)

    @functools.cached_property
    def _raw_name(self) -> str:
        return "normops_" + re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", self.name).lower()

    def stock_form_of(self, op: tf.Operation) -> Callable[..., Tensors]:
        return functools.partial(self.stock, **{name: attr(op, name) for name in self.attrs})

    def _stock_gradient(self, op: tf.Operation, *gradients: tf.Tensor) -> Gradients:
        return pull_back(self.stock_form_of(op), op.inputs, gradients)


def attr(op: tf.Operation, name: str) -> Any:
    """An attribute as a record's caller gives it."""
    value = op.get_attr(name)
    value = value.decode() if isinstance(value, bytes) else value
    return float(value) if name == "epsilon" else value


def gradient_op(
    forward: Op,
    inputs: int,
    counts: tuple[str, ...] = (),
    batched_inputs: batching.Rule | None = None,
) -> Op:
    """The record of the op named after `forward` and "Grad". No formula is written twice.

    It takes the forward op's `inputs` inputs, then its outputs' gradients, and then anything that
    only the kernel needs. It gives the gradient of each float input, or, if it has the attributes
    `counts`, of those whose count is 1.
    """

    def stock(*tensors: tf.Tensor, **attrs: Any) -> Tensors:
        keep = [attrs.pop(count) for count in counts]
        function = functools.partial(forward.stock, **attrs)
        found = pull_back(function, tensors[:inputs], tensors[inputs:])
        gradients = [gradient for gradient in found if gradient is not None]
        return [gradient for i, gradient in enumerate(gradients) if not counts or keep[i]]

    name, attrs = f"{forward.name}Grad", (*forward.attrs, *counts)
    return Op(name, attrs, stock, batched_inputs=batched_inputs, devices=forward.devices)


def pull_back(function: Callable[..., Tensors], inputs: Tensors, upstream: Tensors) -> Gradients:
    """The gradients of the float inputs, and None for the others."""
    # The copies keep apart two inputs that are the same tensor.
    inputs = [tf.identity(tensor) for tensor in inputs]
    floats = [tensor for tensor in inputs if tensor.dtype.is_floating]
    with tf.GradientTape() as tape:
        tape.watch(floats)
        outputs = list(function(*inputs))
    upstream = [tf.convert_to_tensor(gradient) for gradient in upstream[: len(outputs)]]
    found = iter(tape.gradient(outputs, floats, upstream, unconnected_gradients="zero"))
    return [next(found) if tensor.dtype.is_floating else None for tensor in inputs]


def optional_gradients(outputs: list[list[tf.Tensor]]) -> Gradients:
    """Of a gradient op that gives each as a list of no or one tensor."""
    return [found[0] if found else None for found in outputs]
