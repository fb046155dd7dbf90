"""The sequences in the system's libc, ld.so and other libraries.

The host program itself fails if a lazy call loses an argument or `pkey_set` misses its own key.
"""

import re
import subprocess
from pathlib import Path

import pytest

from tests.support.nginx import NGINX, Nginx
from tests.support.processes import TIMEOUT, run
from tests.support.testbins import SOURCES, Program, build, build_library

HOST = [SOURCES / "system" / name for name in ("host.c", "inspect.c", "obstacles.c")]
SAFE = {
    "in-libc": 0,
    "in-linker": 0,
    "writable-code": 0,
    "readable": 0,
    "opened": 0,
    "callback-reads": 1,
}
WARNING = re.compile(r"harden: warning: an unsafe (\w+) sequence remains at (\S+)\+(\w+): (.*)")

needs_keys = pytest.mark.usefixtures("protection_keys")


@pytest.fixture(scope="module")
def build_host(toy):
    vectors = build_library(toy.folder / "libvectors.so", SOURCES / "system/vectors.c")
    flags = "-Wl,-z,lazy,--no-as-needed", f"-Wl,-rpath,{toy.folder}"
    return lambda name, *more: build(toy.folder / name, *flags, *HOST, vectors, *more)


@pytest.fixture(scope="module")
def stock(toy, build_host):
    return Program(build_host("linked", toy.library), toy.folder)


@pytest.fixture(scope="module")
def protected(toy, stock, hardened):
    return Program(hardened(stock.path, "--model", toy.model), toy.folder)


@pytest.fixture(scope="module")
def loader(toy, build_host):
    """A host that is not hardened, and gets the runtime with a library that it opens."""
    return Program(build_host("loader"), toy.folder)


@pytest.fixture(scope="module")
def library(toy, hardened):
    return hardened(toy.library, "--model", toy.model)


def assert_safe(facts):
    assert {name: facts[name] for name in SAFE} == SAFE


def warnings(outcome):
    """The kind, file name, address and reason in each line of a run that carried on."""
    assert outcome.status == 0, outcome.errors
    lines = [WARNING.fullmatch(line) for line in outcome.errors.splitlines()]
    assert all(lines), outcome.errors
    return [(m[1], Path(m[2]).name, int(m[3], 16), m[4]) for m in lines if m]


@needs_keys
class TestAtStartUp:
    def test_a_stock_process_has_both_sequences(self, stock):
        facts = stock.facts("libtoy.so")
        assert facts["in-libc"] > 0 and facts["in-linker"] > 0
        assert facts["opened"]

    @pytest.mark.parametrize(
        "environment",
        [{}, {"LD_BIND_NOT": "1"}, {"GLIBC_TUNABLES": "glibc.cpu.hwcaps=-XSAVEC"}],
        ids=["xsavec", "every-call", "xsave"],
    )
    def test_a_hardened_one_has_none(self, protected, environment):
        assert_safe(protected.facts("threads,libtoy.so", **environment))

    def test_an_auditor_sees_lazy_calls(self, protected, tmp_path):
        auditor = build_library(tmp_path / "auditor.so", SOURCES / "system/auditor.c")
        facts = protected.facts("libtoy.so", LD_AUDIT=str(auditor))
        assert_safe(facts)
        assert facts["audited"]

    def test_a_library_can_be_profiled(self, protected, tmp_path):
        profile = {"LD_PROFILE": "libc.so.6", "LD_PROFILE_OUTPUT": str(tmp_path)}
        assert_safe(protected.facts("libtoy.so", **profile))
        assert (tmp_path / "libc.so.6.profile").stat().st_size > 0

    def test_the_dynamic_linker_can_be_the_command(self, protected):
        linker = "/lib64/ld-linux-x86-64.so.2"
        output = run(linker, protected.path, "libtoy.so", cwd=protected.folder).decode()
        assert {f"{name}={value}" for name, value in SAFE.items()} <= set(output.split())

    def test_the_gate_for_pkey_set_traps_a_jump_that_opens_the_domain(self, protected):
        (runtime,) = protected.path.parent.glob("*.libs/libharden-rt.so")
        gate = re.search(r"(\w+ \w+) t checked_wrpkru", run("nm", "-S", runtime).decode())
        assert gate
        facts = protected.facts("libtoy.so,enter-gate", GATE=gate[1])
        assert facts["trapped"] == facts["tried"] > 0


