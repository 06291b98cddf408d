load("//bazel:rules.bzl", "SIMD_COPTS", "normops_library")

normops_library(
    name = "cpu",
    srcs = glob(
        [
            "**/*.cc",
            "**/*.h",
        ],
        exclude = [
            "backend.h",
            "base/counters.h",
            "base/pages.h",
            "base/thread_pool.h",
        ],
    ),
    hdrs = [
        "backend.h",
        "base/counters.h",
        "base/pages.h",
        "base/thread_pool.h",
    ],
    copts = SIMD_COPTS,
    # Leaves SSE2, SSE4, AVX2 and AVX-512. The others would add build time and no speed.
    local_defines = [
        "HWY_DISABLED_TARGETS='(HWY_SSSE3|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2)'",
    ],
    # Highway compiles a source once for each target, by having it include itself.
    textual_hdrs = glob(["**/*.cc"]),
    visibility = [
        "//cc/kernels:__pkg__",
        "//cc/ops:__pkg__",
    ],
    deps = [
        "//cc/core",
        "@tensorflow//:highway",
    ],
)

filegroup(
    name = "sources",
    srcs = glob([
        "**/*.cc",
        "**/*.h",
    ]),
    visibility = ["//tests/stress:__pkg__"],
)
