"""`harden degadget` as a user meets it, and on the machine's own large programs and libraries."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.keys import OPENSSL
from tests.support.nginx import NGINX
from tests.support.processes import TIMEOUT, run
from tests.support.programs import SOURCES, build, libraries_of
from tests.support.sequences import sequences, system_library

LOADER = "ld-linux-x86-64.so.2"


@pytest.fixture
def call(harden, tmp_path):
    def with_arguments(*arguments, before=()):
        command = [*before, harden, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT
        )

    return with_arguments


@pytest.fixture
def degadget(harden, tmp_path):
    """Rewrites a file into the test's folder, and checks what must hold for any output."""

    def rewrite(stock, name=None):
        output = tmp_path / (name or stock.name)
        report = json.loads(run(harden, "degadget", stock, "-o", output, "--format=json"))
        before, after = sequences(stock), sequences(output)
        assert len(report["removed_sequences"]) >= len(before) - len(report["kept"])
        assert [kind for _, kind in after] == ["guarded"] * len(report["guarded"])
        assert output.stat().st_size <= 1.1 * stock.stat().st_size + 65536
        run(harden, "verify", output)
        return output

    return rewrite


@pytest.fixture(scope="module")
def stray(tmp_path_factory):
    return build(tmp_path_factory.mktemp("stray") / "stray", "stray.c -mpku -mxsave -DREAL")


def program(name):
    return Path(shutil.which(name) or pytest.fail(f"{name} is missing; run `make test`")).resolve()


def test_the_result_says_what_became_of_real_instructions(call, stray):
    text = call("degadget", stray, "-o", "out")
    assert text.returncode == 0
    assert "WRPKRU instructions now do nothing" in text.stderr
    lines = text.stdout.splitlines()
    assert any(" in write_keys (real instruction): neutralised" in line for line in lines)
    assert any(" in load_state (real instruction): guarded" in line for line in lines)
    assert lines[-1].endswith("removed: 3; real instructions among them: 1 guarded, 1 neutralised")

    report = json.loads(call("degadget", stray, "-o", "out", "--format", "json").stdout)
    places = {fix["symbol"]: fix["vaddr"] for fix in report["removed_sequences"]}
    assert (report["schema"], report["changed"]) == (1, True)
    assert report["guarded"] == [places["load_state"]]
    assert report["neutralised"] == [places["write_keys"]]


