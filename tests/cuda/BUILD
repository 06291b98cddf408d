load("//bazel:rules.bzl", "COPTS")

CUDA_SOURCES = [
    "pairs/matrix",
    "pairs/pull",
    "pairs/search",
    "vectors/cosine",
    "vectors/distance",
    "vectors/normalize",
    "vectors/normalize_grad",
]

# Bazel compiles no .cu file, so each gets a one-line wrapper.
[genrule(
    name = name + "_wrapper",
    outs = [name + "_on_host.cc"],
    cmd = "echo '#include \"cc/cuda/%s.cu\"' > $@" % name,
) for name in CUDA_SOURCES]

cc_library(
    name = "sources",
    includes = ["emulator"],
    textual_hdrs = ["//cc/cuda:sources"] + glob(["emulator/*.h"]),
    deps = ["//cc/core"],
)

SANITIZERS = [
    "-fsanitize=address,alignment",
    "-fno-sanitize-recover=all",
]

cc_binary(
    name = "libemulated.so",
    srcs = [name + "_on_host.cc" for name in CUDA_SOURCES] + glob(["emulator/*.cc"]) + [
        "c_api.cc",
        "//cc/cuda:vectors/plan.cc",
    ],
    copts = COPTS + SANITIZERS + [
        "-O1",
        "-UNDEBUG",
        "-Wno-unknown-pragmas",
    ],
    linkopts = SANITIZERS,
    linkshared = True,
    deps = [
        ":sources",
        "//tests/support:backend_api",
    ],
)
