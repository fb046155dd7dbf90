"""The main command and `show`, as a user or a script meets them."""

import contextlib
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import termios
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import processes
from tests.support.nginx import NGINX
from tests.support.product import ROOT, cached_profile
from tests.support.programs import (
    MODULE,
    USES_OPENSSL,
    build,
    bundled,
    copy_with_libraries,
    libraries_of,
    loaded_copies,
)

TRACE_TIMEOUT = 900

# Root may write anywhere, until it gives up the capability.
BOUND_BY_MODES = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []

ODD_NAMES = ["two words", 'it\'s "so"', "red\x1b[31m", "clé-鍵", "a:b;c", "-dash", "line\nbreak"]


@pytest.fixture
def call(harden, hardened, tmp_path):
    """Runs harden in the test's folder, with the system's OpenSSL already traced."""
    hardened(NGINX)

    def run(*arguments, before=(), **variables):
        return subprocess.run(
            [*before, harden, *arguments],
            cwd=tmp_path,
            env=os.environ | {name: str(value) for name, value in variables.items()},
            capture_output=True,
            text=True,
            timeout=TRACE_TIMEOUT,
        )

    return run


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build(tmp_path_factory.mktemp("program") / "program", USES_OPENSSL)


@pytest.fixture(scope="module")
def brief(tmp_path_factory):
    """Options that cut the trace to one workload, for the tests that need an empty cache."""
    text = (ROOT / "analysis/models/openssl.toml").read_text()
    text, count = re.subn(r"(?m)^workloads = \[[^]]*\]", 'workloads = ["symmetric"]', text)
    assert count == 1
    model = tmp_path_factory.mktemp("model") / "brief.toml"
    model.write_text(text)
    return "--model", model


@pytest.fixture
def earlier(hardened, tmp_path):
    """An output of an earlier run, in the test's folder."""
    return copy_with_libraries(hardened(NGINX), tmp_path)


