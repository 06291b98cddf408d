"""python -m tf_normops"""

import re

import pytest
import tensorflow as tf
from processes import run_python

import tf_normops
from tf_normops import _self_check, _speed
from tf_normops._runtime import library
from tf_normops._runtime.op import OPS

pytestmark = pytest.mark.full


def test_it_passes_and_describes_the_installation():
    output = run_python("import runpy; runpy.run_module('tf_normops', run_name='__main__')")
    assert f"TensorFlow {tf.__version__}" in output and str(tf_normops.build_info()) in output
    assert output.count("graph ok, XLA ok") == len(_self_check.CHECKS) - 1
    assert re.search(r"neighbors_within +graph ok\n", output)
    assert re.search(r"CPU:0, by (kernels|stock forms)", output) and " ms; stock form" in output


def test_speed_has_every_loss_and_the_search(monkeypatch, capsys):
    monkeypatch.setattr(_speed, "_SIZES", {"CPU": _speed._Sizes(32, 50, 60)})
    monkeypatch.setattr(_speed, "_SECONDS_OF_A_TURN", 1e-3)
    _speed.report()
    rows = re.findall(r"(?: +\d+\.\d\d){6}$", capsys.readouterr().out, re.M)
    assert len(rows) == sum(name.endswith("_loss") for name in tf_normops.losses.__all__) + 5


@pytest.mark.kernels
def test_it_reaches_every_op(monkeypatch):
    used = set()
    for name, op in OPS.items():

        def spy(*arguments, op_type=name, raw=op.raw, **keywords):
            used.add(op_type)
            return raw(*arguments, **keywords)

        monkeypatch.setattr(library.ops, op._raw_name, spy)
    _self_check._index.cache_clear()
    for check in _self_check.CHECKS.values():
        _self_check._step(check, 32)
    # Only old files hold the ops that others have replaced.
    assert used == {name for name in OPS if f"{name}V2" not in OPS}


@pytest.mark.kernels
@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_it_notices_a_wrong_kernel(monkeypatch, capsys, factor):
    raw = library.ops.normops_l2_distance
    monkeypatch.setattr(library.ops, "normops_l2_distance", lambda *a, **k: raw(*a, **k) * factor)
    monkeypatch.setattr(_self_check, "CHECKS", {"l2_distance": tf_normops.l2_distance})
    monkeypatch.setattr(_self_check, "_TIMED", ())
    assert not _self_check._check_device("CPU")
    assert "graph FAILED (off by" in capsys.readouterr().out
