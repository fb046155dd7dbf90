"""Calls into the domain, and every way back out of it."""

import re

import pytest

from tests.support.processes import run
from tests.support.testbins import Toy, copy_output

pytestmark = pytest.mark.usefixtures("protection_keys")

BUILDS = {
    "lazy": ("-Wl,-z,lazy",),
    "frame-pointers": ("-O0", "-fno-omit-frame-pointer", "-fcf-protection"),
    "no-plt": ("-fno-plt", "-Wl,-z,now"),
}


@pytest.fixture(scope="module", params=BUILDS)
def toy(request, hardened, tmp_path_factory):
    return Toy(tmp_path_factory.mktemp("toy"), hardened, *BUILDS[request.param])


@pytest.fixture(scope="module")
def gates(toy):
    return toy.pair("gates.c", "-rdynamic")


@pytest.fixture(scope="module")
def unwinding(toy):
    return toy.pair("unwinding.cc")


@pytest.mark.parametrize(
    ("case", "known"),
    [
        ("arguments", {"twelve": 0x123456789ABC, "variadic": 38285}),
        ("results", {"pair": 1, "wide": 1, "long-double": 1}),
        ("pointers", {"same": 1}),
        ("coroutine", {"sum": 5}),
        ("backtraces", {"crossed": 1}),
    ],
)
def test_calls_give_the_stock_answers(gates, case, known):
    stock, hardened = gates.facts(case)
    assert hardened == stock
    assert known.items() <= hardened.items()


def test_constructors_and_destructors_run_inside(gates):
    stock, hardened = gates.facts("destructors")
    assert hardened == stock
    assert set(hardened) == {"constructed", "thread-destructor", "exit-handler", "destructor"}


@pytest.mark.parametrize("case", ["registers", "stack"])
def test_a_call_leaves_no_key_behind(gates, case):
    stock, hardened = gates.facts(case)
    assert stock["pieces"] > 0
    assert hardened["pieces"] == 0


def test_result_registers_are_cleared_if_the_model_allows(hardened, tmp_path):
    toy = Toy(tmp_path, hardened, settings="results_fit_rax = true\n")
    stock, protected = toy.pair("gates.c").facts("registers")
    assert stock["in-results"] > 0
    assert protected == {"pieces": 0, "in-results": 0}


@pytest.mark.parametrize("case", ["callbacks", "own-keys"])
def test_the_domain_is_closed_afterwards(gates, case):
    stock, hardened = gates.facts(case)
    assert stock["readable"]
    assert hardened == stock | {"readable": 0}


def test_threads_created_in_a_callback_start_outside(gates):
    stock, hardened = gates.facts("thread-in-callback")
    assert stock == {"readable": 1, "readable-in-c11": 1}
    assert hardened == {"readable": 0, "readable-in-c11": 0}


def test_every_wrpkru_traps_on_a_wrong_value(gates):
    assert gates.facts("wrong-pkru") == ({}, {"trapped": 1})


@pytest.mark.parametrize(
    ("case", "cleanups"),
    [
        ("jumps", 5000),
        ("jump-within", 1),
        ("jump-to-coroutine", 1),
        ("exceptions", 5000),
        ("thread-exits", 1000),
        ("cancellations", 50),
    ],
)
def test_leaving_without_returning_closes_the_domain(unwinding, case, cleanups):
    stock, hardened = unwinding.facts(case)
    assert (stock["readable"], stock["cleanups"]) == (1, cleanups)
    assert hardened == stock | {"readable": 0, "drift": 0}


@pytest.mark.parametrize("stripped", [False, True])
def test_gdb_walks_through_a_gate(gates, stripped, tmp_path):
    program = copy_output(gates.hardened, tmp_path)
    if stripped:
        run("strip", program.path, *tmp_path.glob("*.libs/*.so"))
    commands = ["break walk_stack", "run", "backtrace", "continue", "backtrace"]
    options = [word for command in commands for word in ("-ex", command)]
    gdb = ("gdb", "-nx", "-batch", "-iex", "set debuginfod enabled off", *options)
    output = run(*gdb, "--args", program.path, "backtraces", cwd=program.folder).decode()
    first, second = re.split(r"^#0 ", output, flags=re.MULTILINE)[1:]
    assert re.search(r"toy_call|libtoy.*", first), output
    assert re.search(r" enter_and_walk .* main ", first, re.DOTALL), output
    assert " enter_and_walk " in second, output
    assert "corrupt" not in output
