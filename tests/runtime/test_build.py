"""What the build does on machines of other kinds."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import tensorflow as tf
from configure import UnsupportedTensorFlowError, chosen_tensorflows
from find_cuda import cuda_settings
from processes import ROOT

import tf_normops
from tf_normops._version import KERNEL_SERIES, series

pytestmark = pytest.mark.full


def test_the_requirements_follow_the_supported_tensorflows():
    oldest, *_, newest = KERNEL_SERIES
    found = re.findall(r'"tensorflow(?:\[.*\])?([=>]=.*?)"', (ROOT / "pyproject.toml").read_text())
    assert found == [f">={oldest}", f"=={newest}.*", f"=={newest}.*"]
    assert series(tf_normops.build_info()["tensorflow_version"]) == series(tf.__version__)


def test_a_tensorflow_without_kernels_cannot_be_asked_for(monkeypatch):
    monkeypatch.setenv("TF_NORMOPS_TENSORFLOW", "2.18")
    with pytest.raises(UnsupportedTensorFlowError, match=r"2\.19, .* not for 2\.18"):
        chosen_tensorflows()


def build_wheel(folder, prelude="", **environment):
    """Runs setup.py on a copy of the package's Python, and of the build's."""
    source = folder / "source"
    for name in ("tf_normops", "bazel"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "pyproject.toml", "README.md", "MANIFEST.in"):
        shutil.copy(ROOT / name, source)
    code = "import setuptools.build_meta as m, sys, sysconfig; sysconfig.get_config_vars()"
    code += f"\n{prelude}\nm.build_wheel('..')"
    environment = os.environ | {"PYTHONPATH": str(folder)} | environment
    return subprocess.run(
        [sys.executable, "-c", code], cwd=source, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("prelude", "environment", "reason"),
    [
        ("sys.platform = 'freebsd14'", {}, "for Linux only"),
        ("", {"PATH": ""}, "no g++ on PATH"),
        ("", {"TF_NORMOPS_KERNELS": "0"}, "TF_NORMOPS_KERNELS is 0"),
        ("", {}, "not for 2.30"),
    ],
)
def test_the_pure_wheel_says_why(tmp_path, prelude, environment, reason):
    future = "class sysconfig: get_lib = lambda: '.'\n__version__ = '2.30.0'"
    (tmp_path / "tensorflow.py").write_text(future)
    done = build_wheel(tmp_path, prelude, **environment)
    assert done.returncode == 0 and reason in done.stderr, done.stderr
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    assert "tf_normops/losses/__init__.py" in zipfile.ZipFile(wheel).namelist()


def test_a_build_that_fails_is_an_error(tmp_path):
    bazelisk = tmp_path / "bazelisk"
    bazelisk.write_text("#!/bin/sh\necho 'error: expected a semicolon' >&2; exit 1")
    bazelisk.chmod(0o755)
    done = build_wheel(tmp_path, PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert done.returncode != 0 and "expected a semicolon" in done.stderr
    assert not any(tmp_path.glob("*.whl"))


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Makes a stand-in for a CUDA toolkit and its cards, the only ones that configure can see."""

    def make(version="12.5", cards="", **environment):
        (tmp_path / "bin").mkdir()
        (tmp_path / "libcudart_static.a").touch()
        outputs = {
            "nvcc": f'release {version}, sm_60 sm_70 sm_75 sm_80 sm_86 sm_89 sm_90 "-L{tmp_path}"',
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
        ({}, "sm_70,compute_70"),
        ({"cards": "H100, 9.0\nA10, 8.6\nH100, 9.0"}, "sm_86,sm_90,compute_90"),
        ({"cards": "B200, 10.0"}, "sm_90,compute_90"),
        ({"TF_NORMOPS_CUDA_ARCHS": "release"}, "sm_70,sm_80,sm_86,sm_90,compute_90"),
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
        ({"TF_NORMOPS_CUDA_ARCHS": "8.0"}, r"only for \[70, "),
    ],
)
def test_cuda_settings_that_cannot_be_met(toolkit, options, message):
    toolkit(**options)
    with pytest.raises(SystemExit, match=message):
        cuda_settings()


def test_a_card_that_is_too_old_is_named_and_left_out(toolkit, capsys):
    toolkit(cards="Tesla P100, 6.0\nTesla T4, 7.5", TF_NORMOPS_CUDA="1")
    assert cuda_settings()["NORMOPS_CUDA_ARCHITECTURES"] == "sm_75,compute_75"
    assert "leaving out the Tesla P100" in capsys.readouterr().out
