"""Converts and checks what a caller gives, as far as it is known. The kernels check the rest.

Each function takes the name of the public function first, to begin its errors with.
"""

from tf_normops._arguments.broadcast import broadcast_except
from tf_normops._arguments.checks import Checks
from tf_normops._arguments.containers import unpacked
from tf_normops._arguments.filters import (
    ANY,
    Exclusions,
    exclusions,
    id_lists,
    require_known_where,
    where,
    where_tensor,
)
from tf_normops._arguments.indices import checked_item, comparable_ids, integer_array, integers
from tf_normops._arguments.options import (
    EPSILON_MODES,
    activation,
    axes,
    axis,
    axis_or_tensor,
    axis_tensor,
    channel_axis,
    choice,
    constant,
    epsilon,
    epsilon_mode,
    epsilon_or_tensor,
    groups,
    integer,
    is_variable,
    some_axes,
)
from tf_normops._arguments.points import point_matrices, point_sets
from tf_normops._arguments.tensors import (
    float_pair,
    float_tensor,
    one_for_each,
    real_tensor,
    refuse_unless_dense,
    refuse_unless_ordered,
    scalar,
    tensor,
)
from tf_normops._arguments.weights import in_compute_type_of, moments, weight

__all__ = [
    "ANY",
    "EPSILON_MODES",
    "Checks",
    "Exclusions",
    "activation",
    "axes",
    "axis",
    "axis_or_tensor",
    "axis_tensor",
    "broadcast_except",
    "channel_axis",
    "checked_item",
    "choice",
    "comparable_ids",
    "constant",
    "epsilon",
    "epsilon_mode",
    "epsilon_or_tensor",
    "exclusions",
    "float_pair",
    "float_tensor",
    "groups",
    "id_lists",
    "in_compute_type_of",
    "integer",
    "integer_array",
    "integers",
    "is_variable",
    "moments",
    "one_for_each",
    "point_matrices",
    "point_sets",
    "real_tensor",
    "refuse_unless_dense",
    "refuse_unless_ordered",
    "require_known_where",
    "scalar",
    "some_axes",
    "tensor",
    "unpacked",
    "weight",
    "where",
    "where_tensor",
]
