"""`--on-violation log`: from a missed path, through review and a rebuild, to a clean run."""

import json
import re
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import testbins
from tests.support.processes import TIMEOUT, run
from tests.support.testbins import KEY, Pair, Program, Toy

pytestmark = pytest.mark.usefixtures("protection_keys")

LOG_MODE = "--on-violation", "log"
CLOSED = {"open-between": 0, "open-in-threads": 0}


@dataclass(frozen=True)
class Staged:
    toy: Toy
    pair: Pair
    outcome: testbins.Outcome
    log: Path


def log_of(output):
    return output.with_name(f"{output.name}.violations")


def violations(harden, log):
    return json.loads(run(harden, "show", log, "--format=json"))["violations"]


@pytest.fixture(scope="module", params=["", "-fno-plt", "-no-pie"])
def staged(request, hardened, tmp_path_factory):
    toy = Toy(tmp_path_factory.mktemp("toy"), hardened)
    pair = toy.pair("missed.c", *request.param.split())
    staging = hardened(pair.stock.path, "--model", toy.model, *LOG_MODE)
    return Staged(toy, pair, Program(staging, toy.folder).run("use"), log_of(staging))


@pytest.fixture
def rebuild(staged, hardened):
    def build(*options):
        arguments = "--model", staged.toy.model, "--profile", staged.log, *options
        return Program(hardened(staged.pair.stock.path, *arguments), staged.toy.folder)

    return build


def test_each_access_is_allowed_and_the_key_is_closed_again(staged):
    assert staged.pair.hardened.run("use").status == -signal.SIGABRT
    assert staged.outcome.status == 0
    assert staged.outcome.facts == staged.pair.stock.facts("use") | CLOSED
    assert re.fullmatch(
        "(harden: allowed and logged: the instruction .*\n)+", staged.outcome.errors
    )


def test_the_log_names_the_instruction_the_chain_and_the_object(harden, staged):
    def functions(violation):
        own = [
            hex(at - bool(depth)) for depth, (file, at) in enumerate(violation["calls"]) if not file
        ]
        return run("addr2line", "-fe", staged.pair.stock.path, *own).decode().split()[::2]

    found = violations(harden, staged.log)
    ends = [v for v in found if functions(v)[:2] == ["add_ends", "use"]]
    assert sorted(v["object"]["offset"] for v in ends) == [0, len(KEY) - 1]
    assert {(v["domain"], v["memory"], v["object"]["site"][0]) for v in ends} == {
        ("long-term", "heap", "libtoy.so")
    }
    assert any(v["admitted"] for v in found)
    # Four threads made 25,600 accesses there.
    assert sum("use_in_thread" in functions(v) for v in found) == 1
    text = run(harden, "show", staged.log).decode()
    assert re.search(r"at +the input\+0x\w+ +add_ends.*\n +called by +the input\+0x\w+ +use", text)
    assert re.search(r"byte 31 of \d+, allocated at libtoy.so\+0x\w+ +toy_load", text)


def test_the_rebuild_runs_without_a_fault(harden, staged, rebuild):
    expected = staged.pair.stock.facts("use") | CLOSED
    assert rebuild().facts("use") == expected
    checking = rebuild(*LOG_MODE)
    assert checking.facts("use") == expected
    assert violations(harden, log_of(checking.path)) == []
    assert run(harden, "show", log_of(checking.path)).endswith(b": no violations\n")
    run(harden, "verify", checking.path)


def test_gates_are_merged_hoisted_or_put_on_the_call(harden, rebuild):
    report = json.loads(run(harden, "show", rebuild().path, "--format=json"))
    own = [gate for gate in report["inner_gates"] if gate["file"] == "missed"]
    assert {gate["reason"] for gate in own} == {"logged"}
    forms = sorted((gate["near"].split("+")[0], gate["form"]) for gate in own)
    assert [form for name, form in forms if name == "add_ends"] == ["instructions"]
    assert [form for name, form in forms if name == "add_all"] == ["loop"]
    assert [form for name, form in forms if name == "first_of_copy"] == ["call"]
    assert "add_dense" not in dict(forms)


