"""`--sandbox`, on the programs in `testbins/sandbox`."""

import functools
import json
import os
import shutil
import signal
import subprocess

import lief
import pytest

from tests.support.keyless import FALLBACK, build_key_filter
from tests.support.processes import TIMEOUT
from tests.support.testbins import SOURCES, build, build_library

FOLDER = SOURCES / "sandbox"
GUEST = "libguest.so"
CASES = [
    *("heap", "stack", "shapes", "retained", "arguments", "callbacks", "kernel", "ownership"),
    *("signals", "jumps", "threads", "processes"),
]
BUILDS = {
    "optimised": (),
    "plain": ("-O0", "-fstack-protector-strong", "-no-pie", "-fcf-protection", "-fno-plt"),
}
AIMS = ["heap", "copied", "mapped", "caller", "thread", "heap-from-stack"]
NEIGHBOURS = ["beside-from-stack", "caller-from-stack"]
PRIVATE = "P" * 31
HARMLESS = "; ".join(
    ["{} search nothing"]
    + [f"{{}} {act} {aim}" for act in ("peek", "poke") for aim in ("lent", "lent-from-stack")]
)


def attempt(*command, **options):
    command = ["prlimit", "--core=0", *map(str, command)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)


def printed(*command):
    result = attempt(*command)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def assert_stopped(result):
    assert result.returncode == -signal.SIGABRT
    assert result.stderr.startswith("harden: violation: ")
    assert "PPPP" not in result.stdout


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    @functools.cache
    def library(kind):
        flags = [flag for flag in BUILDS[kind] if flag != "-no-pie"]
        return build_library(tmp_path_factory.mktemp(kind) / GUEST, FOLDER / "guest.c", *flags)

    @functools.cache
    def program(name, kind="optimised"):
        folder = library(kind).parent
        inputs = (FOLDER / f"{name}.c", library(kind), f"-Wl,-rpath,{folder}")
        return build(folder / name, *inputs, *BUILDS[kind])

    return program


@pytest.fixture(scope="module")
def host(stock, hardened):
    workload = f"{{}} 100 {' '.join(CASES)}"
    options = ("--sandbox", GUEST, "--run", workload, *FALLBACK)
    return lambda kind="optimised": hardened(stock("host", kind), *options)


@pytest.fixture(scope="module")
def victim(stock, hardened):
    def make(*more, kind="optimised"):
        return hardened(stock("victim", kind), "--sandbox", GUEST, "--run", HARMLESS, *more)

    return make


@pytest.fixture(scope="module")
def no_keys(tmp_path_factory):
    return build_key_filter(tmp_path_factory.mktemp("keyless"))


@pytest.mark.parametrize("kind", BUILDS)
@pytest.mark.parametrize("case", [*CASES, "unseen"])
def test_behaves_as_stock_at_a_size_that_was_not_traced(protection_keys, stock, host, kind, case):
    expected = printed(stock("host", kind), 19000, case)
    assert expected
    assert printed(host(kind), 19000, case) == expected


@pytest.mark.parametrize("case", [*CASES, "unseen"])
def test_behaves_as_stock_without_keys(stock, host, no_keys, case):
    assert printed(no_keys, host(), 2000, case) == printed(stock("host"), 2000, case)


@pytest.mark.parametrize("kind", BUILDS)
@pytest.mark.parametrize("aim", AIMS)
def test_the_bug_reaches_the_program_only_in_stock(protection_keys, stock, victim, kind, aim):
    assert printed(stock("victim", kind), "peek", aim) == f"{PRIVATE}\n"
    assert printed(stock("victim", kind), "poke", aim) == f"!{PRIVATE[1:]}\n"
    for action in ("peek", "poke"):
        assert_stopped(attempt(victim(kind=kind), action, aim))


@pytest.mark.parametrize("kind", BUILDS)
@pytest.mark.parametrize("aim", NEIGHBOURS)
def test_what_shares_a_page_with_a_loan_is_hidden(protection_keys, stock, victim, kind, aim):
    assert printed(stock("victim", kind), "peek", aim) == f"{PRIVATE}\n"
    # The stack starts at another place in its page each time.
    for _ in range(10):
        assert "P" not in attempt(victim(kind=kind), "peek", aim).stdout
        assert_stopped(attempt(victim(kind=kind), "poke", aim))


@pytest.mark.parametrize("aim", ["heap", "copied", "caller", *NEIGHBOURS])
def test_page_permissions_stop_the_bug_too(victim, no_keys, aim):
    assert printed(no_keys, victim(*FALLBACK), "peek", "lent-from-stack") == "lent\n"
    assert "P" not in attempt(no_keys, victim(*FALLBACK), "peek", aim).stdout
    assert_stopped(attempt(no_keys, victim(*FALLBACK), "poke", aim))


def test_its_own_stack_and_heap_hold_nothing_of_the_programs(protection_keys, stock, victim):
    assert printed(stock("victim"), "search", "nothing") == "3\n"
    assert printed(victim(), "search", "nothing") == "0\n"


def test_secrets_are_closed_to_it_too(protection_keys, stock, hardened, tmp_path):
    key = tmp_path / "key"
    key.write_text("0123456789abcdefghijklmnopqrstu")
    workload = ("--secret", f"file:{key}", "--run", f"{{}} peek lent {key}")
    output = hardened(stock("victim"), "--sandbox", GUEST, *workload)
    assert printed(stock("victim"), "peek", "key", key) == f"{key.read_text()}\n"
    assert printed(output, "peek", "lent", key) == "lent\n"
    assert_stopped(attempt(output, "peek", "key", key))


