#!/bin/sh
# Finds TensorFlow and the CUDA toolkit, and writes .bazelrc.configured. Asks no questions.
#
#   PYTHON   the interpreter whose TensorFlow to build against (default: python3)
set -eu
cd "$(dirname "$0")"
exec "${PYTHON:-python3}" bazel/configure.py
