"""What `harden trace` records of `testbins/traced` and of ccrypt, and how it fails."""

import functools
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import tracing
from tests.support.processes import TIMEOUT, is_alive, run, wait_until
from tests.support.testbins import SOURCES, build

KEY = "QzKvXwJqZkVxWjqzkvxwjQZKVXWJzqvk"
FROM_FILE = ("--secret", "file:key")
CCRYPT = Path("/usr/bin/ccrypt")
LIBC = Path("/lib/x86_64-linux-gnu/libc.so.6")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user or root")


@pytest.fixture(scope="module")
def programs():
    # Other users must be able to run them.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)

        @functools.cache
        def built(name, *flags):
            output = Path(folder, "".join((name, *flags)))
            return build(output, SOURCES / f"traced/{name}.c", "-pthread", *flags)

        yield built


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        Path(name, "key").write_text(KEY + "\n")
        Path(name, "other").write_text("nothing that anybody would want to hide\n")
        yield Path(name)


@pytest.fixture
def trace(harden, programs, folder):
    def traced(command, *options, program=("holders",)):
        options = options or FROM_FILE
        return tracing.trace(harden, programs(*program), folder, "--run", command, *options)

    return traced


class TestHolders:
    @pytest.mark.parametrize(
        ("case", "holders"),
        [
            ("heap", {"heap:secret_block"}),
            ("frame", {"frame:frame"}),
            ("jumped", {"frame:jumped"}),
            ("global", {"global:global_key"}),
            ("thread", {"thread-local:32"}),
            ("mapping", {"mapping:mapping"}),
            ("stream", {"stream:stream", "heap:secret_block"}),
            ("grown", {"heap:secret_block", "heap:grown"}),
            ("looked_up", {"global:global_key", "heap:secret_block"}),
        ],
    )
    def test_a_key_from_a_file(self, trace, case, holders):
        assert trace(f"{{}} {case}").secret_holders() == holders

    @pytest.mark.parametrize("flag", ["-static", "-static-pie", "-no-pie", "-O0"])
    def test_other_builds(self, trace, flag):
        cases = "for case in heap frame thread neighbour; do {} $case; done"
        traced = trace(cases, program=("holders", flag))
        assert traced.secret_holders() == {"heap:secret_block", "frame:frame", "thread-local:32"}
        assert any(touch[0] == "measure" for touch in traced.touches("heap:public_block"))
        assert not any("measure" in touch for touch in traced.touches("heap:secret_block"))

    @pytest.mark.parametrize(
        ("command", "spec", "holders"),
        [
            ("{} input < other", "stdin", {"standard-input", "heap:secret_block"}),
            ("{} random_key", "random", {"heap:secret_block"}),
            ("{} named", "symbol:named_key", {"global:named_key", "heap:secret_block"}),
            ("{} global", "symbol:global_other", {"global:global_other"}),
            ("{} frame", "arg:read_file:1:32", {"frame:frame"}),
            ("{} heap", "file:*/../[j-l]?y", {"heap:secret_block"}),
            (
                "PASSWORD=hunter2 {} environment",
                "env:PASSWORD",
                {"environment:PASSWORD", "heap:environment"},
            ),
            ("mv key real; ln -s real key; {} heap", "file:key", {"heap:secret_block"}),
        ],
    )
    def test_sources(self, trace, folder, command, spec, holders):
        (folder / "sub").mkdir()
        assert trace(command, "--secret", spec).secret_holders() == holders

    def test_who_touched_what(self, trace):
        traced = trace("{} frame")
        assert {touch[:3] for touch in traced.touches("frame:frame")} == {
            ("read_file", "frame", "main")
        }
        assert {("read_file", "frame"), ("frame", "frame")} <= traced.pairs("reaches")
        assert ("frame", "main") in traced.pairs("calls")
        assert ("main", "frame") in traced.pairs("indirect")
        assert "frame" in {traced.symbol(at) for at, _ in traced.profile["blocks"]}
        costs = [cost for at, cost in traced.profile["costs"] if traced.symbol(at) == "frame"]
        assert [calls for calls, _ in costs] == [1]


