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
        "-fvisibility=default",
        # Checks as calls, which compile much faster than inline ones.
        "--param=asan-instrumentation-with-call-threshold=0",
    ],
    linkopts = SANITIZERS,
    linkshared = True,
    local_defines = [
        "HWY_COMPILE_ONLY_STATIC",
        "HWY_HEADER_ONLY",
    ],
    deps = [
        "//tests/support:backend_api",
        "@tensorflow//:highway_headers",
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
}.items()]
