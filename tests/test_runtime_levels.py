"""Calls, jumps, exceptions and signals between the connection domain and the long-term one."""

import pytest

from tests.support.testbins import Toy

pytestmark = pytest.mark.usefixtures("protection_keys")


@pytest.fixture(scope="module")
def levels(hardened, tmp_path_factory):
    return Toy(tmp_path_factory.mktemp("toy"), hardened).pair("levels.cc")


@pytest.mark.parametrize(
    "case",
    [
        "nest",
        "jump-outside",
        "jump-to-hook",
        "jump-to-callback",
        "throw-outside",
        "storm",
        "signals-blocked",
    ],
)
def test_the_key_is_open_only_where_it_is_needed(levels, case):
    stock, hardened = levels.facts(case)
    where_open = [name for name in stock if name.startswith("open-")]
    assert where_open
    assert all(stock[name] for name in where_open)
    assert hardened == stock | dict.fromkeys(where_open, 0)


def test_a_thread_can_be_cancelled_below_both_kinds_of_gate(levels):
    assert levels.facts("cancel-in-hook") == ({"cancelled": 1}, {"cancelled": 1})
