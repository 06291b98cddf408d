"""The columns of the keys that a search reads. `Columns` is their one list."""

import typing
from typing import Annotated, Literal, NamedTuple

import tensorflow as tf

from tf_normops._tensors import COMPUTE_DTYPES
from tf_normops._types import Column


class Form(NamedTuple):
    """What a column holds.

    Attributes:
        axes: The names of its sizes. Only "length" is the same in every table of an index.
        dtype: Or "keys" for that of the keys, or "compute" for their compute type.
        reader: Which searches read it.
    """

    axes: tuple[str, ...]
    dtype: tf.DType | Literal["keys", "compute"]
    reader: Literal["all", "kernel", "stock form", "where"] = "all"

    def dtype_beside(self, keys: tf.DType) -> tf.DType:
        if isinstance(self.dtype, tf.DType):
            return self.dtype
        return keys if self.dtype == "keys" else COMPUTE_DTYPES[keys]


class Columns(NamedTuple):
    """Keys, and what is known of each. Only the first `used` rows are searched."""

    keys: Annotated[Column, Form(("rows", "length"), "keys")]
    ids: Annotated[Column, Form(("rows",), tf.int64)] = None
    attributes: Annotated[Column, Form(("rows", "attributes"), tf.int64, "where")] = None
    # Of key_squares.
    squares: Annotated[Column, Form(("rows",), "compute", "stock form")] = None
    # Of encode_keys. They and the sketches are about the centre.
    codes: Annotated[Column, Form(("rows", "code bytes"), tf.uint8, "kernel")] = None
    centre: Annotated[Column, Form(("length",), "compute", "kernel")] = None
    # The sketches use the first `sketch_width` axes, and lie in panels.
    axes: Annotated[Column, Form(("length", "axes"), tf.float32, "kernel")] = None
    sketch_width: Annotated[Column, Form((), tf.int64, "kernel")] = None
    sketches: Annotated[Column, Form(("sketch bytes",), tf.uint8, "kernel")] = None
    used: Annotated[Column, Form((), tf.int64)] = None
    # False for a row without a key.
    valid: Annotated[Column, Form(("rows",), tf.bool)] = None

    def read_by(self, *readers: str) -> "Columns":
        """Without the others, so that an export holds only what its search reads."""
        unread = [name for name, form in FORMS.items() if form.reader not in ("all", *readers)]
        return self._replace(**dict.fromkeys(unread))


FORMS: dict[str, Form] = {
    name: hint.__metadata__[0]
    for name, hint in typing.get_type_hints(Columns, include_extras=True).items()
}
