"""The README and every public name have an example, and the example is true."""

import doctest
import re
import types
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from processes import ROOT

import tf_normops


def public_objects(module):
    for name in module.__all__:
        item = getattr(module, name)
        if isinstance(item, types.ModuleType):
            yield from public_objects(item)
        elif callable(item):
            yield item


@pytest.mark.parametrize("item", list(public_objects(tf_normops)), ids=lambda item: item.__name__)
def test_example(item):
    names = {"keras": keras, "np": np, "tf": tf, "tf_normops": tf_normops}
    example = doctest.DocTestParser().get_doctest(item.__doc__, names, item.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def test_readme(tmp_path, monkeypatch):
    readme = (ROOT / "README.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", readme, re.S)
    monkeypatch.chdir(tmp_path)
    exec(example, names := {})
    assert names["scores"]["map_at_r"] > 0.8
    assert b"Normops>" not in Path("retriever/saved_model.pb").read_bytes()
    loaded = tf.saved_model.load("retriever")
    distances, ids = loaded.serve(np.float32(names["images"][:9]))
    np.testing.assert_array_equal(ids[:, 0], range(9))
    np.testing.assert_allclose(distances[:, 0], 0, atol=1e-5)


def test_the_readmes_results():
    session = "".join(re.findall(r"```pycon\n(.*?)```", (ROOT / "README.md").read_text(), re.S))
    example = doctest.DocTestParser().get_doctest(session, {}, "README", None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.dev
@pytest.mark.parametrize("page", ["api", "fuse", "gpu", "losses", "numerics", "retrieval"])
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    """The other blocks are signatures."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
    examples = [block for block in blocks if "tf_normops" in block]
    assert examples[0] == blocks[0]
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples), names := {})
    if page == "losses":
        check_gradient_caching(**names)


def check_gradient_caching(cached_gradients, towers, variables, users, items, **_):
    with tf.GradientTape() as tape:
        losses = tf_normops.losses.info_nce_loss(towers[0](users), towers[1](items))
    whole = tape.gradient(losses, variables, tf.ones_like(losses) / len(users))
    for found, expected in zip(cached_gradients(towers, [users, items], 4), whole, strict=True):
        np.testing.assert_allclose(found, tf.convert_to_tensor(expected), 1e-4, 1e-5)


@pytest.mark.dev
def test_the_examples_of_the_addons_page_run(tmp_path):
    import tf_keras

    def triplet_loss(labels, embeddings):
        raise AssertionError("the file holds only the name of this function")

    page = (ROOT / "docs/addons.md").read_text()
    x, labels = np.random.default_rng(0).random((8, 3)), np.arange(8) % 2
    names = {"tf_keras": tf_keras, "path": str(tmp_path / "model.h5")}
    for block, module in zip(
        re.findall(r"```python\n(.*?)```", page, re.S), (keras, tf_keras), strict=True
    ):
        names["model"] = module.Sequential([module.Input((3,)), module.layers.Dense(2)])
        if module is tf_keras:  # its block loads a model that was saved with this loss
            names["model"].compile("adam", triplet_loss)
            names["model"].save(names["path"])
        exec(block, names)
        assert names["model"].train_on_batch(x, labels) > 0
