"""A back end through the C interface of backend_api.h. It needs NumPy alone."""

import ctypes
from ctypes import c_bool, c_char_p, c_double, c_int, c_int32, c_int64, c_size_t, c_void_p

import numpy as np
from reference import DTYPES, METRICS, MODES, stored


def _structure(name, base, **members):
    """The mirror of a C++ struct. A member is a type, or its C++ spelling and a type."""
    members = {key: v if isinstance(v, tuple) else (key, v) for key, v in (base | members).items()}
    fields = [(key, kind) for key, (_, kind) in members.items()]
    spellings = {key: spelling for key, (spelling, _) in members.items()}
    return type(name, (ctypes.Structure,), {"_fields_": fields, "spellings": spellings})


def _all(kind, names):
    return dict.fromkeys(names.split(), kind)


_EXTENTS = {"dtype": c_int32} | {n: (f"extents.{n}", c_int64) for n in ("outer", "axis", "inner")}
_NORMALIZATION = {
    **_EXTENTS,
    **{"epsilon": ("epsilon.value", c_double), "mode": ("epsilon.mode", c_int32)},
    **{"x": c_void_p, "scale": c_void_p, "shared_scale": c_bool},
}
_STANDARDIZATION = {**_EXTENTS, "epsilon": c_double, **_all(c_void_p, "x scale")}
_STANDARDIZE = _STANDARDIZATION | _all(c_void_p, "offset y")
_STANDARDIZE_GRAD = _STANDARDIZATION | _all(c_void_p, "dy dx dscale doffset")
_ACTIVATED = _STANDARDIZE | {"activation": c_int32}
_ACTIVATED_GRAD = _STANDARDIZE_GRAD | {"offset": c_void_p, "activation": c_int32}
_MOMENTS = _all(c_void_p, "mean variance measured")
_GROUPS = _all(c_int64, "samples groups")
_COSINE = {**_EXTENTS, "epsilon": c_double, **_all(c_void_p, "x y")}
_ROWS = _all(c_int32, "dtype out_dtype") | _all(c_int64, "rows length")
_ROWS |= {"broadcast": c_int32, **_all(c_void_p, "x y")}
_POINTS = _all(c_int32, "dtype metric") | _all(c_int64, "batch x_rows y_rows length")
_POINTS |= _all(c_void_p, "x y")
_NEIGHBORS = {
    **_POINTS,
    "k": c_int64,
    "exclude_self": c_bool,
    **_all(c_void_p, "distances indices"),
}
_AXES = {
    "axes": ("axes.matrix", c_void_p),
    "axes_columns": ("axes.columns", c_int64),
    "axes_width": ("axes.width", c_int64),
}
_SEARCH = {**_NEIGHBORS, "by_product": c_bool, **_all(c_void_p, "ids codes centre sketches")}
_SEARCH |= _AXES | {"distinct_ids": c_bool, "valid": c_void_p}
_SEARCH |= _all(c_int64, "excluded_rows excluded_per_query") | {"excluded": c_void_p}
_SEARCH |= {"ragged_count": c_int64, **_all(c_void_p, "ragged spans")}
_SEARCH |= _all(c_int64, "attribute_count where_rows") | _all(c_void_p, "attributes where")
_MINING = _all(c_int32, "dtype metric rule") | _all(c_int64, "rows length")
_MINING |= _all(c_void_p, "x labels weights margin")
_SOFTMAX = {"dtype": c_int32, **_all(c_int64, "x_rows y_rows length")}
_SOFTMAX |= _all(c_void_p, "x y bias x_ids y_ids")
_LOGSUMEXP = _SOFTMAX | {"row_mask": c_void_p}
_CROSS_ENTROPY = _SOFTMAX | {"normalize": c_bool} | _all(c_void_p, "scale labels offsets weights")
CROSS_ENTROPY_GRADIENTS = "dx", "dy", "dscale", "dbias", "doffsets", "dweights"


def _gradients(member):
    return {f"{member}_{name}": (f"{member}.{name}", c_void_p) for name in CROSS_ENTROPY_GRADIENTS}


