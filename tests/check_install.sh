#!/usr/bin/env bash
# Installs the package in a clean environment outside the checkout, and trains and exports a model.
#
#   tests/check_install.sh wheel   builds through Bazelisk (from npm), and installs with no compiler
#   tests/check_install.sh sdist   builds from the source distribution
#   tests/check_install.sh git     builds the last commit, from a git+file:// address
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$root/.venv/bin/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cd "$root"
make --silent .venv/.ready
"$python" -m venv "$work/env"
install=("$work/env/bin/python" -m pip install --quiet --no-compile)

case "${1:-}" in
  wheel)
    # Bazelisk is pointed at the Bazel that launch.py fetched, so that it need not reach GitHub.
    printf '#!/bin/sh\nexec env PATH=%q %q %q "$@"\n' "$PATH" "$python" "$root/bazel/launch.py" \
      >"$work/bazel"
    printf '#!/bin/sh\ntouch %q\nexec %q "$@"\n' "$work/bazelisk-ran" "$work/bazel" >"$work/traced"
    chmod +x "$work/bazel" "$work/traced"
    npm install --silent --prefix "$work/tools" @bazel/bazelisk
    USE_BAZEL_VERSION=$work/traced PATH=$work/tools/node_modules/.bin:$PATH \
      make wheel WHEEL_DIR="$work"
    test -e "$work/bazelisk-ran"
    PATH=$work/env/bin "${install[@]}" "$work"/tf_normops-*-py3-none-linux_"$(uname -m)".whl
    ;;
  sdist)
    "$python" -c 'import setuptools.build_meta as m, sys; m.build_sdist(sys.argv[1])' "$work" >/dev/null
    "${install[@]}" "$work"/tf_normops-*.tar.gz
    ;;
  git)
    "${install[@]}" "git+file://$root"
    ;;
  *)
    echo "usage: $0 wheel|sdist|git" >&2
    exit 2
    ;;
esac

cd "$work"
TF_CPP_MIN_LOG_LEVEL=2 env/bin/python -I - <<'PYTHON'
import sys
import keras, numpy as np, tensorflow as tf
import tf_normops

assert tf_normops.__file__.startswith(sys.prefix)
keras.utils.set_random_seed(0)
layers = [keras.layers.Dense(8), tf_normops.layers.CrossChannelNormalization(scale_initializer=1)]
model = keras.Sequential([keras.Input((4,)), *layers, tf_normops.layers.L2Normalization()])
model.compile("sgd", "mse", jit_compile=True)
x = np.random.rand(64, 4).astype("float32")
losses = model.fit(x, np.ones((64, 8)), epochs=5, verbose=0).history["loss"]
assert losses[-1] < losses[0]
model.export("exported", verbose=False)
loaded = tf.saved_model.load("exported")
np.testing.assert_allclose(loaded.serve(x), model(x), atol=1e-5)
print("Installed, trained and exported:", tf_normops.build_info())
PYTHON
