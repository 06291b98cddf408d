cc_library(
    name = "backend_api",
    hdrs = ["backend_api.h"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//cc/core"],
)
