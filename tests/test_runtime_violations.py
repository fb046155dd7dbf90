"""How a hardened program stops: on a violation, and when it cannot be protected."""

import re
import shutil
import signal

import pytest

from tests.support.processes import run
from tests.support.testbins import SOURCES, Toy, build_library, copy_output

pytestmark = pytest.mark.usefixtures("protection_keys")

CANNOT_PROTECT = 126


@pytest.fixture(scope="module")
def violations(toy):
    return toy.pair("violations.c")


def assert_refuses(outcome, words):
    assert (outcome.status, outcome.facts) == (CANNOT_PROTECT, {})
    assert re.fullmatch(f"harden: .*{words}.*\n", outcome.errors)


@pytest.mark.parametrize("handlers", [{}, {"HANDLERS": "1"}], ids=["default", "handlers"])
@pytest.mark.parametrize("place", ["heap", "stack", "globals"])
@pytest.mark.parametrize(
    ("case", "file", "verb"),
    [
        ("read", "violations", "read"),
        ("memcpy", "libc.so.6", "read"),
        ("write", "violations", "wrote to"),
    ],
)
def test_a_violation_aborts_with_one_line(violations, case, file, verb, place, handlers):
    assert violations.stock.run(case, PLACE=place, **handlers).status == 0
    outcome = violations.hardened.run(case, PLACE=place, **handlers)
    assert (outcome.status, outcome.facts) == (-signal.SIGABRT, {})
    secrets = "connection" if place == "globals" else "long-term"
    assert re.fullmatch(
        rf"harden: violation: the instruction at {file}\+0x\w+ {verb} 0x\w+ "
        rf"in the {place} of domain 'toy' \({secrets} secrets\)\n",
        outcome.errors,
    )


@pytest.mark.parametrize("case", ["read", "handler-read"])
def test_the_named_instruction_is_the_one_that_read(violations, case):
    assert violations.stock.run(case, PLACE="heap").status == 0
    errors = violations.hardened.run(case, PLACE="heap").errors
    address = re.findall(r"\+(0x\w+)", errors)[0]
    assert run("addr2line", "-fe", violations.stock.path, address).startswith(b"read_byte\n")


@pytest.mark.parametrize("case", ["crash-outside", "crash-inside", "sent-signal"])
def test_other_crashes_still_end_in_sigsegv(violations, case):
    outcome = violations.hardened.run(case)
    assert outcome == violations.stock.run(case)
    assert outcome.status == -signal.SIGSEGV


@pytest.mark.parametrize("case", ["crash-outside", "crash-inside"])
def test_other_crashes_reach_the_programs_handler(violations, case):
    stock, hardened = violations.facts(case, HANDLERS="1")
    assert hardened == stock == {"handled": signal.SIGSEGV, "address": 4096}


def test_it_stops_without_a_protection_key(violations, tmp_path):
    source = SOURCES / "runtime/take_keys.c"
    taker = build_library(tmp_path / "take_keys.so", source, "-Wl,-z,initfirst")
    environment = {"PLACE": "heap", "LD_PRELOAD": taker}
    assert violations.stock.run("read", **environment).status == 0
    assert_refuses(violations.hardened.run("read", **environment), "pkey_alloc failed")


def test_a_search_path_cannot_bring_back_the_stock_library(toy, violations):
    outcome = violations.hardened.run("read", PLACE="heap", LD_LIBRARY_PATH=toy.folder)
    assert outcome.status == -signal.SIGABRT
    assert "violation" in outcome.errors


def test_preloading_the_stock_library_is_refused(toy, violations):
    outcome = violations.hardened.run("read", PLACE="heap", LD_PRELOAD=toy.library)
    assert_refuses(outcome, "not the protected copy of libtoy.so")


@pytest.mark.parametrize("name", ["libtoy.so", "libharden-rt.so"])
def test_files_from_two_outputs_are_refused(hardened, violations, name, tmp_path):
    other = Toy(tmp_path, hardened, "-O1").pair("violations.c").hardened
    mixed = copy_output(violations.hardened, tmp_path / "mixed")
    shutil.copy(f"{other.path}.libs/{name}", f"{mixed.path}.libs/{name}")
    assert_refuses(mixed.run("read", PLACE="heap"), "not the protected copy of libtoy.so")