class TestOutput:
    def test_what_is_sent_is_public_and_listed(self, trace):
        traced = trace("{} sent")
        assert traced.secret_holders() == {"global:global_key"}
        outlets = {(o["to"], o["copy"], o["bytes"]) for o in traced.summary["outlets"]}
        assert outlets == {("standard output", False, 32), ("a file", False, 32)}
        assert {traced.symbol(at) for at in traced.profile["workers"]} == {"mix"}

    def test_what_stays_behind_is_secret_even_after_sigkill(self, trace):
        assert "heap:secret_block" in trace("{} kept; test $? = 137").secret_holders()

    def test_a_leak_is_marked(self, harden, trace):
        text = run(harden, "show", trace("{} leaked").path).decode()
        assert "32 bytes with a PLAIN COPY to standard error" in text

    def test_a_public_file_is_no_outlet(self, trace):
        outlets = trace("{} sent", *FROM_FILE, "--public", "file:result").summary["outlets"]
        assert [outlet["to"] for outlet in outlets] == ["standard output"]

    def test_a_public_variable_holds_no_secret(self, trace):
        traced = trace("{} looked_up", *FROM_FILE, "--public", "symbol:global_key")
        assert traced.secret_holders() == set()


class TestValues:
    SENDING = "(printf 'PASS '; cat key) > line; {} received < line"
    HOLDERS = frozenset({"heap:secret_block", "heap:received"})

    def test_a_secret_is_known_after_other_programs_passed_it_on(self, trace):
        assert trace(self.SENDING).secret_holders() == self.HOLDERS

    def test_an_argument_is_followed_back_in_a_second_run(self, trace):
        traced = trace(self.SENDING, "--secret", "arg:check_password:0:text")
        assert traced.secret_holders() == self.HOLDERS
        assert "again" in traced.said
        assert KEY not in traced.path.read_text()

    def test_the_first_run_counts_if_the_second_fails(self, trace):
        traced = trace(
            f"mkdir once || exit; {self.SENDING}", "--secret", "arg:check_password:0:text"
        )
        assert traced.secret_holders() == self.HOLDERS
        assert "make them repeatable" in traced.said

    def test_a_secret_that_changes_between_runs_is_warned_of(self, trace):
        traced = trace(
            f"echo $$-QzKvXwJq > key; {self.SENDING}", "--secret", "arg:check_password:0:text"
        )
        assert "the same throw-away secret" in traced.said


class TestPools:
    @pytest.mark.parametrize(
        ("case", "holder"),
        [("bump", "pool:bumping"), ("recycle", "global:arena"), ("parse", "global:arena")],
    )
    def test_only_a_plain_allocator_is_split(self, trace, case, holder):
        traced = trace(f"{{}} {case}", program=("pools",))
        assert traced.secret_holders() == {holder}
        assert len(traced.summary["holders"]) == 1


class TestServers:
    @pytest.mark.parametrize(
        "command",
        [
            "{} fork close limit system",
            "{} seccomp",
            "{} exec close again",
            "{} daemon serve; until test -e pid; do sleep 0.05; done; kill $(cat pid)",
            pytest.param("mkdir jail; ln key jail/key; {} chroot nobody", marks=as_root),
            pytest.param("{} nobody exec", marks=as_root),
            pytest.param("setpriv --reuid=65534 {}", marks=as_root),
        ],
    )
    def test_the_secret_is_seen(self, trace, command):
        assert trace(command, program=("confined",)).secret_holders() == {"heap:keep"}

    @as_root
    def test_a_file_that_appears_in_another_root(self, trace):
        command = "mkdir jail; mkfifo jail/key; cat other > jail/key & {} chroot"
        traced = trace(command, "--secret", "file:jail/*", program=("confined",))
        assert traced.secret_holders() == {"heap:keep"}

    def test_a_daemon_is_ended_afterwards(self, trace, folder):
        trace("{} daemon serve", program=("confined",))
        assert not is_alive(int((folder / "pid").read_text()))

    def test_an_interruption_leaves_nothing_behind(self, harden, programs, folder):
        command = [harden, "trace", programs("confined"), *FROM_FILE, "-o", "profile.json"]
        workload = "echo {} > launcher; {} daemon serve; sleep 100"
        with subprocess.Popen([*command, "--run", workload], cwd=folder) as process:
            wait_until((folder / "pid").exists, "the daemon")
            process.send_signal(signal.SIGTERM)
            assert process.wait(TIMEOUT) == -signal.SIGTERM
        assert not is_alive(int((folder / "pid").read_text()))
        assert not Path((folder / "launcher").read_text().strip()).exists()
        assert sorted(os.listdir(folder)) == ["key", "launcher", "other", "pid"]

    def test_a_sysroot_gives_the_libraries(self, harden, programs, folder):
        libraries = folder / "root/lib/x86_64-linux-gnu"
        libraries.mkdir(parents=True)
        shutil.copy(LIBC, libraries)
        shutil.copy(LIBC.with_name("ld-linux-x86-64.so.2"), libraries)
        (folder / "root/lib64").symlink_to("lib/x86_64-linux-gnu")
        command = (
            "{} exec daemon serve; until test -e pid; do sleep 0.05; done; "
            "cp /proc/$(cat pid)/maps maps; kill $(cat pid)"
        )
        options = (*FROM_FILE, "--sysroot", "root", "--run", command)
        traced = tracing.trace(harden, programs("confined"), folder, *options)
        assert traced.secret_holders() == {"heap:keep"}
        assert str(libraries / LIBC.name) in (folder / "maps").read_text()


