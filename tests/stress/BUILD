load("//bazel:rules.bzl", "COPTS", "SIMD_COPTS")

SANITIZERS = [
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
]

# A library for each SIMD target, so that a quick run need compile only one.
[cc_binary(
    name = "libsanitized_%s.so" % target,
    srcs = [
        "c_api.cc",
        "//cc/cpu:sources",
    ],
    copts = COPTS + SIMD_COPTS + SANITIZERS + flags + [
        "-O1",
        "-UNDEBUG",
        # Checks as calls, which compile much faster than inline ones.
        "--param=asan-instrumentation-with-call-threshold=0",
    ],
    linkopts = SANITIZERS,
    linkshared = True,
    local_defines = ["HWY_COMPILE_ONLY_STATIC"],
    deps = [
        "//tests/support:backend_api",
        "@highway",
    ],
) for target, flags in {
    "SSE2": [],
    "SSE4": [
        "-march=westmere",
        "-maes",
    ],
    "AVX2": [
        "-march=haswell",
        "-maes",
    ],
    "AVX3": ["-march=skylake-avx512"],
    "AVX3_DL": ["-march=icelake-server"],
    "AVX3_ZEN4": [
        "-march=icelake-server",
        "-mavx512bf16",
        "-DHWY_WANT_AVX3_ZEN4",
    ],
    "NEON_WITHOUT_AES": [],
}.items()]

# The back ends as they are shipped, in a program that an emulator of another processor can run.
cc_binary(
    name = "backend_server",
    srcs = [
        "backend_server.cc",
        "c_api.cc",
    ],
    copts = COPTS,
    linkopts = ["-rdynamic"],
    deps = [
        "//cc:backends",
        "//tests/support:backend_api",
    ],
)
