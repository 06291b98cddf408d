cc_library(
    name = "backend_api",
    hdrs = ["backend_api.h"],
    visibility = [":__subpackages__"],
    deps = ["//cc/core"],
)
