"""`harden verify` on outputs of the main command, whole and tampered with."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import lief
import pytest

from tests.support.nginx import NGINX
from tests.support.processes import TIMEOUT, run
from tests.support.programs import (
    SOURCES,
    USES_OPENSSL,
    build,
    bundled,
    copy_with_libraries,
    libraries_of,
)
from tests.support.sequences import GATE, system_library
from tests.support.testbins import Toy

RUNTIME = "libharden-rt.so"
LIBSSL = "libssl.so.3"


@pytest.fixture
def call(harden):
    def verify(path, *options):
        command = [harden, "verify", path, *options]
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)

    return verify


@pytest.fixture
def problems(call):
    """(file name, check) for each problem of an output, after checking the exit status."""

    def of(path):
        result = call(path, "--format=json")
        assert result.returncode in (0, 1), result.stderr
        report = json.loads(result.stdout)
        files = report["files"]
        found = {(Path(file["path"]).name, p["check"]) for file in files for p in file["problems"]}
        assert (result.returncode, report["clean"]) == ((1, False) if found else (0, True))
        return found

    return of


@pytest.fixture
def output(hardened, tmp_path):
    """A copy of the hardened nginx, which a test may change."""
    return copy_with_libraries(hardened(NGINX), tmp_path)


def add_one(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] = (content[offset] + 1) % 256
    path.write_bytes(content)


def find(path, section_name, pattern):
    """The file offset of the pattern's group, in its first match in a section."""
    binary = lief.ELF.parse(path)
    section = binary.get_section(section_name)
    return section.offset + re.search(pattern, bytes(section.content), re.DOTALL).start(1)


def test_every_gate_and_stub_of_an_output_is_counted(harden, call, output):
    text = call(output)
    assert (text.returncode, text.stderr) == (0, "")
    assert text.stdout.count(": ok") == 1 + len(bundled(output))
    report = json.loads(call(output, "--format=json").stdout)
    files = {Path(file["path"]).name: file for file in report["files"]}
    runtime = (libraries_of(output) / RUNTIME).read_bytes()
    assert files[RUNTIME]["gates"] == len(GATE.findall(runtime)) > 0
    for library in json.loads(run(harden, "show", output, "--format=json"))["libraries"]:
        assert files[library["soname"]]["stubs"] >= library["gates"] > 0
        assert (
            files[library["soname"]]["retargeted_instructions"] >= library["calls_bound_directly"]
        )


def test_an_output_still_verifies_once_stripped_renamed_and_linked_to(problems, output, tmp_path):
    run("strip", output, *bundled(output))
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/link").symlink_to(output.rename(tmp_path / "renamed"))
    assert not problems(tmp_path / "bin/link")
    assert not problems(libraries_of(output) / LIBSSL)


def test_a_hardened_library_verifies(problems, hardened):
    assert not problems(hardened(system_library(LIBSSL)))


def test_moved_code_is_checked_without_the_stock_program(problems, harden, hardened, tmp_path):
    hardened(NGINX)
    stock, output = build(tmp_path / "stock", USES_OPENSSL, "-DSTRAY"), tmp_path / "out"
    assert problems(stock) == {("stock", "sequence")}
    run(harden, stock, "-o", output)
    stock.unlink()
    assert not problems(output)
    add_one(output, find(output, ".harden.stubs", rb"\xe9(.)"))
    assert problems(output) == {("out", "instruction"), ("out", "bundle")}


@pytest.mark.parametrize("cleaned_before", [False, True])
def test_a_library_may_have_both_stubs_and_moved_code(
    harden, hardened, call, tmp_path, cleaned_before
):
    toy = Toy(tmp_path, hardened, str(SOURCES / "stray.c"), "-Dmain=stray")
    if cleaned_before:
        run(harden, "degadget", toy.library, "-o", tmp_path / "clean")
        (tmp_path / "clean").replace(toy.library)
    report = json.loads(call(hardened(toy.library, "--model", toy.model), "--format=json").stdout)
    (library,) = (file for file in report["files"] if file["stubs"])
    assert report["clean"]
    assert library["rewritten_instructions"] == (0 if cleaned_before else 1)


