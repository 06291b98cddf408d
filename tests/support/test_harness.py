"""The measure of memory can fail."""

import numpy as np
from harness import peak_megabytes


def test_an_array_shows_though_the_parent_and_the_setup_have_been_larger():
    np.ones(2**27).sum()  # a gigabyte
    grown = peak_megabytes("np.ones(2**27).sum()", "tf.ones([600, 2**18])")
    assert 590 < grown < 700