def snapshot(folder):
    """All that is in a folder, hidden or not."""
    return {
        path.relative_to(folder): (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


def succeeded(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_refused(result, file, cause):
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    line = result.stderr.splitlines()[-1]
    assert line.startswith("harden: ") and str(file) in line and cause in line
    assert "; " in line, "the message names no fix"


def assert_is_text(result):
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f]", result.stdout + result.stderr)


def write_bad_input(path, cause, program, hardened):
    good = program.read_bytes()
    aarch64 = (183).to_bytes(2, "little")
    match cause:
        case "empty":
            path.touch()
        case "truncated":
            path.write_bytes(good[: len(good) // 2])
        case "not an ELF file":
            path.write_text("just some text, and long enough for an ELF header\n" * 2)
        case "script":
            path.write_text("#!/bin/sh\n")
        case "not a regular file":
            os.mkfifo(path)
        case "unsupported architecture":
            path.write_bytes(good[:18] + aarch64 + good[20:])
        case "relocatable object":
            build(path, "-c caller.c")
        case "already hardened":
            shutil.copy(hardened(program), path)
        case "libgone.so, which was not found":
            library = build(path.with_name("libgone.so"), MODULE)
            build(path, "caller.c -lgone -L", path.parent)
            library.unlink()
        case "statically linked":
            build(path, "host.c -static")
        case "nothing to protect":
            build(path, "host.c")
        case "setuid":
            path.write_bytes(good)
            path.chmod(0o4755)


@pytest.mark.parametrize(
    "cause",
    [
        "no such file",
        "empty",
        "truncated",
        "not an ELF file",
        "script",
        "not a regular file",
        "unsupported architecture",
        "relocatable object",
        "already hardened",
        "libgone.so, which was not found",
        "statically linked",
        "nothing to protect",
        "setuid",
    ],
)
def test_a_bad_input_is_refused(call, hardened, program, earlier, tmp_path, cause):
    write_bad_input(tmp_path / "given", cause, program, hardened)
    before = snapshot(tmp_path)
    assert_refused(call("given", "-o", earlier), "given: ", cause)
    if cause not in ("already hardened", "setuid"):
        assert_refused(call("show", "given"), "given: ", cause)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("folder", "not a regular file"),
        ("new/", "not a regular file"),
        ("program", "is also an input"),
        ("soft-link", "is also an input"),
        ("hard-link", "is also an input"),
        ("absent/out", "cannot be written"),
        ("read-only/out", "cannot be written"),
        ("x" * 254, "cannot be written"),
        ("theirs", "harden did not write"),
        ("plain", "harden did not write"),
        ("nginx", "harden did not write"),
        ("$LIB", "without `$`"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_output_is_refused(call, program, earlier, tmp_path, output, cause):
    shutil.copy(program, tmp_path)
    (tmp_path / "soft-link").symlink_to("program")
    (tmp_path / "hard-link").hardlink_to(tmp_path / "program")
    (tmp_path / "folder").mkdir()
    (tmp_path / "read-only").mkdir(mode=0o555)
    (tmp_path / "theirs.libs").mkdir()
    for name in ("theirs.libs/notes", "plain.libs", "nginx.libs/added"):
        (tmp_path / name).write_text("someone's work\n")
    before = snapshot(tmp_path)
    assert_refused(call("program", "-o", output, before=BOUND_BY_MODES), output, cause)
    assert snapshot(tmp_path) == before


def test_a_library_of_the_input_is_not_overwritten(call, tmp_path):
    build(tmp_path / "libwork.so", MODULE)
    build(tmp_path / "program", "caller.c -lwork -Wl,-rpath,$ORIGIN -L", tmp_path)
    before = snapshot(tmp_path)
    assert_refused(call("program", "-o", "libwork.so"), "libwork.so", "is also an input")
    assert snapshot(tmp_path) == before


def test_a_write_that_fails_midway_loses_nothing(call, program, earlier, tmp_path):
    before = snapshot(tmp_path)
    small_files = ["prlimit", "--fsize=1000000"]
    assert_refused(call(program, "-o", earlier, before=small_files), earlier, "cannot be written")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("arguments", [[], ["program"], ["-o", "out"], ["show"], ["--unknown"]])
def test_bad_usage(call, arguments):
    result = call(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert "Usage:" in result.stderr


def test_an_earlier_output_is_replaced_whole(call, program, earlier, tmp_path):
    (tmp_path / "fresh").mkdir()
    succeeded(call(program, "-o", "fresh/nginx"))
    expected = snapshot(tmp_path / "fresh")
    shutil.rmtree(tmp_path / "fresh")
    succeeded(call(program, "-o", earlier))
    assert snapshot(tmp_path) == expected


def test_the_same_inputs_give_the_same_bytes(call, hardened, tmp_path):
    umask = ["sh", "-c", 'umask 077; exec "$@"', "sh"]
    succeeded(call(NGINX, "-o", "nginx", before=umask, TZ="Asia/Tokyo", LC_ALL="C"))
    assert snapshot(tmp_path) == snapshot(hardened(NGINX).parent)


def test_parallel_runs_for_one_output(call, hardened, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: call(NGINX, "-o", "nginx"), range(4)):
            succeeded(result)
    assert snapshot(tmp_path) == snapshot(hardened(NGINX).parent)


def has_tracer(parent):
    maps = (processes.proc_file(child, "maps") for child in processes.children(parent))
    return any("tracer.so" in text for text in maps)


@contextlib.contextmanager
def tracing(command, cache):
    """Starts a run with an empty cache, and waits until it has started a tracer."""
    with subprocess.Popen(
        command,
        env=os.environ | {"XDG_CACHE_HOME": str(cache), "TMPDIR": str(cache)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            processes.wait_until(lambda: has_tracer(process.pid), "a tracer", 0.05)
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("how", "send"), [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill)], ids=["int", "term"]
)
def test_an_interruption_leaves_what_was_there(harden, program, earlier, tmp_path, how, send):
    (tmp_path / "cache/harden").mkdir(parents=True)
    before = snapshot(tmp_path)
    command = ["env", "--default-signal", harden, program, "-o", earlier, "--quiet"]
    with tracing(command, tmp_path / "cache") as process:
        tracers = processes.children(process.pid)
        send(process.pid, how)
        assert process.communicate(timeout=processes.TIMEOUT) == ("", "")
    assert process.returncode == -how
    processes.wait_until(lambda: not any(map(processes.is_alive, tracers)), "the tracers to end")
    assert snapshot(tmp_path) == before


def test_nohup_is_honoured(harden, program, tmp_path):
    command = ["nohup", harden, program, "-o", tmp_path / "out"]
    with tracing(command, tmp_path / "cache") as process:
        assert int(processes.status(process.pid, "SigIgn"), 16) >> (signal.SIGHUP - 1) & 1


@pytest.mark.usefixtures("protection_keys")
@pytest.mark.parametrize("name", ODD_NAMES)
def test_an_odd_name_works(call, program, tmp_path, name):
    folder = tmp_path / name
    folder.mkdir()
    source, output = shutil.copy(program, folder / f"{name}.in"), folder / name
    for result in call(source, "-o", output), call("show", output), call("show", source):
        succeeded(result)
        assert_is_text(result)
    maps = processes.run(output).decode()
    escaped = [Path(str(path).replace("\n", "\\012")) for path in bundled(output)]
    assert loaded_copies(maps) == escaped
    report = json.loads(succeeded(call("show", output, "--format=json")))
    assert report["input"]["path"] == str(source)


@pytest.mark.parametrize("name", [*ODD_NAMES, os.fsdecode(b"not-utf-8-\xff")])
def test_an_odd_name_stays_text_in_an_error(call, program, name):
    for result in call(f"./{name}", "-o", "out"), call(program, "-o", f"./{name}/{name}"):
        assert result.returncode == 2 and len(result.stderr.splitlines()) == 1
        assert_is_text(result)


class TestCache:
    @pytest.mark.parametrize("names", [ODD_NAMES[:-1], ODD_NAMES[-1:]], ids=["odd", "line-break"])
    def test_parallel_first_runs(self, call, program, brief, tmp_path, names):
        cache = tmp_path / " ".join(names)

        def attempt(name):
            return call(program, "-o", name, *brief, XDG_CACHE_HOME=cache)

        with ThreadPoolExecutor(2) as pool:
            for result in pool.map(attempt, "ab"):
                succeeded(result)
                assert_is_text(result)
                assert "Tracing" in result.stderr
        (profile,) = (cache / "harden").iterdir()
        assert json.loads(succeeded(call("show", profile, "--format=json")))["secret_loads"] > 0
        again = attempt("c")
        assert again.returncode == 0 and "Tracing" not in again.stderr

    def test_a_damaged_profile_is_replaced(self, call, program, brief, tmp_path):
        succeeded(call(program, "-o", "out", *brief, XDG_CACHE_HOME=tmp_path))
        (profile,) = (tmp_path / "harden").iterdir()
        profile.write_bytes(profile.read_bytes()[:1000])
        assert_refused(call("show", profile), profile, "damaged")
        result = call(program, "-o", "out", *brief, XDG_CACHE_HOME=tmp_path)
        assert result.returncode == 0 and "Tracing" in result.stderr
        succeeded(call("show", profile))

    def test_an_unwritable_one_is_a_warning(self, call, program, brief, tmp_path):
        (tmp_path / "cache").mkdir()
        (tmp_path / "cache/harden").mkdir(mode=0o500)
        (tmp_path / "temporary").mkdir()
        folders = {"XDG_CACHE_HOME": tmp_path / "cache", "TMPDIR": tmp_path / "temporary"}
        result = call(program, "-o", "out", *brief, before=BOUND_BY_MODES, **folders)
        assert "Wrote out" in succeeded(result)
        assert "cannot be cached" in result.stderr and "XDG_CACHE_HOME" in result.stderr
        assert not any((tmp_path / "temporary").iterdir())


class TestPrinting:
    def on_terminal(self, *command, **variables):
        """What the command writes to standard error."""
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 100))
        inherited = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
        environment = inherited | {"TERM": "xterm"} | variables
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=theirs, env=environment
        ) as process:
            os.close(theirs)
            written = b""
            # Linux reports the end of a terminal's output as an error.
            with contextlib.suppress(OSError):
                while data := os.read(ours, 4096):
                    written += data
            os.close(ours)
        assert process.returncode == 0, written
        return written.decode()

    def test_progress_is_plain_lines_on_a_pipe(self, call, program):
        result = call(program, "-o", "out")
        assert succeeded(result).startswith("Wrote out and out.libs/\n")
        assert result.stderr == "Rewriting\n"

    @pytest.mark.usefixtures("call")
    def test_progress_is_redrawn_and_erased_on_a_terminal(self, harden, program, tmp_path):
        command = harden, program, "-o", tmp_path / "out"
        written = self.on_terminal(*command)
        assert "Rewriting" in written and written.endswith("\x1b[2K")
        assert not re.search(r"\x1b\[[\d;]*m", self.on_terminal(*command, NO_COLOR="1"))
        assert self.on_terminal(*command, "--quiet") == ""

    @pytest.mark.usefixtures("call")
    def test_a_dumb_terminal_gets_plain_lines(self, harden, program, tmp_path):
        written = self.on_terminal(harden, program, "-o", tmp_path / "out", TERM="dumb")
        assert written == "Rewriting\r\n"

    def test_quiet_keeps_warnings_and_the_result(self, call):
        result = call(NGINX, "-o", "out", "--quiet")
        assert "Wrote out" in succeeded(result)
        lines = result.stderr.splitlines()
        assert lines and all(line.startswith("harden: warning: ") for line in lines)

    def test_json_is_the_manifest(self, call, tmp_path):
        report = json.loads(succeeded(call(NGINX, "-o", "out", "--format", "json")))
        assert report == json.loads((tmp_path / "out.libs/harden.json").read_text())
        assert (report["schema"], report["kind"]) == (1, "output")
        assert all(library["gates"] > 0 for library in report["libraries"])
        page = (ROOT / "docs/commands.md").read_text()
        fields = [*report, *report["libraries"][0], *report["allocations"][0]]
        assert [name for name in fields if f"`{name}`" not in page] == []

    @pytest.mark.usefixtures("call")
    def test_a_reader_that_has_left_is_no_error(self, harden, tmp_path):
        reader, writer = os.pipe()
        os.close(reader)
        result = subprocess.run(
            [harden, NGINX, "-o", tmp_path / "out"], stdout=writer, stderr=writer
        )
        os.close(writer)
        assert result.returncode == 0 and (tmp_path / "out").exists()


class TestShow:
    def test_a_stock_file(self, call, tmp_path):
        text = succeeded(call("show", NGINX))
        for part in ("would be protected", "libssl.so.3", "Protected allocation sites"):
            assert part in text
        assert "nginx imports i2d_SSL_SESSION" in text
        assert json.loads(succeeded(call("show", NGINX, "--format=json")))["kind"] == "plan"
        assert not snapshot(tmp_path)

    def test_an_output_holds_what_was_planned(self, call, earlier, tmp_path):
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin/link").symlink_to(earlier)
        plan = json.loads(succeeded(call("show", NGINX, "--format=json")))
        for path in earlier, "bin/link", *bundled(earlier):
            assert succeeded(call("show", path)).startswith(f"Hardened from {NGINX}")
            held = json.loads(succeeded(call("show", path, "--format=json")))
            assert held | {"kind": "plan", "removed_sequences": [], "files": []} == plan

    def test_an_output_without_its_manifest(self, call, earlier):
        manifest = libraries_of(earlier) / "harden.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"schema": 2}))
        assert_refused(call("show", earlier), manifest, "upgrade harden")
        manifest.write_text("{")
        assert_refused(call("show", earlier), manifest, "damaged")
        shutil.rmtree(manifest.parent)
        assert_refused(call("show", earlier), manifest, "keep the folder")

    def test_a_profile(self, call):
        profile = cached_profile(Path("/usr/lib/x86_64-linux-gnu/libcrypto.so.3"))
        text = succeeded(call("show", profile))
        assert "Profile of libcrypto.so.3" in text and "secret loads" in text
