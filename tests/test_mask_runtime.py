"""What the runtime does for masked code: generators, signals, threads, forks and foreign code."""

import functools
import json
import re
import signal

import pytest

from tests.support.processes import run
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


@pytest.mark.parametrize("how", ["", "ALTERNATE", "THREADED", "COPIES THREADED"])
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


@pytest.mark.parametrize("case", ["arguments", "results", "pointers", "destructors", "backtraces"])
def test_gates_give_the_stock_answers(pair, case):
    stock, hardened = pair("gates.c", "-rdynamic").facts(case)
    assert hardened == stock != {}


@pytest.mark.parametrize("case", ["exceptions", "thread-exits", "cancellations"])
def test_unwinding_crosses_masked_frames(pair, case):
    stock, hardened = pair("unwinding.cc").facts(case)
    assert stock["cleanups"] > 0
    assert hardened == stock | {"readable": 0, "drift": 0}


@pytest.mark.parametrize("case", ["nest", "jump-to-hook", "throw-outside", "storm"])
def test_the_long_term_key_is_open_only_where_it_is_needed(pair, case):
    stock, hardened = pair("levels.cc").facts(case)
    where_open = [name for name in stock if name.startswith("open-")]
    assert any(stock[name] for name in where_open)
    assert hardened == stock | dict.fromkeys(where_open, 0)


def test_allocations_find_their_heap_through_masked_frames(pair):
    violations = pair("violations.c")
    assert violations.stock.run("read", PLACE="heap").status == 0
    assert_stops(violations.hardened.run("read", PLACE="heap"), "in the heap .*long-term secrets")


def test_a_coroutine_inside_the_domain_stops_the_program(masked):
    assert masked.stock.facts("coroutine") == {"sorted": 40}
    assert_stops(masked.hardened.run("coroutine"), "coroutine's stack")


def test_a_log_names_original_addresses(hardened, toy, masked):
    options = ("--model", toy.model, "--mask", "--on-violation", "log")
    staged = hardened(masked.stock.path, *options)
    assert Program(staged, toy.folder).facts("registers")["kept"] == 1
    records = map(json.loads, staged.with_suffix(".violations").read_text().splitlines()[1:])
    file, address = next(record["calls"][0] for record in records)
    assert file == "libtoy.so"
    assert run("addr2line", "-fe", toy.library, hex(address)).startswith(b"shares_call_holding\n")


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
