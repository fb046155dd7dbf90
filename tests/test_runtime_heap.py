"""Where secrets are allocated, and what the protected heap promises."""

import signal
import subprocess

import pytest

from tests.support import product
from tests.support.processes import run
from tests.support.testbins import SOURCES, Toy, build

pytestmark = pytest.mark.usefixtures("protection_keys")

PLACES = ("key", "same-helper", "large", "global", "aligned")


@pytest.fixture(scope="module")
def toy(hardened, tmp_path_factory):
    return Toy(tmp_path_factory.mktemp("toy"), hardened, settings="results_fit_rax = true\n")


@pytest.fixture(scope="module")
def heap(toy):
    return toy.pair("heap.c")


def test_secrets_are_protected_and_the_rest_is_not(heap):
    assert heap.facts("placement") == (dict.fromkeys(PLACES, 1), dict.fromkeys(PLACES, 0))


@pytest.mark.parametrize("flags", [("-O0",), ("-fno-omit-frame-pointer",), ("-fno-plt",)], ids=str)
def test_callers_are_told_apart_in_other_builds(hardened, flags, tmp_path):
    heap = Toy(tmp_path, hardened, *flags).pair("heap.c")
    assert heap.hardened.facts("placement") == dict.fromkeys(PLACES, 0)


@pytest.mark.parametrize("limit", ["--memlock=0", f"--as={1 << 30}"])
def test_limits_do_not_weaken_placement(heap, limit):
    assert heap.hardened.facts("placement", under=(limit,)) == dict.fromkeys(PLACES, 0)


def test_freed_objects_are_wiped(heap):
    stock, hardened = heap.facts("wiping")
    assert stock["pieces"] > 0
    assert hardened["pieces"] == 0


def test_a_guard_page_ends_each_chunk(heap):
    stock, hardened = heap.facts("guards")
    assert not stock["after-small"]
    assert hardened == {"after-small": 1, "after-large": 1}


def test_anyone_may_resize_and_free_a_protected_object(heap):
    assert heap.facts("resizing") == ({"readable": 1}, {"readable": 0})


@pytest.mark.parametrize(
    ("case", "size"), [("double-free", "64"), ("double-free", "100000"), ("resize-freed", "")]
)
def test_reusing_a_freed_object_aborts(heap, case, size):
    outcome = heap.hardened.run(case, SIZE=size)
    assert outcome.status == -signal.SIGABRT
    assert outcome.errors.startswith("harden: a protected object was freed twice")


def test_secrets_stay_out_of_dumps_and_swap(heap):
    names = ("undumped", "locked", "undumped-in-child", "locked-in-child")
    assert heap.facts("flags") == (dict.fromkeys(names, 0), dict.fromkeys(names, 4))


def test_threads_share_objects_while_one_forks(heap):
    stock, hardened = heap.facts("fork-under-threads")
    assert hardened == stock == {"children": 30}


def test_short_lived_threads_leave_nothing_mapped(heap):
    stock, hardened = heap.facts("churn")
    assert hardened == stock == {"growth": 0}


def test_an_idle_thread_keeps_few_of_the_objects_that_it_freed(heap):
    assert heap.hardened.facts("idle-thread")["kept"] <= 20


def test_the_librarys_streams_are_buffered_in_protected_memory(heap):
    stock, hardened = heap.facts("streams")
    assert min(stock.values()) > 0
    assert hardened == {"while-open": 0, "after": 0}


def test_a_program_keeps_its_own_allocator(toy):
    stock, hardened = toy.pair("own_malloc.c", "-fno-builtin").facts("allocate")
    assert stock == {"own": 1, "freed": 1, "readable": 1}
    assert hardened == stock | {"readable": 0}


def test_a_stream_that_the_program_opened_is_wiped(harden, hardened, tmp_path):
    key = tmp_path / "key.pem"
    run("openssl", "genpkey", "-algorithm", "RSA", "-out", key)
    stock = build(tmp_path / "read_pem", SOURCES / "runtime/read_pem.c", "-lcrypto")

    def scan(program):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([program, key], **pipes) as process:
            assert process.stdout.readline() == b"ready\n"
            return product.scan(harden, process.pid, key)

    assert scan(stock).exposed > 0
    result = scan(hardened(stock))
    assert result.exposures() == []
    assert result.protected > 0
