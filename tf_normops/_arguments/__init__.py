"""Converts and checks what a caller gives, as far as it is known. The kernels check the rest.

Each function takes the name of the public function first, to begin its errors with.
"""

from tf_normops._arguments.broadcast import broadcast_except
from tf_normops._arguments.checks import Checks
from tf_normops._arguments.filters import Exclusions, exclusions, rows_as_tensor, where
from tf_normops._arguments.indices import comparable_ids, integer_array, integers
from tf_normops._arguments.options import (
    EPSILON_MODES,
    axes,
    axis,
    axis_or_tensor,
    axis_tensor,
    choice,
    constant,
    epsilon,
    epsilon_mode,
    epsilon_or_tensor,
    integer,
    is_variable,
)
from tf_normops._arguments.points import point_matrices, point_sets
from tf_normops._arguments.tensors import (
    float_pair,
    float_tensor,
    one_for_each,
    refuse_unless_dense,
    scalar,
    tensor,
)

__all__ = [
    "EPSILON_MODES",
    "Checks",
    "Exclusions",
    "axes",
    "axis",
    "axis_or_tensor",
    "axis_tensor",
    "broadcast_except",
    "choice",
    "comparable_ids",
    "constant",
    "epsilon",
    "epsilon_mode",
    "epsilon_or_tensor",
    "exclusions",
    "float_pair",
    "float_tensor",
    "integer",
    "integer_array",
    "integers",
    "is_variable",
    "one_for_each",
    "point_matrices",
    "point_sets",
    "refuse_unless_dense",
    "rows_as_tensor",
    "scalar",
    "tensor",
    "where",
]