def test_the_mode_is_kept_the_input_untouched_and_the_bytes_repeatable(call, stray, tmp_path):
    source = Path(shutil.copy(stray, tmp_path))
    source.chmod(0o4751)
    for name in ("first", "second"):
        assert call("degadget", source, "-o", name).returncode == 0
    assert source.read_bytes() == stray.read_bytes()
    assert stat.S_IMODE((tmp_path / "first").stat().st_mode) == 0o4751
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["first", "second", "stray"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a file of another user's")
def test_set_id_bits_do_not_pass_to_another_owner(call, stray, tmp_path):
    source = Path(shutil.copy(stray, tmp_path))
    os.chown(source, 12345, 12345)
    source.chmod(0o6755)
    assert "is not setuid or setgid" in call("degadget", source, "-o", "out").stderr
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == 0o755


def test_a_clean_file_is_copied_unchanged(call, stray, hardened, tmp_path):
    call("degadget", stray, "-o", "guarded")
    runtime = libraries_of(hardened(NGINX)) / "libharden-rt.so"
    for clean in (build(tmp_path / "plain", "stray.c -DCLEAN"), tmp_path / "guarded", runtime):
        assert "an exact copy" in call("degadget", clean, "-o", "copy").stdout
        assert (tmp_path / "copy").read_bytes() == clean.read_bytes()


def test_a_programs_own_gate_is_kept(call, tmp_path):
    gated = build(tmp_path / "gated", "stray.c -DGATE")
    report = json.loads(call("degadget", gated, "-o", "out", "--format=json").stdout)
    assert (len(report["removed_sequences"]), len(report["kept"])) == (1, 1)
    assert [kind for _, kind in sequences(tmp_path / "out")] == ["gate"]


@pytest.mark.parametrize(
    ("source", "output", "cause"),
    [
        ("missing", "out", "missing: no such file"),
        ("text", "out", "text: not an ELF file"),
        ("cut", "out", "cut: truncated"),
        ("stray", "stray", "stray: is also the input"),
        ("stray", "link", "link: is also the input"),
        ("stray", ".", ".: is not a regular file"),
        ("stray", "new/", "new/: is not a regular file"),
        ("stray", "nowhere/out", "nowhere/out: cannot be written"),
        ("fixed", "out", "fixed: cannot remove the WRPKRU sequence at 0x"),
    ],
)
def test_a_refusal_leaves_everything_as_it_was(call, stray, tmp_path, source, output, cause):
    shutil.copy(stray, tmp_path)
    (tmp_path / "link").symlink_to("stray")
    (tmp_path / "cut").write_bytes(stray.read_bytes()[:5000])
    for name in ("text", "out"):
        (tmp_path / name).write_text("Some words, and no program. " * 9)
    if source == "fixed":
        build(tmp_path / source, "stray.c -DDATA -fno-pie -no-pie -Wl,-z,noseparate-code")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = call("degadget", source, "-o", output)
    assert (result.returncode, result.stdout) == (2, "")
    assert f"harden: {cause}" in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_nothing_is_moved_out_of_generated_code_that_the_program_copies(call, tmp_path):
    run(build(tmp_path / "stock", "portable.s -Wa,--defsym,STRAY=1"))
    result = call("degadget", "stock", "-o", "out")
    assert result.returncode == 2
    assert "generated code that the program may copy" in result.stderr


def test_a_failed_write_keeps_the_earlier_output(call, stray, tmp_path):
    (tmp_path / "out").write_text("earlier")
    result = call("degadget", stray, "-o", "out", before=["prlimit", "--fsize=4096"])
    assert result.returncode == 2
    assert "out: cannot be written" in result.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out": "earlier"}


def test_names_stay_text(call, stray, tmp_path):
    run("objcopy", "--redefine-sym", "write_keys=\x1b[2Jkeys", stray, tmp_path / "odd")
    for result in (call("degadget", "odd", "-o", "red\x1b[31m"), call("verify", "red\x1b[31m")):
        assert result.returncode == 0
        assert "\x1b" not in result.stdout + result.stderr
        assert "red\\u{1b}[31m" in result.stdout


def test_libraries_found_by_origin_stay_in_reach(degadget, tmp_path):
    library = build(tmp_path / "app/lib/libstray.so", "stray.c -DCLEAN -shared -fPIC")
    flags = f"stray.c -L{library.parent} -Wl,--no-as-needed,-rpath,$ORIGIN/../lib -lstray"
    link = tmp_path / "link"
    link.symlink_to(build(tmp_path / "app/bin/program", flags))
    elsewhere, beside = degadget(link, "elsewhere"), degadget(link, "app/bin/beside")
    assert os.fsencode(tmp_path) not in beside.read_bytes()
    run("strip", elsewhere)
    assert run(elsewhere) == run(beside) == run(link)


def test_gdb_evaluates_and_recovers_from_errors(degadget, stray):
    # gdb reports each error by throwing a C++ exception.
    commands = ["disassemble main", "print nothing", "print 1/0", "print 6 * 7"]
    arguments = ["-nx", "-batch", stray, *(f"--ex={command}" for command in commands)]
    before, after = (run(gdb, *arguments) for gdb in (program("gdb"), degadget(program("gdb"))))
    assert after == before
    assert after.endswith(b"= 42\n")


def test_cmake_runs_a_script(degadget, tmp_path):
    # `string(JSON)` reports its error by throwing a C++ exception.
    script = tmp_path / "script.cmake"
    script.write_text(
        'string(JSON out ERROR_VARIABLE error GET "{" a)\nstring(SHA256 hash "${error}")\n'
        'math(EXPR answer "6 * 7")\nmessage(STATUS "${error} ${hash} ${answer}")\n'
    )
    stock = program("cmake")
    (tmp_path / "bin").mkdir()
    (tmp_path / "share").symlink_to(stock.parents[1] / "share")
    before, after = (run(cmake, "-P", script) for cmake in (stock, degadget(stock, "bin/cmake")))
    assert after == before
    assert after.endswith(b" 42\n")


def test_cc1plus_compiles_the_same(degadget, tmp_path):
    output = degadget(Path(run("c++", "-print-prog-name=cc1plus").decode().strip()))
    source = b"#include <map>\nint count(std::map<int, int> &all) { return ++all.at(7); }"
    compile_ = ["c++", "-O2", "-S", "-xc++", "-", "-o", "-"]
    assert run("c++", f"-B{tmp_path}", "-print-prog-name=cc1plus").strip() == os.fsencode(output)
    assert run(*compile_, f"-B{tmp_path}", stdin=source) == run(*compile_, stdin=source)


def test_node_runs_throws_and_traces(degadget, tmp_path):
    script = """
        const table = {};
        for (let i = 0; i < 2e5; i++) table[`key${i % 999}`] = i;
        // V8 keeps WebAssembly's code under a protection key if it can get one.
        const module = Buffer.from("AGFzbQEAAAABBQFgAAF/AwIBAAcFAQFmAAAKBgEEAEEqCw==", "base64");
        console.log(new WebAssembly.Instance(new WebAssembly.Module(module)).exports.f());
        try { JSON.parse("{") } catch (error) { console.log(error.stack) }
        console.log(require("crypto").createHash("sha1").update(JSON.stringify(table)).digest());"""
    stock = program("node")
    degadget(system_library("libc.so.6"), "libc.so.6")
    # Some builds keep their code in a library.
    for line in run("ldd", stock).decode().splitlines():
        if "libnode" in line:
            degadget(Path(line.split()[2]))
    after = run("env", f"LD_LIBRARY_PATH={tmp_path}", degadget(stock), "-e", script)
    assert after == run(stock, "-e", script)
    assert b"SyntaxError" in after


def test_the_go_tool_parses_and_reports(degadget, tmp_path):
    root = run("go", "env", "GOROOT").decode().strip()
    arguments = ["list", "-deps", "-f", "{{.ImportPath}} {{.GoFiles}}", "fmt"]
    before, after = (
        run("env", f"GOROOT={root}", go, *arguments, cwd=tmp_path)
        for go in (program("go"), degadget(program("go")))
    )
    assert after == before != b""


@pytest.mark.parametrize("soname", ["libnettle.so.8", "libcrypto.so.3", "libLLVM-14.so.1"])
def test_a_library_computes_the_same(degadget, soname):
    stock = system_library(soname)
    user = [sys.executable, SOURCES / "use_library.py", soname.split(".")[0]]
    assert run(*user, degadget(stock, soname)) == run(*user, stock) != b""


def test_exceptions_and_lazy_binding_work_on_a_rewritten_libc_and_loader(degadget, tmp_path):
    loader = degadget(system_library(LOADER), LOADER)
    libc = degadget(system_library("libc.so.6"), "libc.so.6")
    command = [program("gdb"), "-nx", "-batch", "--ex=print nothing", "--ex=print 0.5 * 3"]
    rewritten = [loader, "--library-path", tmp_path]
    assert os.fsencode(libc) in run(*rewritten, "--list", command[0])
    assert run(*rewritten, *command) == run(*command) == b"$1 = 1.5\n"


@pytest.mark.usefixtures("protection_keys")
@pytest.mark.parametrize("flags", ["", "-static -s"])
def test_a_user_of_keys_falls_back_once_pkey_set_does_nothing(degadget, tmp_path, flags):
    stock = build(tmp_path / "stock", f"optional_key.c {flags}")
    degadget(system_library("libc.so.6"), "libc.so.6")
    assert run(stock) == b"with a key\n"
    assert run("env", f"LD_LIBRARY_PATH={tmp_path}", degadget(stock, "out")) == b"without a key\n"


@pytest.mark.usefixtures("protection_keys")
def test_a_hardened_program_runs_on_a_rewritten_libc_and_loader(degadget, hardened, tmp_path):
    degadget(system_library("libc.so.6"), "libc.so.6")
    loader = [degadget(system_library(LOADER), LOADER), "--library-path", tmp_path]
    assert run(*loader, hardened(OPENSSL), "sha256", stdin=b"a") == run(
        OPENSSL, "sha256", stdin=b"a"
    )


def test_a_static_glibc_program_runs(degadget, tmp_path):
    stock = build(tmp_path / "static", "stray.c -static")
    assert run(degadget(stock, "out")) == run(stock) == b"ef010f\n"
