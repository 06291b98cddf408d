cc_binary(
    name = "libtf_normops.so",
    additional_linker_inputs = ["//bazel:exports.lds"],
    linkopts = [
        "-Wl,--version-script=$(location //bazel:exports.lds)",
        "-Wl,--no-undefined",
    ],
    linkshared = True,
    deps = [
        "//cc/kernels",
        "//cc/xla",
    ],
)
