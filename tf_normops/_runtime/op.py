"""The record that describes an op, and all that follows from it."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_normops._runtime import batching, devices, library
from tf_normops._runtime.eager import eager_float_spec
from tf_normops._runtime.gradients import is_taped, set_flag
from tf_normops._runtime.trials import Trial
from tf_normops._tensors import pull_back
from tf_normops._types import Gradients, Tensors

OPS: dict[str, "Op"] = {}

Attrs = dict[str, Any]
# From an op's inputs, and its attributes as keywords, to its outputs.
Kernel = Callable[..., Tensors]


@dataclass(frozen=True)
class Op:
    """A registered op. Making the record gives TensorFlow its gradient and its batching rule.

    Attributes:
        name: The registered name, after "Normops>".
        attrs: The attributes that the stock form takes as keywords.
        stock: The op in stock TensorFlow ops, from its inputs to a list of its outputs. It also
            takes the keyword `target`. It serves for export, for higher derivatives, and wherever
            the kernel cannot run.
        gradient: As for `tf.RegisterGradient`. By default, that of the stock form.
        batched_inputs: How the kernel takes a batch axis. By default the stock form is batched.
        batched_rows: How it takes the rows of all examples as one matrix instead.
        float_attrs: Those of `attrs` that are floats. The op takes them as text, since TensorFlow
            would round a float attribute to 32 bits.
        gpu_trial: For an op that has a CUDA kernel, the shapes of inputs and the attributes to try
            that with. An op without one runs by its stock form on a GPU.
        saved_outputs: So many last outputs only carry work from the kernel to its gradient op. The
            stock form leaves them out, and they have no derivative.
        saves_gradients: Whether those are the gradients themselves. The op then has an attribute of
            this name, which is set only where a gradient is taken: eagerly if a tape records the
            call, and in a graph once the gradient is built. Its gradient op must work without them.
        call_kernel: For an op whose kernel needs more than its callers give. It gets the kernel,
            and then all that the stock form gets but the target. It may fill in the inputs that are
            None, or call the kernel on parts of the work.
        kernel_takes: From the inputs and the attributes, whether the kernel can do this call. By
            default it can do all.
    """

    name: str
    attrs: tuple[str, ...]
    stock: Callable[..., Tensors]
    gradient: Callable[..., Any] | None = None
    batched_inputs: batching.Rule | None = None
    float_attrs: tuple[str, ...] = ()
    gpu_trial: tuple[list[tuple[int, ...]], Attrs] | None = None
    saved_outputs: int = 0
    saves_gradients: bool = False
    call_kernel: Callable[..., Tensors] | None = None
    kernel_takes: Callable[..., bool] | None = None
    batched_rows: batching.Rule | None = None

    def __post_init__(self) -> None:
        OPS[self._type] = self
        tf.RegisterGradient(self._type)(self._differentiate)
        batching.register(self._type, self.batched_inputs, self.batched_rows, self.stock_form_of)

    @property
    def _type(self) -> str:
        return f"Normops>{self.name}"

    def _differentiate(self, op: tf.Operation, *gradients: tf.Tensor) -> Any:
        if self.saves_gradients:
            set_flag(op, self._type, "saves_gradients")
        return (self.gradient or self._stock_gradient)(op, *gradients)

    def __call__(
        self,
        *inputs: tf.Tensor | None,
        name: str | None = None,
        options: Attrs | None = None,
        **attrs: Any,
    ) -> Tensors:
        """The outputs, from the kernel if it can run and every attribute is a constant.

        `options` holds keywords for the stock form and `call_kernel` that are no attributes.
        """
        if not self.runs_by_kernel(inputs, attrs):
            with tf.name_scope(name or self._raw_name.removeprefix("normops_")):
                return self.stock_form(*inputs, **attrs, **(options or {}))
        if self.call_kernel is None:
            return self._kernel(*inputs, name=name, **attrs)
        kernel = functools.partial(self._kernel, name=name)
        return self.call_kernel(kernel, *inputs, **attrs, **(options or {}))

    def stock_form(self, *inputs: tf.Tensor | None, **keywords: Any) -> Tensors:
        return self.stock(*inputs, **keywords | {"target": devices.current_target()})

    def runs_by_kernel(self, inputs: Sequence[tf.Tensor | None], attrs: Attrs) -> bool:
        # For anything but a tensor, tf.is_tensor takes as long as a small op.
        has_tensor_attrs = any(isinstance(value, tf.Tensor) for value in attrs.values())
        if has_tensor_attrs or not self.kernel_can_run():
            return False
        return self.kernel_takes is None or self.kernel_takes(*inputs, **attrs)

    def _kernel(self, *inputs: tf.Tensor, **attrs: Any) -> Tensors:
        as_text = {name: repr(attrs[name]) for name in self.float_attrs}
        if self.saves_gradients:
            attrs["saves_gradients"] = is_taped(inputs)
        outputs: Tensors = tf.nest.flatten(self.raw(*inputs, **attrs | as_text))
        return outputs[: len(outputs) - self.saved_outputs]

    def kernel_can_run(self) -> bool:
        return devices.kernel_can_run(self.trial)

    def eager_floats(self, value: object) -> tuple[tf.DType, tuple[int, ...]] | None:
        """The dtype and shape of a float tensor that the kernel would run on at once, or None."""
        spec = eager_float_spec(value)
        if spec and self.kernel_can_run():
            return spec
        return None

    @functools.cached_property
    def trial(self) -> Trial | None:
        if self.gpu_trial is None:
            return None
        shapes, attrs = self.gpu_trial
        kernel = functools.partial(self._kernel, **attrs)
        stock = functools.partial(self.stock_form, **attrs)
        return Trial(self.name, shapes, kernel, stock)

    @property
    def raw(self) -> Any:
        """The function that TensorFlow has generated for the op."""
        return getattr(library.ops, self._raw_name)

    @functools.cached_property
    def _raw_name(self) -> str:
        return "normops_" + re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", self.name).lower()

    def attrs_of(self, op: tf.Operation) -> Attrs:
        """The attributes of a node, as the record's caller gives them."""
        stored = {name: op.get_attr(name) for name in self.attrs}
        texts = {name: value.decode() for name, value in stored.items() if isinstance(value, bytes)}
        floats = {name: float(texts[name]) for name in self.float_attrs}
        return stored | texts | floats

    def stock_form_of(self, op: tf.Operation) -> Callable[..., Tensors]:
        return functools.partial(self.stock_form, **self.attrs_of(op))

    def _stock_gradient(self, op: tf.Operation, *gradients: tf.Tensor) -> Gradients:
        return pull_back(self.stock_form_of(op), op.inputs, gradients)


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
        function = functools.partial(forward.stock_form, **attrs)
        found = pull_back(function, tensors[:inputs], tensors[inputs:])
        gradients = [gradient for gradient in found if gradient is not None]
        return [gradient for i, gradient in enumerate(gradients) if not counts or keep[i]]

    name = f"{forward.name.removesuffix('V2')}Grad"
    attrs = (*forward.attrs, *counts)
    return Op(name, attrs, stock, None, batched_inputs, forward.float_attrs)


def optional_gradients(outputs: list[list[tf.Tensor]]) -> Gradients:
    """Of a gradient op that gives each as a list of no or one tensor."""
    return [found[0] if found else None for found in outputs]
