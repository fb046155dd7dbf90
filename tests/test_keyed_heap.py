"""With `--keyed-heap=all`, correct programs work as before, on a heap that keeps its promises."""

import functools
import json
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.keyed import ALL, KEY_BITS, build_pair, build_stock, violation
from tests.support.keyless import build_key_filter, launcher
from tests.support.processes import TIMEOUT, run
from tests.support.testbins import SOURCES, Program, build, build_library

FIXED = ("-fno-pie", "-no-pie")
CLEAR_MESSAGE = r"harden: .*(address space|mappings).*\n"


@pytest.fixture(scope="module")
def pair(hardened, tmp_path_factory):
    @functools.cache
    def make(name, *flags):
        return build_pair(tmp_path_factory.mktemp("keyed"), hardened, name, *flags)

    return make


@pytest.fixture
def heap(pair):
    return pair("heap.c", "-fno-builtin")


def test_fresh_memory_shows_no_old_contents(heap):
    stock, hardened = heap.facts("fresh")
    assert stock["allocated"] and stock["grown"]
    assert hardened == {"allocated": 0, "grown": 0}


def test_neighbours_never_share_a_key(heap):
    stock, hardened = heap.facts("neighbours")
    assert stock["alike"] > 100_000
    assert hardened["touching"] > 50_000
    assert hardened["alike"] == 0
    assert hardened["keys"] >= 64


def test_keys_differ_from_run_to_run(heap):
    keys = {heap.hardened.facts("address")["object"] & KEY_BITS for _ in range(12)}
    assert len(keys) > 4


@pytest.mark.parametrize(
    "case",
    ["family", "resizing", "impossible", "shared-with-libc", "aligned-reads", "generous-limits"],
)
def test_the_heap_serves_as_the_c_librarys_does(heap, case):
    stock, hardened = heap.facts(case)
    assert hardened == stock != {}


def test_no_protection_keys_are_needed(heap, tmp_path):
    keyless = Program(launcher(heap.hardened.path, build_key_filter(tmp_path)), tmp_path)
    assert keyless.facts("fresh") == {"allocated": 0, "grown": 0}


def assert_fails_cleanly(outcome):
    if outcome.errors:
        assert re.fullmatch(CLEAR_MESSAGE, outcome.errors)
        assert outcome.status > 0 or outcome.status == -signal.SIGABRT
    else:
        assert (outcome.status, outcome.facts) == (0, {"refused": 1, "lost": 0})


@pytest.mark.parametrize(
    ("space", "size"), [(1 << 26, 4000), (1 << 28, 100_000), (1 << 32, 1 << 24), (1 << 44, 1 << 30)]
)
def test_running_out_of_address_space(heap, space, size):
    limit = space // size + 1
    outcome = heap.hardened.run("exhaust", under=(f"--as={space}",), SIZE=size, LIMIT=limit)
    assert_fails_cleanly(outcome)


@pytest.mark.parametrize("size", [4000, 1 << 20])
def test_running_out_of_mappings(heap, size):
    if int(Path("/proc/sys/vm/max_map_count").read_text()) > 1 << 21:
        pytest.skip("this machine allows too many mappings to take them all")
    outcome = heap.hardened.run("exhaust-mappings", SIZE=size, LIMIT=2000)
    # The heap may have all the mappings that it needs.
    if (outcome.status, outcome.facts) != (0, {"refused": 0, "lost": 0}):
        assert_fails_cleanly(outcome)


@pytest.mark.parametrize("flags", [(), ("-O0",), FIXED], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        "switches",
        "computed-gotos",
        "long-jumps",
        "signals",
        "callbacks",
        "live-flags",
        "early-exit",
    ],
)
def test_control_flow_is_kept_and_checked(pair, case, flags):
    flow = pair("flow.c", *flags)
    stock, hardened = flow.facts(case, STEPS="64")
    assert hardened == stock
    assert "total" in flow.stock.facts(case, STEPS="65")
    assert violation(flow.hardened.run(case, STEPS="65")).kind == "overflow"


@pytest.mark.parametrize(
    "case",
    [
        "threads",
        "forks",
        "forks-without-handlers",
        "forks-without-descriptors",
        "forks-with-handlers",
        "forks-among-threads",
        "daemonises",
        "spawns",
    ],
)
def test_threads_share_a_heap_and_processes_do_not(pair, case):
    assert pair("processes.c").facts(case) == ({"finished": 1}, {"finished": 1})


@pytest.mark.parametrize("case", ["overflows-in-thread", "overflows-in-child"])
def test_threads_and_children_are_checked(pair, case):
    processes = pair("processes.c")
    assert processes.stock.facts(case)
    outcome = processes.hardened.run(case)
    assert violation(outcome).object == (outcome.facts["object"], 32)


@pytest.mark.parametrize("case", ["forms", "impossible", "exceptions", "containers"])
def test_cxx_works(pair, case):
    stock, hardened = pair("objects.cc").facts(case)
    assert hardened == stock != {}


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        ("overflows-in-handler", "overflow"),
        ("keeps-a-reference", "use after free"),
        ("appends-too-much", "overflow"),
        ("deletes-twice", "double free"),
    ],
)
def test_cxx_bugs_are_stopped(pair, case, kind):
    objects = pair("objects.cc")
    assert objects.stock.run(case).status == 0
    assert violation(objects.hardened.run(case)).kind == kind


def test_the_report_names_the_checked_files(harden, tmp_path):
    stock = build_stock(tmp_path, "flow.c", "-Wl,--no-as-needed", "-lz", "-lm", "-lgcc_s")
    report = json.loads(run(harden, stock, "-o", tmp_path / "out", ALL, "--format", "json"))
    assert report["keyed_heap"]["scope"] == "all"
    files = json.dumps(report["keyed_heap"]["files"])
    assert "flow" in files and "libz.so" in files
    assert not re.search(r"lib(c|m|gcc_s)\.so", files)


@pytest.fixture
def refusal(harden, tmp_path):
    def message(stock, *options):
        output = tmp_path / "refused"
        command = [harden, stock, "-o", output, *options]
        result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
        assert result.returncode == 2
        assert not output.exists()
        text = result.stderr.replace(str(tmp_path), "")
        assert "keyed" in text
        return text

    return message


@pytest.mark.parametrize("scope", [ALL, "--keyed-heap"])
def test_what_cannot_be_combined_is_refused(refusal, tmp_path, scope):
    stock = build_stock(tmp_path, "flow.c", "-Wl,--no-as-needed", "-lz")
    assert "--mask" in refusal(stock, scope, "--mask")
    assert "--sandbox" in refusal(stock, scope, "--sandbox=libz.so.1", "--run={} switches")


def test_a_static_program_is_refused(refusal, tmp_path):
    assert "dynamically linked" in refusal(build_stock(tmp_path, "flow.c", "-static"), ALL)


def test_a_library_is_refused(refusal, tmp_path):
    library = build_library(tmp_path / "libtoy.so", SOURCES / "toy/toy.c")
    assert "the program that loads it" in refusal(library, ALL)


def test_a_program_with_its_own_allocator_is_refused(refusal, tmp_path):
    sources = (SOURCES / name for name in ("runtime/own_malloc.c", "runtime/probe.c", "toy/toy.c"))
    assert "malloc" in refusal(build(tmp_path / "program", *sources), ALL)
