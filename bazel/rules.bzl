"""Compiler settings shared by all of the project's C++."""

COPTS = [
    "-fvisibility=hidden",
    "-Wall",
    "-Wextra",
] + select({
    "//bazel:werror": ["-Werror"],
    "//conditions:default": [],
})

def normops_library(name, copts = [], **kwargs):
    native.cc_library(name = name, copts = COPTS + copts, linkstatic = True, **kwargs)
