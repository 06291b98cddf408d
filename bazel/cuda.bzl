"""Compiles CUDA sources with the nvcc that ./configure.sh found."""

load("@cuda//:config.bzl", "ARCHITECTURES", "ENABLED", "NVCC")

def if_cuda(items):
    return items if ENABLED else []

def _gencode(architecture):
    number = architecture.split("_")[1]
    return "-gencode=arch=compute_{},code={}".format(number, architecture)

def nvcc_library(name, srcs, hdrs, private_hdrs, deps, visibility):
    """A cc_library whose sources go through nvcc, and its `interface`. Nothing without CUDA."""
    if not ENABLED:
        return
    flags = ["-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "--threads=0", "-I."]
    flags += ["-Wno-deprecated-gpu-targets", "-Xcompiler=-fPIC,-fno-semantic-interposition"]
    flags += [_gencode(a) for a in ARCHITECTURES]
    for src in srcs:
        command = " ".join([NVCC] + flags + ["-c", "$(location %s)" % src, "-o", "$@"])
        native.genrule(
            name = src + "_object",
            srcs = [src, "//cc/core:headers"] + hdrs + private_hdrs,
            outs = [src + ".pic.o"],
            cmd = select({
                "//bazel:werror": command + " -Werror=all-warnings",
                "//conditions:default": command,
            }),
            message = "Compiling CUDA",
        )
    native.cc_library(
        name = "interface",
        hdrs = hdrs,
        defines = ["NORMOPS_CUDA_ARCHITECTURES='\"%s\"'" % ",".join(ARCHITECTURES)],
        visibility = visibility,
        deps = deps,
    )
    native.cc_library(
        name = name,
        srcs = [src + ".pic.o" for src in srcs],
        linkstatic = True,
        visibility = visibility,
        deps = ["@cuda//:runtime"],
        alwayslink = True,
    )
