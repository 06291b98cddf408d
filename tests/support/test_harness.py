"""The measure of memory can fail."""

import numpy as np
import pytest
from harness import peak_megabytes
from processes import run_forked

pytestmark = pytest.mark.full


def test_an_array_shows_though_the_parent_and_the_setup_have_been_larger():
    np.ones(2**27).sum()  # a gigabyte
    grown = peak_megabytes("np.ones(2**27).sum()", "tf.ones([600, 2**18])")
    assert 590 < grown < 700


def test_a_forked_process_lacks_the_package_and_reports_a_failure():
    assert run_forked("import sys; print('tf_normops' in sys.modules)") == "False\n"
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        run_forked("1 / 0")
