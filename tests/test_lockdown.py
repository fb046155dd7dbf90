"""`--lockdown` closes ways that are open without it, and the start-up self-test."""

import errno
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.clients import curl
from tests.support.keyless import launcher
from tests.support.nginx import NGINX, Nginx
from tests.support.processes import TIMEOUT, proc_file, run
from tests.support.testbins import SOURCES, Program, Toy, build, build_library, copy_output

pytestmark = pytest.mark.usefixtures("protection_keys")

WAYS = """
    proc-mem proc-mem-of-thread proc-mem-as-user vm-read vm-write retag free-key execute-only
    map-over unmap move-over attach-over leave-out-of-child make-executable writable-code
    shared-code imply-execute edit-frame drop-frame-state
"""
# A kernel's configuration, or a container, may close these itself.
OPTIONAL_WAYS = "ptrace io-uring userfaultfd perf command-line 32-bit-entry damage-frame-state"
CALLS = {"tgkill": 234, "seccomp": 317, "pkey_mprotect": 329, "landlock_create_ruleset": 444}


@pytest.fixture(scope="module")
def toy(hardened, tmp_path_factory):
    toy = Toy(tmp_path_factory.mktemp("toy"), hardened)
    build_library(toy.folder / "libopener.so", SOURCES / "lockdown/opener.c")
    return toy


@pytest.fixture(scope="module")
def pair(toy):
    parts = (SOURCES / f"lockdown/{name}.c" for name in ("memory", "pages", "code", "frames"))
    return toy.pair("../lockdown/cases.c", *parts)


@pytest.fixture(scope="module")
def output(toy, pair, hardened):
    def with_options(*options):
        return Program(hardened(pair.stock.path, "--model", toy.model, *options), toy.folder)

    return with_options


@pytest.fixture(scope="module")
def locked(output):
    return output("--lockdown")


@pytest.fixture(scope="module")
def pretending(toy):
    tool = build(toy.folder / "pretend", SOURCES / "runtime/pretend.c")

    def make(program, call, error):
        return Program(launcher(program.path, tool, str(CALLS[call]), str(error)), toy.folder)

    return make


@pytest.mark.parametrize("way", WAYS.split() + OPTIONAL_WAYS.split())
def test_a_way_is_closed(pair, locked, way):
    is_open = pair.hardened.run(way).facts.get("open")
    if not is_open and way in OPTIONAL_WAYS.split():
        pytest.skip("this kernel does not offer it")
    assert (is_open, locked.facts(way)["open"]) == (1, 0)


@pytest.mark.parametrize("way", ["map-file", "map-across-edge", "dlopen"])
def test_later_code_is_scanned(pair, locked, way):
    assert pair.hardened.facts(way) == {"open": 1}
    outcome = locked.run(way)
    assert (outcome.status, outcome.facts) == (0, {"open": 0})
    assert re.search(r"refused to map \S+(libopener.so|code).* unsafe WRPKRU", outcome.errors)


def test_a_process_without_privileges_is_closed_and_keeps_proc(toy, pair, locked):
    nobody = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
    drop = nobody if os.geteuid() == 0 else ("env",)
    # Another user cannot enter pytest's folders.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file in "key", "key.inverted":
            shutil.copy(toy.folder / file, folder)
        copies = [copy_output(pair.hardened, folder / "a"), copy_output(locked, folder / "b")]
        run("chmod", "-R", "a+rX", folder)
        plain, closed = (Program(launcher(copy.path, *drop), folder) for copy in copies)
        assert plain.facts("proc-mem-as-user") == {"dumpable": 1, "open": 1}
        assert closed.facts("proc-mem-as-user") == {"dumpable": 0, "open": 0}
        command = "grep -q NoNewPrivs:.1 /proc/self/status"
        assert closed.facts("shell", COMMAND=command) == {"status": 0}


@pytest.mark.parametrize("options", [(), ("--mask",)], ids=["plain", "masked"])
def test_the_program_works_and_stays_closed_after_exec(pair, output, options):
    program = output("--lockdown", *options)
    expected = pair.stock.facts("work")
    assert all(expected.values())
    assert program.facts("work") == program.facts("again", AGAIN="", THEN="work") == expected
    assert program.facts("again", AGAIN="", THEN="vm-read") == {"open": 0}
    assert program.run("again", AGAIN="", THEN="dlopen").facts == {"open": 0}