def test_the_same_memcpy_stays_closed_to_other_callers(staged, rebuild):
    assert staged.pair.stock.facts("parse")["pieces"] > 0
    outcome = rebuild().run("parse")
    assert (outcome.status, outcome.facts) == (-signal.SIGABRT, {})
    assert "the instruction at libc.so.6" in outcome.errors


@pytest.mark.parametrize("staged", [""], indirect=True)
class TestInputs:
    def harden(self, harden, staged, tmp_path, *options, program=None):
        arguments = program or staged.pair.stock.path, "-o", tmp_path / "out", *options
        command = [harden, "-q", "--model", staged.toy.model, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)

    def test_a_log_of_another_build_is_refused(self, harden, staged, tmp_path):
        other = staged.toy.pair("violations.c").stock.path
        result = self.harden(harden, staged, tmp_path, "--profile", staged.log, program=other)
        assert result.returncode == 2
        assert f"{staged.log}: was recorded with another build of {other}" in result.stderr

    @pytest.mark.parametrize(
        ("change", "words"),
        [
            (lambda text: text[:-20], "is not a record of a violation"),
            (lambda text: text.replace('"schema":1', '"schema":2'), "line 1: has schema 2"),
            (lambda text: "", "neither a profile nor a log"),
        ],
    )
    def test_a_damaged_log_is_refused(self, harden, staged, tmp_path, change, words):
        log = tmp_path / "log"
        log.write_text(change(staged.log.read_text()))
        result = self.harden(harden, staged, tmp_path, "--profile", log)
        assert (result.returncode, (tmp_path / "out").exists()) == (2, False)
        assert f"{log}: " in result.stderr
        assert words in result.stderr

    def test_an_access_that_can_have_no_gate_is_named(self, harden, staged, tmp_path):
        record = json.loads(staged.log.read_text().splitlines()[1])
        places = [["module.so", 16]], [["", 2**64 - 1]], [["libtoy.so", 2**64 - 1], ["", 0]]
        log = tmp_path / "log"
        lines = (json.dumps(record | {"calls": calls}, separators=(",", ":")) for calls in places)
        log.write_text("\n".join(lines))
        result = self.harden(harden, staged, tmp_path, "--profile", log)
        assert result.returncode == 0
        assert "module.so: the logged access at 0x10 can be given no gate" in result.stderr
        assert result.stderr.count("can be given no gate") == len(places)

    def test_the_log_can_lie_elsewhere(self, harden, staged, tmp_path):
        log = tmp_path / "elsewhere"
        result = self.harden(harden, staged, tmp_path, *LOG_MODE, "--violation-log", log)
        assert "protects nothing" in result.stderr
        assert Program(tmp_path / "out", staged.toy.folder).run("parse").status == 0
        assert {v["calls"][0][0] for v in violations(harden, log)} == {"libc.so.6"}

    def test_records_go_to_standard_error_if_the_log_cannot_be_opened(
        self, harden, staged, tmp_path
    ):
        self.harden(harden, staged, tmp_path, *LOG_MODE, "--violation-log", tmp_path / "no/log")
        outcome = Program(tmp_path / "out", staged.toy.folder).run("parse")
        assert outcome.status == 0
        assert "no/log: cannot open the log" in outcome.errors
        assert '\n{"kind":"harden-violation"' in outcome.errors


def test_a_missed_path_in_openssl(harden, hardened, authority, tmp_path):
    source = testbins.SOURCES / "leaky/server.c"
    server = testbins.build(tmp_path / "server", source, "-lssl", "-lcrypto")
    identity = authority.identity("rsa")

    def logged(*options):
        output = hardened(server, *LOG_MODE, *options)
        run(output, identity.certificate, identity.key, stdin=b"callback unseen-path 0\n")
        return log_of(output)

    log = logged()
    assert {(v["admitted"], v["calls"][0][0]) for v in violations(harden, log)} == {
        (True, "libcrypto.so.3")
    }
    assert violations(harden, logged("--profile", log)) == []
