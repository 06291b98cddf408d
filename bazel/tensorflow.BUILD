package(default_visibility = ["//visibility:public"])

cc_library(
    name = "framework",
    srcs = ["libtensorflow_framework.so.2"],
    hdrs = glob(
        ["include/**"],
        exclude = ["include/external/**"],
    ) + glob(["include/external/com_google_protobuf/**"]),
    defines = [
        # As tf.sysconfig.get_compile_flags() has them in every supported version.
        "_GLIBCXX_USE_CXX11_ABI=1",
        "EIGEN_MAX_ALIGN_BYTES=64",
        "NORMOPS_TF_VERSION='\"%{version}\"'",
    ],
    includes = ["include"],
)

XLA_INCLUDES = [
    "include/external/farmhash_archive/src",
    "include/external/highwayhash",
]

# `tensorflow-cpu` has XLA's symbols in this library, and `tensorflow` has them in the other.
cc_library(
    name = "xla",
    srcs = ["libtensorflow_cc.so.2"],
    hdrs = glob([folder + "/**" for folder in XLA_INCLUDES]),
    includes = XLA_INCLUDES,
    deps = [":framework"],
)