def test_exceptions_cross_in_both_directions(protection_keys, hardened, tmp_path):
    source = FOLDER / "throws.cc"
    shared = ("-DLIBRARY", "-shared", "-fPIC", "-Wl,-soname,libthrows.so")
    library = build(tmp_path / "libthrows.so", source, *shared, compiler="c++")
    program = build(tmp_path / "throws", source, library, f"-Wl,-rpath,{tmp_path}", compiler="c++")
    output = hardened(program, "--sandbox", library.name, "--run", "{} 3")
    assert printed(output, 1, 4, "x", 9) == printed(program, 1, 4, "x", 9)
    results = [attempt(one, 1, env={**os.environ, "UNCAUGHT": "1"}) for one in (program, output)]
    assert {(result.returncode, result.stderr) for result in results} == {
        (-signal.SIGABRT, results[0].stderr)
    }


def test_a_staging_log_lends_what_the_workload_missed(protection_keys, harden, stock, tmp_path):
    program, staging, log = stock("host"), tmp_path / "staging", tmp_path / "staging.violations"
    profile = tmp_path / "profile"
    printed(harden, "trace", program, "-o", profile, "--sandbox", GUEST, "-q", "--run={} 9 heap")
    options = ("--sandbox", GUEST, "--profile", profile)
    cases = (900, "retained", "ownership", "arguments")

    attempt(harden, program, "-o", tmp_path / "first", *options, check=True)
    assert_stopped(attempt(tmp_path / "first", 900, "retained"))
    attempt(harden, program, "-o", staging, *options, "--on-violation=log", check=True)
    staged = attempt(staging, *cases)
    assert staged.stdout == printed(program, *cases)
    assert "allowed and logged: the sandboxed instruction" in staged.stderr
    assert "The sandbox wrote to the program's stack" in printed(harden, "show", log)
    logged = json.loads(printed(harden, "show", log, "--format=json"))["sandbox"]
    assert {loan["memory"] for loan in logged} == {"heap", "stack"}

    attempt(harden, program, "-o", tmp_path / "second", *options, "--profile", log, check=True)
    assert printed(tmp_path / "second", *cases) == staged.stdout


def test_the_report_lists_the_loans(harden, victim):
    report = json.loads(printed(harden, "show", victim(), "--format=json"))["sandbox"]
    assert [library["soname"] for library in report["libraries"]] == [GUEST]
    assert sorted(loan["memory"] for loan in report["loans"]) == ["heap", "stack"]
    assert 64 <= report["loans"][-1]["bytes"] < 96
    assert report["withheld_sites"] >= 3
    assert "Lent to the sandbox (2)" in printed(harden, "show", victim())


def test_the_output_verifies_and_a_changed_branch_does_not(harden, host, tmp_path):
    assert "No problems" in printed(harden, "verify", host())
    assert "0 unsafe" in printed(harden, "audit", host().parent)
    shutil.copytree(host().parent, tmp_path, dirs_exist_ok=True)
    library = tmp_path / "host.libs" / GUEST
    stubs = lief.parse(library).get_section(".harden.stubs")
    content = bytearray(library.read_bytes())
    # `mov r11, rax` becomes `mov r11, rcx`.
    content[content.index(b"\x4c\x8b\xd8", stubs.offset) + 2] = 0xD9
    library.write_bytes(content)
    result = attempt(harden, "verify", tmp_path / "host")
    assert result.returncode == 1
    assert "the replacement of" in result.stdout


def test_a_stock_copy_of_the_library_is_refused_at_start(stock, victim):
    preloaded = {**os.environ, "LD_PRELOAD": str(stock("victim").parent / GUEST)}
    result = subprocess.run([victim(*FALLBACK), "peek", "heap"], env=preloaded, capture_output=True)
    assert (result.returncode, result.stdout) == (126, b"")
    assert b"is not the sandboxed copy" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sandbox=libnone.so.1"], f"no library with that SONAME; give one of {GUEST}"),
        (["--sandbox=lib\x1b[2J"], "--sandbox lib\\"),
        (["--sandbox=libc.so.6"], "the C library serves both sides"),
        ([f"--sandbox={GUEST}"], "a trace must show what it is lent; add --run"),
        ([f"--sandbox={GUEST}", "--mask"], "cannot be combined with --mask"),
        ([f"--sandbox={GUEST}", "--exclude=libguest*"], "--exclude names it too"),
    ],
)
def test_what_cannot_be_sandboxed_is_refused(harden, stock, tmp_path, options, message):
    result = attempt(harden, stock("victim"), "-o", tmp_path / "out", *options)
    assert result.returncode == 2
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_library_that_is_given_secrets_is_refused(harden, stock, tmp_path):
    workload = ("--secret=arg:guest_sum:0:arg1", "--run={} 100 shapes")
    result = attempt(harden, stock("host"), "-o", tmp_path / "out", "--sandbox", GUEST, *workload)
    assert result.returncode == 2
    assert "the workloads gave it secrets" in result.stderr


def test_a_workload_that_never_calls_the_library_gets_a_warning(harden, stock, tmp_path):
    result = attempt(
        harden, stock("host"), "-o", tmp_path / "out", "--sandbox", GUEST, "--run={} 1"
    )
    assert result.returncode == 0
    assert f"{GUEST}: no workload called it" in result.stderr
