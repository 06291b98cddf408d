"""Compiler settings shared by all of the project's C++."""

COPTS = [
    # exports.lds hides the symbols. This lets the compiler rely on that.
    "-fno-semantic-interposition",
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

def shared_library(name, deps, linkopts = [], **kwargs):
    native.cc_binary(
        name = name,
        additional_linker_inputs = ["//bazel:exports.lds"],
        linkopts = linkopts + [
            "-Wl,--version-script=$(location //bazel:exports.lds)",
            "-Wl,--no-undefined",
        ],
        linkshared = True,
        deps = deps,
        **kwargs
    )

def normops_library(name, copts = [], **kwargs):
    native.cc_library(name = name, copts = COPTS + copts, linkstatic = True, **kwargs)
