"""Signals that arrive inside the domain."""

import signal

import pytest

from tests.support.testbins import Toy

pytestmark = pytest.mark.usefixtures("protection_keys")


@pytest.fixture(scope="module")
def signals(hardened, tmp_path_factory):
    toy = Toy(tmp_path_factory.mktemp("toy"), hardened, settings="results_fit_rax = true\n")
    return toy.pair("signals.c")


@pytest.mark.parametrize("stack", [{}, {"ALTERNATE": "1"}], ids=["same-stack", "alternate-stack"])
@pytest.mark.parametrize(
    "case", ["storm", "storm-with-calls", "nested", "simultaneous", "jumps", "jumps-back-in"]
)
def test_handlers_see_nothing_of_the_domain(signals, case, stack):
    stock, hardened = signals.facts(case, **stack)
    assert stock["pieces"] > 0
    assert stock["readable"]
    assert hardened == stock | {"pieces": 0, "readable": 0}


def test_handlers_keep_their_flags_and_masks(signals):
    stock, hardened = signals.facts("settings")
    assert hardened == stock
    assert hardened["mask"] == 1 << (signal.SIGTERM - 1)


def test_a_signal_may_interrupt_a_call_from_a_handler(signals):
    stock, hardened = signals.facts("reentered-alternate")
    assert hardened == stock == {"handled": 1}


def test_an_overwritten_alternate_stack_is_reported(signals):
    assert signals.stock.facts("reentered-alternate", ALTERNATE="1") == {"handled": 1}
    outcome = signals.hardened.run("reentered-alternate", ALTERNATE="1")
    assert outcome.status == -signal.SIGABRT
    assert "alternate stack" in outcome.errors


def test_a_handler_installed_by_a_raw_system_call_still_runs(signals):
    stock, hardened = signals.facts("raw-handler")
    assert (stock["readable-after"], hardened["readable-after"]) == (1, 0)


def test_the_user_can_change_while_a_thread_is_inside(signals):
    stock, hardened = signals.facts("set-user")
    assert stock["pieces"] > 0
    assert hardened == {"changes": 50, "pieces": 0}
