"""Of every op. `make test-full` has a few, in tests/every_op."""

import pytest
from effort import FULL
from every_op.test_derivatives import check_order
from op_table import every_op

pytestmark = pytest.mark.full


@pytest.mark.skipif(not FULL, reason="make stress runs it")
@every_op
def test_third_order(op):
    check_order(op, 3)