@pytest.mark.parametrize(
    ("name", "section", "pattern", "check"),
    [
        pytest.param(
            RUNTIME, ".text", rb"\x01\xef\x23.{11}\x74\x02\x0f(\x0b)", "sequence", id="trap"
        ),
        pytest.param(RUNTIME, ".text", rb"\x01\xef\x23\x05(.)", "gate", id="mask"),
        pytest.param(RUNTIME, ".text", rb"\x01\xef\x23.{5}\x3b\x05..(.)", "gate", id="expected"),
        pytest.param(LIBSSL, ".harden.text", rb"^\xff\x25(.)", "stub", id="link"),
        pytest.param(LIBSSL, ".harden.text", rb"\x41(\xbb)", "stub", id="register"),
        pytest.param(LIBSSL, ".harden.text", rb"\x41\xbb(.)", "stub", id="number"),
        pytest.param(LIBSSL, ".harden.text", rb"\x41\xbb....\xe9(.)", "stub", id="way-out"),
        pytest.param(LIBSSL, ".harden.text", rb"\x64\x41\x80\x3b(.)", "stub", id="inside-test"),
        pytest.param(LIBSSL, ".harden.text", rb"\x80\x3b.\x0f.(.)", "stub", id="fast-path"),
        pytest.param(LIBSSL, ".harden.sites", rb"\x55\xe8.(.)", "instruction", id="allocator"),
        pytest.param(LIBSSL, ".text", rb"\x48\x89\xdf\xe8(.)", "instruction", id="call"),
    ],
)
def test_changed_code_is_found_by_its_own_check(problems, output, name, section, pattern, check):
    path = libraries_of(output) / name
    add_one(path, find(path, section, pattern))
    assert problems(output) >= {(name, check), (name, "bundle")}


def test_an_export_must_lead_to_its_own_stub(problems, output):
    path = libraries_of(output) / LIBSSL
    binary = lief.ELF.parse(path)
    read, write = (
        binary.get_dynamic_symbol(name).value.to_bytes(8, "little")
        for name in ("SSL_read", "SSL_write")
    )
    content, at = bytearray(path.read_bytes()), find(path, ".dynsym", b"(%b)" % re.escape(read))
    content[at : at + 8] = write
    path.write_bytes(content)
    assert problems(output) == {(LIBSSL, "stub"), (LIBSSL, "bundle")}


def test_changed_data_is_found(problems, output):
    add_one(output, find(output, ".rodata", rb"(n)ginx version"))
    assert problems(output) == {("nginx", "bundle")}


@pytest.mark.parametrize("name", [LIBSSL, RUNTIME, "harden.json"])
def test_a_missing_file_is_a_finding(problems, output, name):
    (libraries_of(output) / name).unlink()
    assert (name, "bundle") in problems(output)


def test_a_replaced_library_is_a_finding(problems, output):
    for content in (system_library(LIBSSL).read_bytes(), b"not a library"):
        (libraries_of(output) / LIBSSL).write_bytes(content)
        assert problems(output) == {(LIBSSL, "bundle")}


def test_an_updated_or_removed_source_is_a_finding(harden, hardened, call, problems, tmp_path):
    hardened(NGINX)
    source, output = Path(shutil.copy(system_library(LIBSSL), tmp_path / LIBSSL)), tmp_path / "out"
    run("env", f"LD_LIBRARY_PATH={tmp_path}", harden, NGINX, "-o", output)
    assert not problems(output)
    source.write_bytes(source.read_bytes() + b"\0")
    assert problems(output) == {(LIBSSL, "source")}
    assert f"{source} has been updated; harden the original again" in call(output).stdout
    source.unlink()
    assert problems(output) == {(LIBSSL, "source")}


def test_what_cannot_be_checked_is_an_error(call, output, tmp_path):
    manifest = libraries_of(output) / "harden.json"
    fields = json.loads(manifest.read_text())
    for path, text, cause in [
        (tmp_path / "missing", "", "missing: no such file"),
        (manifest, "{}", "harden.json: not an ELF file"),
        (output, "{", "harden.json: is damaged"),
        (output, json.dumps(fields | {"schema": 2}), "upgrade harden"),
        (output, json.dumps(fields | {"files": []}), "does not list the output's files"),
    ]:
        manifest.write_text(text)
        result = call(path)
        assert (result.returncode, result.stdout) == (2, "")
        assert cause in result.stderr
