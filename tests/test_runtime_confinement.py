"""Programs that limit their own address space or system calls keep working, and stay limited."""

import signal

import pytest

from tests.support.testbins import KEY, Program

pytestmark = pytest.mark.usefixtures("protection_keys")


@pytest.fixture(scope="module")
def confined(toy):
    return toy.pair("confined.c")


@pytest.mark.parametrize("way", ["setrlimit", "prlimit", "syscall"])
@pytest.mark.parametrize("under", [(), (f"--as={4 << 30}",)], ids=["unlimited", "limited"])
def test_a_program_gets_the_address_space_that_it_asks_for(confined, way, under):
    facts = confined.hardened.facts("address-space", under=under, WAY=way)
    assert facts == confined.stock.facts("address-space", under=under, WAY=way)
    assert {"soft": 200, "hard": 200, "within": 1, "beyond": 0}.items() <= facts.items()


def test_the_next_program_gets_the_limit_that_was_set(confined):
    assert confined.hardened.facts("next-program") == {"soft": 200 << 10, "hard": 200 << 10}


@pytest.mark.parametrize("way", ["prctl", "syscall", "strict"])
def test_a_filter_lets_the_runtime_work(confined, way):
    stock, hardened = confined.facts("filtered", WAY=way)
    assert (stock.pop("readable"), hardened.pop("readable")) == (1, 0)
    assert hardened == stock
    assert way == "strict" or hardened["refused"] == hardened["refused-directly"] == 1


@pytest.mark.parametrize(("way", "end"), [("prctl", signal.SIGSYS), ("strict", signal.SIGKILL)])
def test_a_filter_still_stops_the_program(confined, way, end):
    assert confined.stock.run("forbidden", WAY=way).status == -end
    assert confined.hardened.run("forbidden", WAY=way).status == -signal.SIGSYS


def test_a_violation_is_named_under_a_filter(confined):
    outcome = confined.hardened.run("violation")
    assert outcome.status < 0
    assert outcome.errors.startswith("harden: violation: ")


def test_a_violation_is_logged_under_a_filter(toy, confined, hardened):
    staged = hardened(confined.stock.path, "--model", toy.model, "--on-violation", "log")
    outcome = Program(staged, toy.folder).run("violation")
    assert (outcome.status, outcome.facts["byte"]) == (0, KEY[0])
    assert '"kind":"harden-violation"' in staged.with_suffix(".violations").read_text()
