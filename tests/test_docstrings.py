"""Every public name has an example in its docstring, and the example is true."""

import doctest
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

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
