"""What the runtime does for masked code: generators, signals, threads, forks and foreign code."""

import functools
import re
import signal

import pytest

from tests.support.testbins import SOURCES, Program, Toy, build_library

pytestmark = pytest.mark.usefixtures("protection_keys")

CANNOT_PROTECT = 126
SHARES = SOURCES / "runtime/shares.c"


@pytest.fixture(scope="module")
def toy(hardened, tmp_path_factory):
    return Toy(tmp_path_factory.mktemp("toy"), hardened, SHARES, options=("--mask",))


@pytest.fixture(scope="module")
def pair(toy):
    return functools.cache(toy.pair)


@pytest.fixture(scope="module")
def masked(pair):
    return pair("masked.c")


def switches(names):
    return dict.fromkeys(names.split(), "1")


def assert_stops(outcome, words):
    assert outcome.status == -signal.SIGABRT
    assert re.fullmatch(f"harden: .*{words}.*\n", outcome.errors)


@pytest.mark.parametrize("generator", ["aes", "xorshift", "rdrand"])
def test_no_share_recurs_in_handlers_or_threads(hardened, toy, masked, generator):
    options = ("--model", toy.model, "--mask", "--mask-generator", generator)
    program = Program(hardened(masked.stock.path, *options), toy.folder)
    assert masked.stock.facts("fresh") == {"stores": 1000, "repeats": 1998}
    assert program.facts("fresh") == {"stores": 1000, "repeats": 0}


@pytest.mark.parametrize("how", ["", "RAW", "IN_HANDLER", "RAW IN_HANDLER"])
def test_a_child_has_masks_of_its_own(masked, how):
    stock, hardened = masked.facts("forks", **switches(how))
    assert stock["repeats"] > 0
    assert hardened == {"stores": 999, "repeats": 0}


@pytest.mark.parametrize("how", ["", "ALTERNATE", "THREADED", "COPIES", "COPIES THREADED"])
def test_a_handler_never_sees_half_a_store(masked, how):
    stock, hardened = masked.facts("storm", **switches(how))
    assert hardened == stock == {"handled": 200, "torn": 0, "wrong": 0}


@pytest.mark.parametrize("how", ["", "TIMER"])
def test_threads_may_write_neighbouring_bytes(masked, how):
    stock, hardened = masked.facts("neighbours", **switches(how))
    assert hardened == stock == dict.fromkeys(("first", "second"), 1000003 % 256)


def test_foreign_code_gets_its_arguments_and_may_call_or_jump_back(masked):
    stock, hardened = masked.facts("foreign")
    assert hardened == stock == {"weighed": 9598762, "sorted": 40, "caught": 21}


def test_foreign_code_never_sees_the_callers_registers(masked):
    assert masked.facts("registers") == ({"kept": 1, "pieces": 5}, {"kept": 1, "pieces": 0})


def test_a_bad_address_for_the_kernel_stops_the_program(masked):
    assert masked.stock.facts("bad-address") == {"failed": -1}
    assert_stops(masked.hardened.run("bad-address"), r"libtoy\.so\+0x\w+ gave the kernel")


@pytest.mark.parametrize("limit", ["--memlock=0", f"--as={1 << 30}", f"--as={20 << 30}"])
def test_limits_do_not_weaken_masking(masked, limit):
    assert masked.hardened.facts("fresh", under=(limit,))["repeats"] == 0


@pytest.mark.parametrize(("takes_gs", "words"), [(1, "gs register"), (0, "control block")])
def test_it_does_not_start_without_what_it_needs(masked, takes_gs, words, tmp_path):
    source = SOURCES / "runtime/take_thread.c"
    taker = build_library(
        tmp_path / "take.so", source, "-Wl,-z,initfirst", f"-DTAKES_GS={takes_gs}"
    )
    assert masked.stock.run("foreign", LD_PRELOAD=taker).status == 0
    outcome = masked.hardened.run("foreign", LD_PRELOAD=taker)
    assert (outcome.status, outcome.facts) == (CANNOT_PROTECT, {})
    assert re.fullmatch(f"harden: .*{words}.*\n", outcome.errors)
