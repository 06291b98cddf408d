"""What the examples promise, as far as it can be checked quickly."""

import keras
import numpy as np
import pytest
from processes import ROOT, run_python

import tf_normops

pytestmark = [pytest.mark.full, pytest.mark.dev]


def test_two_workers_take_the_steps_of_one_device():
    script = ROOT / "examples/two_workers.py"
    run = "import subprocess, sys; subprocess.run([sys.executable, sys.argv[1]], check=True)"
    assert "Two workers" in run_python(run, script)


def test_the_example_of_fuse_prints_both_speeds(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import fuse_a_model as example

    monkeypatch.setattr(example, "BATCH", 2)
    monkeypatch.setattr(example, "SIDE", 32)
    monkeypatch.setattr(example, "STEPS", 1)
    example.main()
    printed = capsys.readouterr().out
    assert "fuse changed 52 layers" in printed and printed.count("ms a training step") == 2


def test_the_triplet_example_plots_its_embeddings(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import triplet_retrieval as example

    images, labels = example.digits()
    example.plot({"all": images, "half": images[:, :32]}, labels, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_wordnet_model_reloads_with_one_table(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import two_tower_wordnet as example

    monkeypatch.setattr(example, "BUCKETS", 50)
    model = example.joined(*example.towers(), tf_normops.layers.InfoNCE())
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    data = [example.tokens(["a b", "c"]), example.tokens(["d", "e"]), np.arange(2), np.ones(2)]
    assert len(loaded.weights) == len(model.weights)
    np.testing.assert_allclose(loaded(data), model(data), 1e-6)
