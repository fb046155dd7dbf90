"""Secrets in a program's own memory, found by a workload. Each run has a key that no trace saw."""

import functools
import json
import signal
import subprocess

import pytest

from tests.support import memory, product
from tests.support.dialogue import dialogue
from tests.support.own_code import KEY, TRACED_KEY, protect
from tests.support.processes import TIMEOUT, run
from tests.support.testbins import SOURCES, build

KINDS = ["heap", "stream", "environment", "frame", "global", "thread", "shared", "pool"]
BUILDS = {
    "pie": ("-s",),
    "fixed": ("-O0", "-no-pie", "-fno-pie", "-s"),
    "main": ("-DIN_MAIN", "-O3", "-fcf-protection", "-fstack-protector-all", "-Wl,-z,now"),
}
CASES = [(name, kind) for name in ("pie", "fixed") for kind in KINDS] + [("main", "main")]

pytestmark = pytest.mark.usefixtures("protection_keys")
every_holder = pytest.mark.parametrize(("name", "kind"), CASES)


def schedule(key):
    state, result = 1, bytearray()
    for index in range(64):
        state = (state * 33 + ord(key[index % 32])) % 2**32
        result.append((state ^ state >> 8) % 256)
    return bytes(result)


@pytest.fixture(scope="module")
def holders(harden, tmp_path_factory):
    """`holders(name)` gives the stock and the hardened program."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        stock = build(folder / "holders", SOURCES / "own/holders.c", *BUILDS[name])
        (folder / "requests").write_text("mac one\nwhere\nreply 8\nmac two\n")
        kinds = [kind for own, kind in CASES if own == name]
        runs = [f"--run={{}} {kind} traced < requests" for kind in kinds]
        variable = ["--secret=env:HOLDER_KEY"] * ("environment" in kinds)
        return stock, protect(harden, stock, *runs, *variable)

    return make


@pytest.fixture
def serving(tmp_path):
    (tmp_path / "key").write_text(KEY)
    (tmp_path / "schedule").write_bytes(schedule(KEY))

    def start(program, kind):
        variable = {"HOLDER_KEY": KEY} if kind == "environment" else {}
        return dialogue(program, kind, "key", cwd=tmp_path, **variable)

    return start


@every_holder
def test_no_copy_is_exposed(harden, holders, serving, tmp_path, name, kind):
    answers, scans = [], []
    for program in holders(name):
        with serving(program, kind) as server:
            answers.append([server.ask("mac " + text) for text in ("a", "b" * 200)])
            scans.append(product.scan(harden, server.pid, tmp_path / "key", tmp_path / "schedule"))
            assert server.end() == (0, "")
    stock, hardened = scans
    assert answers[0] == answers[1]
    assert stock.exposed >= 2
    assert hardened.exposures() == []
    assert hardened.protected >= 2
    assert hardened.open_keys == set()


@every_holder
def test_code_that_no_trace_ran_still_reaches_the_key(holders, serving, tmp_path, name, kind):
    with serving(holders(name)[1], kind) as server:
        assert server.ask("check") == str(sum(KEY.encode()))
        assert server.ask("save") == "32"
        assert server.end() == (0, "")
    assert (tmp_path / "saved").read_text() == KEY


@every_holder
@pytest.mark.parametrize("bug", ["peek", "dump"])
def test_a_read_at_a_chosen_address_is_stopped(holders, serving, name, kind, bug):
    stock, hardened = holders(name)
    with serving(stock, kind) as server:
        leaked = server.ask(f"{bug} {server.ask('where').split()[0]}")
        assert leaked in (KEY, KEY[:16].encode().hex())
    with serving(hardened, kind) as server:
        server.ask("check")
        assert server.ask(f"{bug} {server.ask('where').split()[0]}") == ""
        status, errors = server.end()
    assert status == -signal.SIGABRT
    assert errors.startswith("harden: violation: ")


@pytest.mark.parametrize("name", ["pie", "fixed"])
@pytest.mark.parametrize("kind", ["heap", "pool"])
def test_an_over_read_finds_no_key(holders, serving, name, kind):
    stock, hardened = holders(name)
    with serving(stock, kind) as server:
        assert KEY.encode().hex() in server.ask("reply 256")
    with serving(hardened, kind) as server:
        leaked = server.ask("reply 256")
    assert len(leaked) == 512
    assert KEY[:8].encode().hex() not in leaked


def test_the_report_names_each_holder_and_what_was_sent(harden, holders):
    output = holders("pie")[1]
    program = json.loads(run(harden, "show", output, "--format=json"))["program"]
    expected = {
        "heap",
        "stream",
        "environment",
        "frame",
        "global",
        "thread-local",
        "mapping",
        "pool",
    }
    assert {secret["memory"] for secret in program["secrets"]} == expected
    assert all(secret["protected"] for secret in program["secrets"])
    assert {(sent["to"], sent["copy"]) for sent in program["sent"]} == {("standard output", False)}
    assert b"Sent out, and public from there" in run(harden, "show", output)
    assert b"No problems" in run(harden, "verify", output)


def test_a_workload_that_leaks_the_key_is_named(harden, tmp_path):
    stock = build(tmp_path / "holders", SOURCES / "own/holders.c")
    (tmp_path / "traced").write_text(TRACED_KEY)
    command = [
        harden,
        stock,
        "-o",
        "out",
        "--secret=file:traced",
        "--run=echo save | {} heap traced",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 0
    assert "sent a secret itself to a file" in result.stderr
    assert TRACED_KEY not in result.stderr + (tmp_path / "out.libs/harden.json").read_text()


def test_a_secret_in_the_c_library_is_named_and_that_is_not_bundled(harden, tmp_path):
    stock = build(tmp_path / "borrower", SOURCES / "own/borrower.c")
    program = protect(harden, stock, "--run={} traced")
    assert b"(libc.so.6) is not protected" in run(harden, "show", program)
    assert not (tmp_path / f"{program.name}.libs/libc.so.6").exists()
    assert run(program, "traced", cwd=tmp_path) == b"16\n"


def test_merged_profiles_protect_what_each_saw_and_give_the_same_bytes(harden, serving, tmp_path):
    stock = build(tmp_path / "holders", SOURCES / "own/holders.c", "-s")
    (tmp_path / "traced").write_text(TRACED_KEY)
    for kind in ("heap", "shared"):
        workload = f"--run=echo mac a | {{}} {kind} traced"
        run(harden, "trace", stock, workload, "--secret=file:traced", "-o", kind, cwd=tmp_path)
    outputs = []
    for _ in range(2):
        run(harden, stock, "-o", "out", "--profile=heap", "--profile=shared", cwd=tmp_path)
        files = [tmp_path / "out", *sorted((tmp_path / "out.libs").iterdir())]
        outputs.append([file.read_bytes() for file in files])
    assert outputs[0] == outputs[1]
    for kind in ("heap", "shared"):
        with serving(tmp_path / "out", kind) as server:
            found = product.scan(harden, server.pid, tmp_path / "key")
        assert (found.exposed, found.protected) == (0, 1)


def test_a_logged_access_gets_a_gate_in_the_next_build(harden, serving, tmp_path):
    stock = build(tmp_path / "holders", SOURCES / "own/holders.c")
    workload = "--run=echo mac a | {} heap traced"
    for options in (["--on-violation=log"], ["--profile=holders.protected.violations"]):
        with serving(protect(harden, stock, workload, *options), "heap") as server:
            assert server.ask(f"dump {server.ask('where').split()[0]}") == KEY
            status, errors = server.end()
        assert status == 0
        assert ("allowed and logged" in errors) == (options == ["--on-violation=log"])


@pytest.mark.parametrize("flags", ["-O0", "-O2"])
def test_one_line_reader_serves_a_key_and_a_prompt(harden, tmp_path, flags):
    stock = build(tmp_path / "lines", SOURCES / "own/lines.c", flags, "-s")
    hardened = protect(harden, stock, "--run=echo hello | {} traced")
    (tmp_path / "key").write_text(KEY + KEY[::-1] + "\n")
    seen = []
    for program in (stock, hardened):
        with dialogue(program, "key", cwd=tmp_path) as server:
            key_at, text_at, *answer = server.ask("a prompt that no trace saw").split()
            parts = memory.mappings(server.pid)
            keys = [
                next(part.key for part in parts if part.start <= int(at, 16) < part.end)
                for at in (key_at, text_at)
            ]
            found = product.scan(harden, server.pid, tmp_path / "key")
            seen.append((answer, [key != 0 for key in keys], found.exposed > 0, found.open_keys))
    assert seen[0] == (seen[1][0], [False, False], True, set())
    assert seen[1][1:] == ([True, False], False, set())


CROSSINGS = [
    "exceptions",
    "jumps",
    "threads",
    "processes",
    "signals",
    "numbers",
    "vectors",
    "strings",
    "one-shot",
]


@pytest.fixture(scope="module", params=["every case traced", "no case traced"])
def crossings(request, harden, tmp_path_factory):
    folder = tmp_path_factory.mktemp("crossings")
    stock = build(folder / "crossings", SOURCES / "own/crossings.cc", "-s", compiler="c++")
    (folder / "key").write_text(KEY)
    cases = " ".join(CROSSINGS) if request.param == "every case traced" else ""
    return stock, protect(harden, stock, f"--run={{}} traced {cases}")


@pytest.mark.parametrize("case", [*CROSSINGS, "uncaught"])
def test_control_crosses_gates_as_before(harden, crossings, case):
    gates = json.loads(run(harden, "show", crossings[1], "--format=json"))["program"]["gates"]
    assert {"opens", "closes"} <= {gate["effect"] for gate in gates}
    stock, hardened = (
        subprocess.run(
            ["prlimit", "--core=0", program, "key", case, "numbers"],
            cwd=program.parent,
            capture_output=True,
            timeout=TIMEOUT,
        )
        for program in crossings
    )
    assert stock.returncode == (-signal.SIGABRT if case == "uncaught" else 0)
    assert (hardened.returncode, hardened.stderr) == (stock.returncode, stock.stderr)
    assert hardened.stdout == stock.stdout
