package(default_visibility = ["//visibility:public"])

cc_library(
    name = "framework_library",
    srcs = ["libtensorflow_framework.so.2"],
    defines = %{defines},
)

cc_library(
    name = "framework",
    hdrs = glob(
        ["include/**"],
        exclude = ["include/external/**"],
    ) + glob(["include/external/com_google_protobuf/**"]),
    defines = ["NORMOPS_TF_VERSION='\"%{version}\"'"],
    includes = ["include"],
    deps = [":framework_library"],
)

# The wheel ships Highway's headers, and libtensorflow_framework exports its run-time symbols.
cc_library(
    name = "highway_headers",
    hdrs = glob(["include/external/highway/hwy/**"]),
    includes = ["include/external/highway"],
)

cc_library(
    name = "highway",
    deps = [
        ":framework_library",
        ":highway_headers",
    ],
)

XLA_INCLUDES = [
    "include/external/farmhash_archive/src",
    "include/external/highwayhash",
]

cc_library(
    name = "xla",
    srcs = ["libtensorflow_cc.so.2"],
    hdrs = glob([folder + "/**" for folder in XLA_INCLUDES]),
    includes = XLA_INCLUDES,
    deps = [":framework"],
)
