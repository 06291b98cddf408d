#!/bin/sh
# Finds TensorFlow and the CUDA toolkit, fetches Highway, and writes .bazelrc.configured. It asks no
# questions. `make build` and `pip install` take the same settings.
#
#   PYTHON                 the interpreter whose TensorFlow to build against (default: python3)
#   TF_NORMOPS_TENSORFLOW  versions to fetch and build against instead, such as 2.19,2.22
#   TF_NORMOPS_CUDA        1 to require CUDA, 0 to leave it out (default: on with nvcc 12 or 13)
#   TF_NORMOPS_CUDA_ARCHS  a list such as 80,90, or "release" (default: this machine's cards)
#   CUDA_HOME              the toolkit (default: the nvcc on PATH, else /usr/local/cuda)
set -eu
cd "$(dirname "$0")"
exec "${PYTHON:-python3}" bazel/configure.py
