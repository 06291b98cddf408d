load("//bazel:rules.bzl", "SIMD_COPTS", "normops_library")

INTERFACE = [
    "backend.h",
    "base/pages.h",
    "base/thread_pool.h",
]

cc_library(
    name = "interface",
    hdrs = INTERFACE,
    visibility = ["//cc:__pkg__"],
    deps = ["//cc/core"],
)

normops_library(
    name = "cpu",
    srcs = glob(
        [
            "**/*.cc",
            "**/*.h",
        ],
        exclude = INTERFACE,
    ),
    copts = SIMD_COPTS,
    # Leaves SSE2, SSE4, AVX2 and AVX-512, or NEON. The others would add build time and no speed,
    # and SVE's vectors have no fixed size.
    local_defines = [
        "NORMOPS_UNUSED_TARGETS='(%s)'" % "|".join([
            "HWY_SSSE3",
            "HWY_AVX3_ZEN4",
            "HWY_AVX3_SPR",
            "HWY_AVX10_2",
            "HWY_NEON",
            "HWY_NEON_BF16",
            "HWY_ALL_SVE",
        ]),
        "HWY_DISABLED_TARGETS='(NORMOPS_UNUSED_TARGETS|HWY_AVX3_DL)'",
    ],
    # Highway compiles a source once for each target, by having it include itself.
    textual_hdrs = glob(["**/*.cc"]),
    visibility = ["//cc:__pkg__"],
    deps = [
        ":interface",
        "@highway",
    ],
    alwayslink = True,
)

filegroup(
    name = "sources",
    srcs = glob([
        "**/*.cc",
        "**/*.h",
    ]),
    visibility = ["//tests/stress:__pkg__"],
)
