"""Repositories made from what is on the machine, so that Bazel downloads nothing."""

def _forwarding(names):
    return "".join(["def {0}(**kwargs):\n    native.{0}(**kwargs)\n".format(n) for n in names])

def _ignoring(names):
    return "".join(["def {}(**kwargs):\n    pass\n".format(n) for n in names])

def _builtin_rules_stub(ctx):
    for package in ["", "cc/", "python/"]:
        ctx.file(package + "BUILD")
    ctx.file("bzl_library.bzl", _ignoring(["bzl_library"]))
    ctx.file("python/defs.bzl", _ignoring(["py_binary", "py_library", "py_test"]))
    ctx.file(
        "cc/defs.bzl",
        _forwarding(["cc_binary", "cc_library", "cc_test", "cc_toolchain", "cc_toolchain_suite"]),
    )

builtin_rules_stub = repository_rule(
    implementation = _builtin_rules_stub,
    doc = "The few symbols that @bazel_tools loads from rules_cc, rules_python and bazel_skylib.",
)

def _tensorflow_repository(ctx):
    root = ctx.getenv("NORMOPS_TF_ROOT")
    if not root:
        fail("TensorFlow has not been located: run ./configure.sh first")
    for entry in ["include", "libtensorflow_cc.so.2", "libtensorflow_framework.so.2"]:
        ctx.symlink(root + "/" + entry, entry)
    ctx.template("BUILD", Label("//bazel:tensorflow.BUILD"), {
        "%{version}": ctx.getenv("NORMOPS_TF_VERSION"),
    })

tensorflow_repository = repository_rule(
    implementation = _tensorflow_repository,
    doc = "The headers and libraries of the TensorFlow wheel that ./configure.sh found.",
)

_HIGHWAY_BUILD = """
cc_library(
    name = "highway",
    hdrs = glob(["include/hwy/**"]),
    defines = ["HWY_HEADER_ONLY"],
    includes = ["include"],
    visibility = ["//visibility:public"],
)
"""

def _highway_repository(ctx):
    root = ctx.getenv("NORMOPS_HIGHWAY_ROOT")
    if not root:
        fail("Highway has not been fetched: run ./configure.sh first")
    ctx.symlink(root + "/include/hwy", "include/hwy")
    ctx.file("BUILD", _HIGHWAY_BUILD)

highway_repository = repository_rule(
    implementation = _highway_repository,
    doc = "The headers of the Highway that ./configure.sh fetched.",
)

_CUDA_BUILD = """
cc_library(
    name = "runtime",
    srcs = ["libcudart_static.a"],
    linkopts = ["-ldl", "-lpthread", "-lrt"],
    visibility = ["//visibility:public"],
)
"""

def _cuda_repository(ctx):
    nvcc = ctx.getenv("NORMOPS_NVCC", "")
    host_compiler = ctx.getenv("CC")
    ctx.file("config.bzl", "ENABLED = {}\nNVCC = {}\nARCHITECTURES = {}\n".format(
        nvcc != "",
        repr(repr(nvcc) + (" -ccbin=" + repr(host_compiler) if host_compiler else "")),
        ctx.getenv("NORMOPS_CUDA_ARCHITECTURES", "").split(","),
    ))
    ctx.file("BUILD", _CUDA_BUILD if nvcc else "")
    if nvcc:
        ctx.symlink(ctx.getenv("NORMOPS_CUDART"), "libcudart_static.a")

cuda_repository = repository_rule(
    implementation = _cuda_repository,
    doc = "The CUDA toolkit that ./configure.sh found, if any.",
)
