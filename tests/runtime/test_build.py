"""What the configure script and the import say when the machine does not fit."""

import os
import re
import runpy
import sys

import pytest
import tensorflow as tf
from harness import ROOT, run_python

import tf_normops
from tf_normops._version import SUPPORTED_TENSORFLOW

cuda_settings = runpy.run_path(str(ROOT / "bazel/configure.py"))["cuda_settings"]


def test_every_requirement_names_the_supported_tensorflow():
    pins = re.findall(r'"tensorflow==(.*?)"', (ROOT / "pyproject.toml").read_text())
    assert pins == [f"{SUPPORTED_TENSORFLOW}.*"] * 3
    assert tf_normops.build_info()["tensorflow_version"] == tf.__version__


def test_another_tensorflow_is_refused_before_the_library_is_opened():
    message = run_python(
        """
        import tensorflow as tf

        tf.__version__ = "2.220.1"
        try:
            import tf_normops
        except ImportError as error:
            print(error)
        assert "libtf_normops" not in open("/proc/self/maps").read()
        """
    )
    assert re.search(
        r"built for TensorFlow 2\.22,.* 2\.220\.1 .*pip install 'tensorflow==", message
    )


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Makes a stand-in for a CUDA toolkit and its cards, the only ones that configure can see."""

    def make(version="12.5", cards="", **environment):
        (tmp_path / "bin").mkdir()
        (tmp_path / "libcudart_static.a").touch()
        outputs = {
            "nvcc": f'release {version}, sm_75 sm_80 sm_86 sm_89 sm_90 "-L{tmp_path}"',
            "nvidia-smi": cards,
        }
        for name, output in outputs.items():
            (tmp_path / "bin" / name).write_text(f"#!{sys.executable}\nprint({output!r})")
            (tmp_path / "bin" / name).chmod(0o755)
        settings = {"TF_NORMOPS_CUDA": "", "TF_NORMOPS_CUDA_ARCHS": "", "CUDA_HOME": str(tmp_path)}
        settings["PATH"] = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
        for name, value in (settings | environment).items():
            monkeypatch.setenv(name, value)

    return make


@pytest.mark.parametrize(
    ("options", "architectures"),
    [
        ({}, "sm_75,compute_75"),
        ({"cards": "9.0\n8.6\n9.0"}, "sm_86,sm_90,compute_90"),
        ({"TF_NORMOPS_CUDA_ARCHS": "release"}, "sm_75,sm_80,sm_86,sm_89,sm_90,compute_90"),
        ({"TF_NORMOPS_CUDA_ARCHS": "80"}, "sm_80,compute_80"),
        ({"TF_NORMOPS_CUDA": "0"}, None),
        ({"version": "11.8"}, None),
    ],
)
def test_cuda_architectures(toolkit, options, architectures):
    toolkit(**options)
    assert cuda_settings().get("NORMOPS_CUDA_ARCHITECTURES") == architectures


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"version": "11.8", "TF_NORMOPS_CUDA": "1"}, "is not version 12 or 13"),
        ({"TF_NORMOPS_CUDA": "yes"}, "must be 0, 1 or unset"),
        ({"TF_NORMOPS_CUDA_ARCHS": "8.0"}, "nvcc knows only"),
    ],
)
def test_cuda_settings_that_cannot_be_met(toolkit, options, message):
    toolkit(**options)
    with pytest.raises(SystemExit, match=message):
        cuda_settings()
