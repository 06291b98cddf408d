import contextlib
import gc
import os

import hypothesis
import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# More threads than a small machine has cores, so that the threaded paths always run.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "4")
# No test may pass through the stock forms because the library did not load.
os.environ.setdefault("TF_NORMOPS_KERNELS", "1")
# NumPy's idle threads would spin on the cores that other tests need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tracing makes many objects, and by default Python keeps searching all of them for cycles.
gc.set_threshold(100_000)
ON_GPU = os.environ.get("NORMOPS_TEST_GPU") == "1"
if ON_GPU:
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"  # or one worker would take the whole card
else:
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=200,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("make test-full runs it where there is a GPU")
    if item.get_closest_marker("slow") and not os.environ.get("NORMOPS_STRESS"):
        pytest.skip("make stress runs it")
    if item.get_closest_marker("kernels") and os.environ["TF_NORMOPS_KERNELS"] == "0":
        pytest.skip("the kernels are turned off")


@pytest.fixture(autouse=True)
def fresh_keras():
    import keras  # only now: TensorFlow reads the settings above when it is imported

    keras.utils.set_random_seed(0)
    yield
    keras.mixed_precision.set_global_policy("float32")


@pytest.fixture(params=[pytest.param("kernel", marks=pytest.mark.kernels), "stock", "GPU route"])
def form(request):
    """Runs a test as it is, inside portable(), and by the forms that a GPU takes."""
    from gpu_route import gpu_route

    import tf_normops

    scopes = {"stock": tf_normops.portable, "GPU route": gpu_route}
    with scopes.get(request.param, contextlib.nullcontext)():
        yield request.param