@needs_keys
class TestLoadedLate:
    def test_a_stock_library_changes_nothing(self, loader, toy):
        facts = loader.facts(f"threads,{toy.library}")
        assert facts["in-libc"] > 0 and facts["in-linker"] > 0

    @pytest.mark.parametrize("environment", [{}, {"LD_BIND_NOT": "1"}], ids=["keys", "binder"])
    def test_threads_run_the_code_while_it_changes(self, loader, library, environment):
        for _ in range(10):
            assert_safe(loader.facts(f"threads,{library}", **environment))

    @pytest.mark.parametrize("threads", ["", "threads,"])
    @pytest.mark.parametrize("policy", ["mdwe", "filter", "mdwe,no-proc", "no-proc,no-memfd"])
    def test_code_may_not_be_made_writable(self, loader, library, policy, threads):
        facts = loader.facts(f"{threads}{policy},{library}")
        assert_safe(facts)
        if "no-proc" in policy:
            assert facts["memfd"] == ("mdwe" in policy)

    def test_where_code_cannot_change_each_sequence_is_named(self, loader, library):
        outcome = loader.run(f"mdwe,no-proc,no-memfd,{library}")
        lines = warnings(outcome)
        assert len(lines) == outcome.facts["in-libc"] + outcome.facts["in-linker"]
        assert {line[:2] for line in lines} == {
            ("WRPKRU", "libc.so.6"),
            ("XRSTOR", "ld-linux-x86-64.so.2"),
        }
        assert all("the kernel allows no way" in line[3] for line in lines)
        assert not outcome.facts["readable"]

    def test_the_runtime_is_beyond_the_reach_of_a_jump(self, loader, library):
        facts = loader.facts(f"crowded,{library}")
        assert_safe(facts)
        assert facts["far"]

    @pytest.mark.parametrize("build", ["no-own-gaps", "no-gaps"])
    def test_another_build_of_pkey_set(self, loader, library, build):
        assert_safe(loader.facts(f"{build},{library},threads"))

    def test_pkey_set_is_not_replaced_whole_under_running_threads(self, loader, library):
        outcome = loader.run(f"no-gaps,threads,{library}")
        assert [line[:2] for line in warnings(outcome)] == [("WRPKRU", "libc.so.6")]
        assert (outcome.facts["in-libc"], outcome.facts["in-linker"]) == (1, 0)

    def test_stray_sequences_are_named_and_left(self, loader, library):
        outcome = loader.run(f"strays,{library}")
        planted = outcome.facts["planted"]
        assert [line[:3] for line in warnings(outcome)] == [
            ("XRSTOR", "libc.so.6", planted),
            ("WRPKRU", "libc.so.6", planted + 3),
        ]
        assert (outcome.facts["in-libc"], outcome.facts["opened"]) == (2, 0)

    def test_two_runtimes_share_a_process(self, loader, library, toy, hardened, tmp_path):
        other = build_library(tmp_path / "libother.so", SOURCES / "toy/toy.c")
        build(tmp_path / "driver", SOURCES / "toy/driver.c", other)
        model = tmp_path / "other.toml"
        model.write_text(toy.model.read_text().replace("libtoy.so", other.name))
        facts = loader.facts(f"{library},threads,{hardened(other, '--model', model)}")
        assert_safe(facts)
        assert (facts["runtimes"], facts["second-readable"]) == (2, 0)

    @pytest.mark.parametrize("threads", ["", "threads,"])
    def test_breakpoints_outlive_the_change(self, loader, library, threads):
        commands = ["break main", "run", "break pkey_set thread 1", "continue"]
        commands += ["backtrace", "delete", "continue"]
        options = [word for command in commands for word in ("-ex", command)]
        gdb = ("gdb", "-nx", "-batch", "-iex", "set debuginfod enabled off", *options)
        steps = f"{threads}{library}"
        output = run(*gdb, "--args", loader.path, steps, cwd=loader.folder).decode()
        assert re.search(r"^#0 .*pkey_set .* main ", output, re.MULTILINE | re.DOTALL), output
        assert "in-libc=0\nin-linker=0\n" in output and "exited normally" in output, output


@needs_keys
@pytest.mark.parametrize(("form", "status"), [("stock", 1), ("hardened", 0)])
def test_the_audit_of_a_running_nginx(harden, hardened, authority, tmp_path, form, status):
    binary = NGINX if form == "stock" else hardened(NGINX)
    site = f"server {{ listen @front ssl; {authority.identity('rsa', 'localhost').directives()} }}"
    with Nginx(binary, tmp_path / "nginx", site) as nginx:
        for pid in nginx.master, nginx.workers[0]:
            command = [harden, "audit", "--pid", str(pid)]
            result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
            assert result.returncode == status, result.stdout + result.stderr


def test_a_library_that_is_not_bundled_gets_a_warning(harden, toy, build_host, tmp_path):
    source = tmp_path / "stray.c"
    source.write_text("unsigned stray(void) { return 0xef010f; }\n")
    stray = build_library(toy.folder / "libstray.so", source)
    program = build_host("with-stray", toy.library, stray)
    command = [harden, program, "-o", tmp_path / "out", "--model", toy.model, "--quiet"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 0, result.stderr
    # The program also loads libvectors.so, which is clean, and libc and ld.so, which are not.
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"harden: warning: {stray}: ")
    assert "(1 WRPKRU)" in line and "`harden degadget`" in line