def test_neither_filters_nor_rulesets_pile_up(locked):
    assert locked.facts("again", AGAIN="x" * 200, THEN="proc-mem") == {"open": 0}


@pytest.mark.parametrize("under", [(), ("--stack=unlimited",)], ids=["usual", "legacy-layout"])
def test_other_programs_run_and_inherit_the_filter(pair, locked, under):
    command = f"mkdir -p a b && echo 1 >a/f && ln -f a/f b/f && {pair.hardened.path} work"
    assert locked.facts("shell", under=under, COMMAND=command)["status"] == 0
    facts = locked.facts("shell", under=under, COMMAND=f"{pair.stock.path} vm-read")
    assert facts == {"open": 0, "status": 0}


def test_nginx_serves_reloads_and_upgrades(hardened, authority, tmp_path):
    binary = hardened(NGINX, "--lockdown")
    site = f"server {{ listen @front ssl; {authority.identity('rsa', 'localhost').directives()} }}"

    def filters(nginx):
        assert curl(nginx.port, authority.certificate) == b"hello\n"
        return int(re.findall(r"Seccomp_filters:\s(\d+)", proc_file(nginx.workers[0], "status"))[0])

    with Nginx(binary, tmp_path, site, daemon=True) as nginx:
        first = filters(nginx)
        nginx.reload(site)
        assert filters(nginx) == first > 0
        nginx.upgrade()
        assert filters(nginx) == first


def test_the_report_says_so(harden, pair, locked):
    for program, expected in (pair.hardened, False), (locked, True):
        assert (
            json.loads(run(harden, "show", program.path, "--format=json"))["lockdown"] is expected
        )
    run(harden, "verify", locked.path)


def test_what_cannot_work_is_refused(harden, toy, pair, tmp_path):
    static = build(tmp_path / "static", "-static", SOURCES / "runtime/pretend.c")
    for arguments, cause in [
        ((pair.stock.path, "--fallback", "mprotect"), "cannot go with --fallback"),
        ((pair.stock.path, "--sandbox", "libtoy.so"), "cannot go with --sandbox"),
        ((pair.stock.path, "--keyed-heap"), "cannot go with --keyed-heap"),
        ((static,), "is statically linked, and --lockdown"),
        ((toy.library,), "is a library, and --lockdown"),
    ]:
        command = [harden, *arguments, "--lockdown", "-o", tmp_path / "output"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
        assert (result.returncode, cause in result.stderr) == (2, True), result.stderr


def test_an_executable_stack_stops_the_start(toy, hardened):
    stock = toy.folder / "with_executable_stack"
    sources = (SOURCES / "runtime/heap.c", SOURCES / "runtime/probe.c", toy.library)
    build(stock, *sources, "-zexecstack", f"-Wl,-rpath,{toy.folder}")
    outcome = Program(hardened(stock, "--model", toy.model, "--lockdown"), toy.folder).run("none")
    assert outcome.status == 126
    assert "needs writable code or an executable stack" in outcome.errors


def test_it_stops_where_it_cannot_lock_down(locked, pretending):
    for call in ["seccomp"] + ["landlock_create_ruleset"] * (os.geteuid() == 0):
        outcome = pretending(locked, call, errno.ENOSYS).run("work")
        assert (outcome.status, outcome.facts) == (126, {})
        assert "cannot be locked down" in outcome.errors


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        ("pkey_mprotect", 0, "a page can be read while its key is closed"),
        ("pkey_mprotect", errno.EPERM, "pkey_mprotect is refused"),
        ("tgkill", 0, "did not arrive"),
    ],
)
def test_the_self_test_stops_a_start_on_false_ground(pair, pretending, call, error, cause):
    outcome = pretending(pair.hardened, call, error).run("work")
    assert (outcome.status, outcome.facts) == (126, {})
    assert cause in outcome.errors


@pytest.mark.parametrize("options", [(), ("--lockdown",), ("--lockdown", "--mask")])
def test_the_runtime_needs_no_newer_glibc_than_stated(output, options):
    runtime = Path(f"{output(*options).path}.libs/libharden-rt.so")
    versions = re.findall(rb"GLIBC_2\.(\d+)", run("readelf", "--version-info", runtime))
    assert max(map(int, versions)) <= 35
