"""Compiler settings shared by all of the project's C++."""

COPTS = [
    "-fvisibility=hidden",
    "-Wall",
    "-Wextra",
] + select({
    "//bazel:werror": ["-Werror"],
    "//conditions:default": [],
})

# None of these changes a result.
SIMD_COPTS = [
    # Keep small structs of SIMD vectors in registers.
    "--param=sra-max-scalarization-size-Ospeed=1024",
    # Let the scalar formulas of //cc/core vectorise.
    "-fopenmp-simd",
    "-fno-math-errno",
    "-fno-trapping-math",
]

def normops_library(name, copts = [], **kwargs):
    native.cc_library(name = name, copts = COPTS + copts, linkstatic = True, **kwargs)
