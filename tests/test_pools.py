"""A pool hands keyed pieces to code that met only ordinary ones in the workload."""

import functools
import json
import signal

import pytest

from tests.support import memory, product
from tests.support.dialogue import dialogue
from tests.support.own_code import KEY, protect
from tests.support.processes import run
from tests.support.testbins import SOURCES, build

PLAIN = "note one\nnote two\nwhere\nreply 8\nquote 8\n"
# Pieces are replaced one by one unless the workload shows the free list in use.
RECYCLING = PLAIN + "drop\nnote three\n"
CASES = {
    "heap": (["-s"], RECYCLING),
    "unoptimised": (["-O0", "-no-pie", "-fno-pie"], RECYCLING),
    "mapped": (["-DMAPPED", "-s"], RECYCLING),
    "prepared": (["-DPREPARED", "-s"], RECYCLING),
    "pieces": (["-s"], PLAIN),
    "busy": (["-s"], RECYCLING + "drop\nnote more\n" * 300),
}
QUIET = [name for name in CASES if name != "busy"]

pytestmark = pytest.mark.usefixtures("protection_keys")


@pytest.fixture(scope="module")
def recycler(harden, tmp_path_factory):
    """`recycler(name, *options)` gives the stock and the hardened program."""

    @functools.cache
    def make(name, *options):
        flags, requests = CASES[name]
        folder = tmp_path_factory.mktemp(name)
        stock = build(folder / "recycler", SOURCES / "own/recycler.c", *flags)
        (folder / "requests").write_text(requests)
        return stock, protect(harden, stock, "--run={} traced < requests", *options)

    return make


@pytest.fixture
def serving(tmp_path):
    (tmp_path / "key").write_text(KEY)
    return lambda program: dialogue(program, "key", cwd=tmp_path)


def addresses(server):
    found = [int(word, 16) for word in server.ask("where").split()]
    return dict(zip(["key", "spare", "reply", "note"], found, strict=True))


def is_keyed(server, address):
    return any(part.key for part in memory.mappings(server.pid) if part.start <= address < part.end)


@pytest.mark.parametrize("name", CASES)
def test_public_code_works_on_keyed_pieces(harden, recycler, serving, tmp_path, name):
    seen = []
    for program in recycler(name):
        with serving(program) as server:
            server.ask("rekey 1")
            answer = server.ask("note again")
            assert answer == "AGAIN AGAIN A"
            keyed = is_keyed(server, addresses(server)["note"])
            seen.append((keyed, server.ask("quote 0")[:12]))
            assert product.scan(harden, server.pid, tmp_path / "key").open_keys == set()
            assert server.end() == (0, "")
    assert seen == [(keyed, b"AGAIN\0".hex()) for keyed in (False, True)]


def test_the_kernel_is_given_a_piece_among_many_keyed_mappings(recycler, serving):
    with serving(recycler("mapped")[1]) as server:
        server.ask("rekey 4000")
        assert server.ask("note again") == "AGAIN AGAIN A"
        assert is_keyed(server, addresses(server)["note"])


@pytest.mark.parametrize("name", QUIET)
@pytest.mark.parametrize(
    ("bug", "base", "target"),
    [("peek", None, "key"), ("reply", "reply", "key"), ("quote", "note", "spare")],
)
def test_bugs_are_still_stopped(recycler, serving, name, bug, base, target):
    ends = []
    for program in recycler(name):
        with serving(program) as server:
            at = addresses(server)
            ends.append((server.ask(f"{bug} {at[target] - at.get(base, 0)}"), *server.end()))
    stock, (leaked, status, errors) = ends
    assert stock == (KEY[:16].encode().hex(), 0, "")
    assert (leaked, status) == ("", -signal.SIGABRT)
    assert errors.startswith("harden: violation: ")


def test_a_violation_in_a_mapping_says_so(harden, recycler, serving):
    program = recycler("mapped", "--on-violation=log")[1]
    with serving(program) as server:
        server.ask(f"peek {addresses(server)['key']}")
        assert "in the mappings of" in server.end()[1]
    log = program.with_name(program.name + ".violations")
    record = json.loads(log.read_text().splitlines()[-1])
    assert (record["memory"], record["mapping"]) == ("globals", True)
    assert b"Read the mappings of" in run(harden, "show", log)


def test_busy_code_has_gates_and_needs_no_admission(recycler, serving):
    program = recycler("busy", "--on-violation=log")[1]
    log = program.with_name(program.name + ".violations")
    with serving(program) as server:
        server.ask("rekey 1")
        before = log.read_text()
        assert server.ask("note again") == "AGAIN AGAIN A"
        assert is_keyed(server, addresses(server)["note"])
        assert log.read_text() == before


@pytest.mark.parametrize("name", QUIET)
def test_only_a_pool_that_is_protected_whole_gets_a_warning(harden, recycler, name):
    report = json.loads(run(harden, "show", recycler(name)[1], "--format=json"))
    warned = any("protected whole" in warning["text"] for warning in report["warnings"])
    assert warned == (name != "pieces")
