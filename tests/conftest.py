import contextlib
import os

import hypothesis
import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# More threads than a small machine has cores, so that the threaded paths always run.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "4")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=200,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_keras():
    import keras  # only now: TensorFlow reads the settings above when it is imported

    keras.utils.set_random_seed(0)
    yield
    keras.mixed_precision.set_global_policy("float32")


@pytest.fixture(params=["kernel", "stock"])
def form(request):
    """Runs a test as it is, and inside portable()."""
    import tf_normops

    with tf_normops.portable() if request.param == "stock" else contextlib.nullcontext():
        yield request.param
