"""A seed gives the units, sizes and decisions that it gave in release 1."""

import pytest

from tests.release1 import scenarios
from tests.release1.helpers import assert_holds, recorded


@pytest.mark.parametrize("name", scenarios.OPERATIONS)
def test_an_operation_gives_the_recorded_result(name):
    assert_holds(scenarios.operate(name), recorded("operations")[name])


@pytest.mark.parametrize("name", scenarios.PLANS)
def test_a_plan_takes_the_recorded_decisions(name):
    assert_holds(scenarios.follow(*scenarios.PLANS[name]), recorded("plans")[name])
