"""Every problem past 2^31 entries. These take up to 7 GB, and run only if this file is named."""

import pytest
from sturdy.huge_problems import PROBLEMS


@pytest.mark.parametrize(
    ("name", "route"), [(name, route) for name, x in PROBLEMS.items() for route in x.routes]
)
def test_the_answer_is_right(name, route):
    PROBLEMS[name].check(route)
