load("//bazel:cuda.bzl", "nvcc_library")

nvcc_library(
    name = "cuda",
    srcs = glob([
        "**/*.cc",
        "**/*.cu",
    ]),
    hdrs = ["backend.h"],
    private_hdrs = glob([
        "*/*.cuh",
        "*/*.h",
    ]),
    visibility = ["//cc:__pkg__"],
    deps = ["//cc/core"],
)

filegroup(
    name = "sources",
    srcs = glob(
        ["**"],
        exclude = ["BUILD"],
    ),
    visibility = ["//tests/cuda:__pkg__"],
)

exports_files(
    ["vectors/plan.cc"],
    visibility = ["//tests/cuda:__pkg__"],
)
