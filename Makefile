# Every target sets up what it needs in .venv.
PYTHON ?= python3
WHEEL_DIR ?= dist
BIN := .venv/bin
export PYTHONPATH := $(CURDIR)
export BAZEL_FLAGS

.PHONY: demo demo-triplet demo-two-tower test test-full stress store bench bench-keras-hub bench-gpu-model gpu-check
.PHONY: wheel dist test-dist test-install lint format build clean

demo: build
	$(BIN)/python examples/siamese_digits.py
	$(BIN)/python examples/fuse_a_model.py

demo-triplet: build
	$(BIN)/python examples/triplet_retrieval.py $(FASHION_MNIST)

demo-two-tower: build
	$(BIN)/python examples/two_tower_wordnet.py $(or $(WORDNET),/usr/share/wordnet)

SANITIZED = $$(PYTHONPATH=tests/support $(BIN)/python tests/stress/sanitized_targets.py)

PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4
HAS_GPU := $(shell nvidia-smi --list-gpus 2>/dev/null | grep -m 1 ^GPU)

test: build
	$(PYTEST) --dist worksteal -m "not full" $(PYTEST_FLAGS)

# All that `make test` leaves out.
test-full: build $(if $(HAS_GPU),.venv/.gpu)
	$(BIN)/python bazel/launch.py build $(BAZEL_FLAGS) //tests/cuda:libemulated.so $(SANITIZED)
	$(PYTEST) --dist worksteal -m full $(PYTEST_FLAGS)
ifneq ($(HAS_GPU),)
	NORMOPS_TEST_GPU=1 $(PYTEST) -m gpu
endif

stress: export NORMOPS_STRESS = 1
stress: build
	$(BIN)/python bazel/launch.py build $(BAZEL_FLAGS) $(SANITIZED)
	$(PYTEST) --dist loadgroup tests/stress $(PYTEST_FLAGS)
	$(PYTEST) --dist worksteal -m slow $(PYTEST_FLAGS)

# By the oldest Keras, so that the tests can open the files on every Keras.
store: build
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target build/oldest-keras keras==3.10.0
	PYTHONPATH=.:tests/support:build/oldest-keras $(BIN)/python tests/test_stored_models.py

TIMED := norms.batch norms.layer_and_group norms.stock_forms models.applications models.small_models
TIMED += losses.mining losses.softmax losses.classifier losses.two_towers
TIMED += retrieval.search retrieval.index retrieval.catalogue retrieval.serving stock_forms
WEIGHED := models.applications norms.l2_memory norms.layer_and_group losses.mining losses.softmax
WEIGHED += losses.classifier retrieval.catalogue stock_forms

bench: export TF_CPP_MIN_LOG_LEVEL = 3
bench: build .venv/.peers
	$(BIN)/python -m benchmarks.norms.l2 $(BENCH_FLAGS)
	for name in $(TIMED); do $(BIN)/python -m benchmarks.$$name || exit; done
	for name in $(WEIGHED); do TF_ENABLE_ONEDNN_OPTS=0 $(BIN)/python -m benchmarks.$$name memory || exit; done

# Apart from .venv and without its dependencies, since tensorflow-text would replace TensorFlow.
bench-keras-hub: export TF_CPP_MIN_LOG_LEVEL = 3
bench-keras-hub: build .venv/.peers
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target build/keras-hub \
		keras-hub-nightly kagglehub kagglesdk regex safetensors sentencepiece
	PYTHONPATH=.:build/keras-hub $(BIN)/python -m benchmarks.models.language_models
	PYTHONPATH=.:build/keras-hub $(BIN)/python -m benchmarks.models.pretrained_resnets

bench-gpu-model: export TF_CPP_MIN_LOG_LEVEL = 3
bench-gpu-model: .venv/.ready
	JAX_PYTHON=$$(PYTHONPATH=bazel $(BIN)/python -c 'import fetch; print(fetch.xla_gpu_compiler())') \
		TF_NORMOPS_KERNELS=0 $(BIN)/python -m benchmarks.gpu_model

# Runs in the caller's own Python, which needs NumPy, pytest and PyTorch.
gpu-check:
	$(PYTHON) tests/cuda/gpu_check.py $(GPU_CHECK_FLAGS)

wheel: .venv/.ready
	$(BIN)/python -m pip wheel --no-deps --wheel-dir $(WHEEL_DIR) .

dist: .venv/.ready
	$(BIN)/python bazel/dist.py

test-dist: dist
	$(BIN)/python tests/check_install.py

test-install: .venv/.ready
	$(BIN)/python tests/check_install.py oldest no-compiler

SOURCES = $(shell find cc tests -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(SOURCES)

format: .venv/.ready
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(SOURCES)

# Always run: Bazel knows what is out of date.
build: .venv/.ready
	$(BIN)/python bazel/build_kernels.py

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --group dev
	touch $@

.venv/.peers .venv/.gpu: .venv/.%: .venv/.ready
	$(BIN)/python -m pip install --quiet --group $*
	touch $@

clean:
	rm -rf .venv .bazelrc.configured tf_normops/*.so bazel-* build dist
