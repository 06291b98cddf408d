"""The import where no library fits, and files that move between there and here."""

import json
import re
import shlex
import shutil
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from processes import ROOT, run_forked
from test_stored_models import all_losses, model_of_the_losses_and_the_index

from tf_normops._runtime import remedies
from tf_normops._version import series

pytestmark = pytest.mark.full

IMPORT = """
import sys, warnings
import tensorflow as tf

sys.path.insert(0, sys.argv[1])
tf.__version__ = sys.argv[2]
with warnings.catch_warnings(record=True) as caught:
    import tf_normops
    y = tf.function(tf_normops.l2_normalize)(tf.constant([3e19, 4e19]))
assert abs(y[0] - 0.6) < 1e-6 and abs(tf_normops.l2_normalize(y)[1] - 0.8) < 1e-6
assert not tf_normops.build_info()["kernels"]
assert "libtf_normops" not in open("/proc/self/maps").read()
(message,) = [str(item.message) for item in caught if "tf_normops" in str(item.message)]
print(message)
"""


@pytest.fixture
def site(tmp_path):
    shutil.copytree(ROOT / "tf_normops", tmp_path / "tf_normops")
    return tmp_path


@pytest.mark.parametrize(
    ("version", "missing", "message"),
    [
        ("2.220.1", None, r"this is 2\.220\.1\. .* -m pip install 'tensorflow==2\.22\.\*'$"),
        ("2.22.0-dev20261201", None, r"this is 2\.22\.0-dev20261201"),
        ("2.19.0", None, r"without kernels for TensorFlow 2\.19\. .*TENSORFLOW=2\.19 .* --force"),
        (tf.__version__, "libtf_normops_backends.so", r"cannot be loaded .*backends.* pip install"),
    ],
)
def test_one_warning_says_why_and_what_to_run(site, version, missing, message):
    if missing:
        (site / "tf_normops" / missing).unlink()
    assert re.search(message, run_forked(IMPORT, site, version, TF_NORMOPS_KERNELS="").strip())


@pytest.mark.parametrize(
    ("switch", "error"),
    [("1", "ImportError: .* is 1, but it was"), ("no", "must be 0, 1 or unset")],
)
def test_the_switch_can_insist(site, switch, error):
    with pytest.raises(AssertionError, match=error):
        run_forked(IMPORT, site, "2.19.0", TF_NORMOPS_KERNELS=switch)


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        (
            {"url": "https://a.test/b", "vcs_info": {"vcs": "git", "commit_id": "c"}},
            "git+https://a.test/b@c",
        ),
        ({"url": "file:///my files/tf_normops-1.tar.gz"}, "file:///my files/tf_normops-1.tar.gz"),
        ({"url": "file:///tf_normops-1-py3-none-any.whl"}, "."),
    ],
)
def test_the_command_builds_from_where_the_package_came(tmp_path, monkeypatch, origin, source):
    (info := tmp_path / "tf_normops-1.dist-info").mkdir()
    (info / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(remedies, "_PACKAGE", tmp_path / "tf_normops")
    advice, command = remedies.for_missing_library("2.20.0").split(": ", 1)
    setting, *words = shlex.split(command)
    assert setting == f"TF_NORMOPS_TENSORFLOW={series(tf.__version__)}"
    assert words[::7] == [sys.executable, source]
    assert ("in a clone" in advice) == (source == ".")


def test_keras_files_move_both_ways(tmp_path):
    model = model_of_the_losses_and_the_index()
    model.save(tmp_path / "with.keras")
    run_forked(
        """
        import pathlib, sys, warnings
        warnings.filterwarnings("error", "tf_normops")
        import keras, numpy as np, tf_normops
        from test_stored_models import all_losses

        assert not tf_normops.build_info()["kernels"]
        folder = pathlib.Path(sys.argv[1])
        model = keras.saving.load_model(folder / "with.keras")
        np.save(folder / "losses.npy", all_losses(model))
        model.save(folder / "without.keras")
        """,
        tmp_path,
        TF_NORMOPS_KERNELS="0",
    )
    expected = all_losses(model)
    np.testing.assert_allclose(np.load(tmp_path / "losses.npy"), expected, 1e-5)
    assert all_losses(keras.saving.load_model(tmp_path / "without.keras")) == expected