class TestMistakes:
    @pytest.mark.parametrize(
        ("command", "spec", "words"),
        [
            ("{} unknown", "file:key", ["failed (exit status: 3)", "holders: no such case"]),
            ("holders heap", "file:key", ["has no {}"]),
            ("test -x {}", "file:key", ["never ran the launcher"]),
            ("{} heap", "file:absent", ["--secret file:absent", "never read"]),
            ("PASSWORD=x {} heap", "env:PASSWORD", ["--secret env:PASSWORD", "never read"]),
            ("{} heap", "key", ["--secret key", "file:GLOB"]),
            ("{} heap", "arg:mix:0", ["arg:FUNCTION:INDEX:LENGTH"]),
            ("{} heap", "arg:mix:12:8", ["INDEX"]),
            ("{} heap", "arg:absent:0:8", ["arg:absent:0:8", "no loaded file has a function"]),
            ("{} heap", "arg:holders+0xffffff:0:8", ["no code there"]),
            ("{} heap", "symbol:mix", ["symbol:mix", "no variable"]),
        ],
    )
    def test_an_error_says_what_is_wrong(self, harden, programs, folder, command, spec, words):
        (folder / "profile.json").write_text("earlier")
        result = tracing.attempt(
            harden, programs("holders"), folder, "--run", command, "--secret", spec
        )
        assert result.returncode == 2
        assert [word for word in words if word not in result.stderr] == []
        assert (folder / "profile.json").read_text() == "earlier"

    def test_a_profile_of_another_build_is_refused(self, harden, trace, programs):
        other = programs("holders", "-O0")
        command = [harden, "show", other, "--profile", trace("{} heap").path]
        result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
        assert result.returncode == 2
        assert f"another build of {other}" in result.stderr

    @pytest.mark.parametrize(
        ("field", "value", "word"),
        [("schema", 2, "upgrade"), ("files", [], "damaged"), ("workers", [[9, 0]], "damaged")],
    )
    def test_a_damaged_profile_is_refused(self, harden, trace, field, value, word):
        traced = trace("{} heap")
        traced.path.write_text(json.dumps(traced.profile | {field: value}, indent=1))
        result = subprocess.run([harden, "show", traced.path], capture_output=True, text=True)
        assert result.returncode == 2 and word in result.stderr


def test_ccrypt(harden, folder):
    (folder / "plain").write_bytes(os.urandom(3200))
    workloads = ("--run", "{} -e -k key < plain > sealed", "--run", "{} -d -k key < sealed > back")
    result = tracing.attempt(harden, CCRYPT, folder, *FROM_FILE, *workloads)
    assert result.returncode == 0, result.stderr
    assert (folder / "back").read_bytes() == (folder / "plain").read_bytes()
    summary = json.loads(result.stdout)
    kinds = {(holder["kind"], holder["copy"]) for holder in summary["holders"]}
    assert kinds >= {("stream", True), ("heap", True), ("heap", False), ("frame", False)}
    assert {(o["to"], o["copy"]) for o in summary["outlets"]} == {("standard output", False)}
    assert json.loads(run(harden, "show", folder / "profile.json", "--format=json")) == summary
    assert KEY not in (folder / "profile.json").read_text()
    page = (SOURCES.parent / "docs/commands.md").read_text()
    fields = [*summary, *summary["files"][0], *summary["holders"][0], *summary["outlets"][0]]
    assert [name for name in fields if f"`{name}`" not in page] == []