# test_binding.py holds these to the headers of cc/core.
ARGS = {
    "normalize": _structure("NormalizeArgs", _NORMALIZATION | _all(c_void_p, "y norm")),
    "normalize_grad": _structure(
        "NormalizeGradArgs", _NORMALIZATION | _all(c_void_p, "dy dnorm dx dscale")
    ),
    "layer_norm": _structure("LayerNormArgs", _STANDARDIZE),
    "layer_norm_grad": _structure("LayerNormGradArgs", _STANDARDIZE_GRAD),
    "rms_norm": _structure("RmsNormArgs", _STANDARDIZE),
    "rms_norm_grad": _structure("RmsNormGradArgs", _STANDARDIZE_GRAD),
    "group_norm": _structure("GroupNormArgs", _ACTIVATED | _GROUPS),
    "group_norm_grad": _structure("GroupNormGradArgs", _ACTIVATED_GRAD | _GROUPS),
    "batch_moments": _structure("BatchMomentsArgs", _STANDARDIZATION | _MOMENTS),
    "batch_norm": _structure("BatchNormArgs", _ACTIVATED | _MOMENTS),
    "batch_norm_grad": _structure(
        "BatchNormGradArgs", _ACTIVATED_GRAD | _MOMENTS | _all(c_void_p, "dmean dvariance")
    ),
    "distance": _structure("DistanceArgs", _ROWS | _all(c_void_p, "out difference"), root=c_bool),
    "distance_grad": _structure(
        "DistanceGradArgs", _ROWS | _all(c_void_p, "dout ddifference dx dy")
    ),
    "cosine": _structure("CosineArgs", _COSINE, out=c_void_p),
    "cosine_grad": _structure("CosineGradArgs", _COSINE | _all(c_void_p, "dout dx dy")),
    "pairwise": _structure("PairwiseArgs", _POINTS, out=c_void_p),
    "pull": _structure("PullArgs", _POINTS | _all(c_void_p, "weights out")),
    "neighbors": _structure("NeighborArgs", _NEIGHBORS),
    "logsumexp": _structure(
        "LogSumExpArgs",
        _LOGSUMEXP | _all(c_void_p, "rows columns products row_errors column_errors"),
    ),
    "logsumexp_grad": _structure(
        "LogSumExpGradArgs",
        _LOGSUMEXP | _all(c_void_p, "drows dcolumns rows columns products dx dy dbias"),
    ),
    "search": _structure("SearchArgs", _SEARCH),
    "within": _structure(
        "WithinArgs",
        _SEARCH,
        radius=c_void_p,
        max_pairs=c_int64,
        row_lengths=c_void_p,
        total=c_void_p,
    ),
    "encode": _structure(
        "EncodeArgs",
        _all(c_int32, "dtype form") | _all(c_int64, "rows length"),
        **_all(c_void_p, "keys centre codes"),
        **_AXES,
    ),
    "cross_entropy": _structure(
        "CrossEntropyArgs",
        _CROSS_ENTROPY,
        losses=c_void_p,
        **_gradients("saved"),
        saves_gradients=c_bool,
    ),
    "cross_entropy_grad": _structure(
        "CrossEntropyGradArgs",
        _CROSS_ENTROPY,
        dlosses=c_void_p,
        **_gradients("saved"),
        **_gradients("out"),
    ),
    "mining": _structure(
        "MiningArgs", _MINING | _all(c_void_p, "loss dx dweights dmargin"), saves_gradients=c_bool
    ),
    "mining_grad": _structure(
        "MiningGradArgs",
        _MINING | _all(c_void_p, "dloss saved_dx saved_dweights saved_dmargin dx dweights dmargin"),
    ),
}
_SETTINGS = _structure(
    "Settings", _all(c_int, "reversed processors max_blocks max_threads launches")
)
_ALLOCATE = ctypes.CFUNCTYPE(c_void_p, c_int64)


class CudaError(RuntimeError):
    pass


def normalization_fields(dtype, shape, epsilon, mode):
    extents = dict(zip(("outer", "axis", "inner"), shape, strict=True))
    return {"dtype": DTYPES.index(dtype), **extents, "epsilon": epsilon, "mode": MODES.index(mode)}


def distance_fields(dtype, out_dtype, x_rows, y_rows, length):
    return {
        "dtype": DTYPES.index(dtype),
        "out_dtype": DTYPES.index(out_dtype),
        "rows": y_rows if x_rows == 1 else x_rows,
        "length": length,
        "broadcast": 0 if x_rows == y_rows else 1 if x_rows == 1 else 2,
    }


def point_fields(dtype, metric, x_shape, y_shape):
    sizes = {"batch": x_shape[0], "x_rows": x_shape[1], "y_rows": y_shape[1], "length": x_shape[2]}
    return {"dtype": DTYPES.index(dtype), "metric": METRICS.index(metric), **sizes}


class Library:
    def __init__(self, path):
        self._library = ctypes.CDLL(str(path))
        self._allocations = []
        self.emulator = None
        if hasattr(self._library, "emulator_settings"):
            self._library.emulator_settings.restype = ctypes.POINTER(_SETTINGS)
            self.emulator = self._library.emulator_settings().contents

    def call(self, name, *arguments):
        function = getattr(self._library, name)
        function.restype = c_char_p
        if error := function(*arguments):
            raise CudaError(error.decode())

    def launcher(self, name, fields, allocate, stream=None):
        """A function that queues one op. `allocate(bytes)` gives it scratch memory."""
        arguments = ctypes.pointer(ARGS[name](**fields)), c_void_p(stream), _ALLOCATE(allocate)
        return lambda: self.call(name, *arguments)

    def run(self, name, **fields):
        print(f"Running {ARGS[name].__name__}")  # by which a test can tell what a suite has covered
        # Scratch starts out as NaN, so that reading what nothing wrote shows.
        self.launcher(name, fields, lambda size: self.upload_bytes(np.full(size, 255, np.uint8)))()

    def allocate(self, size):
        address = c_void_p()
        self.call("device_allocate", ctypes.byref(address), c_size_t(max(size, 1)))
        self._allocations.append(address)
        return address.value

    def free_all(self):
        while self._allocations:
            self.call("device_free", self._allocations.pop())

    def write(self, address, array):
        self.call("device_copy", c_void_p(address), array.ctypes, c_size_t(array.nbytes))

    def read(self, address, array):
        self.call("device_copy", array.ctypes, c_void_p(address), c_size_t(array.nbytes))

    def upload_bytes(self, array, skip=0):
        """Copies `array` to the end of an allocation that is `skip` elements longer."""
        address = self.allocate(array.nbytes + skip * array.itemsize) + skip * array.itemsize
        self.write(address, array)
        return address

    def upload(self, values, dtype, skip=0):
        if dtype not in DTYPES:  # NaN, which fills every output, becomes an unlikely integer
            return self.upload_bytes(np.nan_to_num(values, nan=77).astype(dtype).ravel(), skip)
        array = stored(values, dtype).astype("float32" if dtype == "bfloat16" else dtype).ravel()
        if dtype == "bfloat16":
            array = (array.view(np.uint32) >> 16).astype(np.uint16)
        return self.upload_bytes(array, skip)

    def download(self, address, shape, dtype):
        array = np.empty(shape, np.uint16 if dtype == "bfloat16" else dtype)
        self.read(address, array)
        return (array.astype(np.uint32) << 16).view(np.float32) if dtype == "bfloat16" else array
