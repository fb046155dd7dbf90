"""The files that harden writes, read again with other tools, and loaded by ld.so."""

import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import capstone
import lief
import pytest

from tests.support import clients, processes
from tests.support.keys import OPENSSL
from tests.support.nginx import NGINX, Nginx
from tests.support.processes import run
from tests.support.programs import (
    MODULE,
    USES_OPENSSL,
    build,
    bundled,
    libraries_of,
    loaded_copies,
)
from tests.support.sequences import sequences, system_library

CURL = Path("/usr/bin/curl")
RUNTIME = "libharden-rt.so"
SONAMES = ["libcrypto.so.3", "libssl.so.3"]

TAG = lief.ELF.DynamicEntry.TAG


def kinds(path):
    return Counter(kind for _, kind in sequences(path))


def elflint(path):
    """The messages, without the numbers of sections and symbols, which may shift."""
    result = subprocess.run(["eu-elflint", "--gnu-ld", path], capture_output=True, text=True)
    lines = (result.stdout + result.stderr).splitlines()
    return Counter(re.sub(r" *\d+", "", line) for line in lines if line != "No errors")


def copy_pair(output, folder, name=None):
    folder.mkdir(exist_ok=True)
    shutil.copytree(libraries_of(output), folder / libraries_of(output).name)
    return Path(shutil.copy(output, folder / (name or output.name)))


def copies_in(*command):
    return loaded_copies(run(*command).decode())


def server(authority):
    return f"server {{ listen @front ssl; {authority.identity('ecdsa').directives()} }}"


@pytest.fixture(params=["nginx", "openssl", "curl", *SONAMES])
def pair(request, hardened):
    """A stock file, and what became of it."""
    if request.param in SONAMES:
        return system_library(request.param), libraries_of(hardened(NGINX)) / request.param
    stock = {"nginx": NGINX, "openssl": OPENSSL, "curl": CURL}[request.param]
    return stock, hardened(stock)


def test_at_most_a_tenth_larger(pair):
    stock, output = pair
    assert output.stat().st_size <= 1.1 * stock.stat().st_size


def test_no_new_elflint_messages(pair):
    stock, output = pair
    assert not elflint(output) - elflint(stock)


def test_the_runtime_passes_elflint(hardened):
    assert not elflint(libraries_of(hardened(NGINX)) / RUNTIME)


def test_names_and_needs_are_kept(pair):
    stock, output = map(lief.ELF.parse, pair)
    assert [name for name in output.libraries if "$ORIGIN" not in name] == list(stock.libraries)
    assert output.interpreter == stock.interpreter
    assert output.has(TAG.SONAME) == stock.has(TAG.SONAME)
    if stock.has(TAG.SONAME):
        assert output[TAG.SONAME].name == stock[TAG.SONAME].name


def test_code_and_data_keep_their_addresses(pair):
    stock, output = map(lief.ELF.parse, pair)
    assert output.entrypoint == stock.entrypoint
    for name in (".text", ".rodata", ".data", ".bss"):
        before, after = stock.get_section(name), output.get_section(name)
        assert (after.virtual_address, after.size) == (before.virtual_address, before.size), name
    before, after = (bytes(binary.get_section(".rodata").content) for binary in (stock, output))
    assert before == after


def test_exported_functions_keep_their_return_addresses(hardened):
    stock = lief.ELF.parse(system_library("libssl.so.3"))
    output = lief.ELF.parse(libraries_of(hardened(NGINX)) / "libssl.so.3")
    decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)

    def returns(binary):
        for symbol in stock.dynamic_symbols:
            if symbol.is_function and symbol.size and symbol.value:
                code = bytes(binary.get_content_from_virtual_address(symbol.value, symbol.size))
                for address, size, mnemonic, _ in decoder.disasm_lite(code, symbol.value):
                    if mnemonic.endswith("call"):
                        yield address + size

    assert list(returns(output)) == list(returns(stock)) != []


def test_no_unsafe_sequence_and_no_gate_outside_the_runtime(pair):
    assert set(kinds(pair[1])) <= {"guarded"}


def test_each_gate_of_the_runtime_is_checked_and_mapped_once(hardened):
    found = sequences(libraries_of(hardened(NGINX)) / RUNTIME)
    assert {kind for _, kind in found} - {"guarded"} == {"gate"}
    assert len(set(found)) == len(found)


@pytest.mark.usefixtures("protection_keys")
def test_planted_sequences_are_removed(hardened, tmp_path):
    program = build(tmp_path / "stray", USES_OPENSSL, "-DSTRAY")
    output = hardened(program)
    assert kinds(program)["unsafe"] >= 2
    assert not kinds(output)
    assert copies_in(output) == bundled(output)


@pytest.mark.usefixtures("protection_keys")
def test_a_real_xrstor_is_guarded(hardened, tmp_path):
    source = tmp_path / "restore.c"
    source.write_text("void restore(void *area) { __builtin_ia32_xrstor(area, 2); }\n")
    output = hardened(build(tmp_path / "restores", USES_OPENSSL, "-mxsave", source))
    assert kinds(output) == {"guarded": 1}
    assert copies_in(output) == bundled(output)


@pytest.mark.parametrize("mode", [0o755, 0o750, 0o500, 0o644])
def test_the_mode_is_kept(hardened, tmp_path, mode):
    program = build(tmp_path / "program", USES_OPENSSL)
    program.chmod(mode)
    assert hardened(program).stat().st_mode & 0o7777 == mode


@pytest.mark.usefixtures("protection_keys")
@pytest.mark.parametrize("change", ["moved", "renamed", "linked", "stripped"])
def test_nginx_serves_once(hardened, authority, tmp_path, change):
    name = "other name" if change == "renamed" else None
    command = output = copy_pair(hardened(NGINX), tmp_path / "elsewhere", name)
    libraries = bundled(output.with_name("nginx"))
    if change == "linked":
        command = tmp_path / "link"
        command.symlink_to(output)
    if change == "stripped":
        stripped = subprocess.run(["strip", output, *libraries], capture_output=True, text=True)
        assert (stripped.returncode, stripped.stderr) == (0, "")
    with Nginx(command, tmp_path / "prefix", server(authority)) as nginx:
        assert clients.curl(nginx.port, authority.certificate) == b"hello\n"
        assert loaded_copies(processes.proc_file(nginx.workers[0], "maps")) == libraries


@pytest.mark.usefixtures("protection_keys")
class TestOneHardenedCopyOfEachLibrary:
    def test_through_another_library(self, hardened, authority, tmp_path):
        assert not set(SONAMES) & set(lief.ELF.parse(CURL).libraries)
        output = hardened(CURL)
        with Nginx(NGINX, tmp_path, server(authority)) as nginx:
            options = f"-q -sS --noproxy * --resolve localhost:{nginx.port}:127.0.0.1".split()
            urls = f"https://localhost:{nginx.port}/", "file:///proc/self/maps"
            printed = run(output, *options, "--cacert", authority.certificate, *urls).decode()
        assert printed.startswith("hello\n")
        assert loaded_copies(printed) == bundled(output)

    def test_a_module_that_needs_more_than_its_host(self, hardened, tmp_path):
        host = build(tmp_path / "host", "host.c -DCRYPTO -lcrypto")
        assert "libssl.so.3" not in lief.ELF.parse(host).libraries
        output = hardened(host)
        assert copies_in(output, build(tmp_path / "module.so", MODULE)) == bundled(output)

    @pytest.mark.parametrize("flags", ["-fno-pie -no-pie", "-Wl,-z,now -fno-plt", "-fuse-ld=gold"])
    def test_a_program_linked_with(self, hardened, tmp_path, flags):
        output = hardened(build(tmp_path / "program", f"{USES_OPENSSL} {flags}"))
        assert [path.name for path in bundled(output)] == sorted([*SONAMES, RUNTIME])
        assert copies_in(output) == bundled(output)

    @pytest.mark.parametrize("tags", ["enable", "disable"])
    def test_a_search_path_from_origin(self, hardened, tmp_path, tags):
        library = build(tmp_path / "lib/libwork.so", MODULE).parent
        for soname in SONAMES:
            shutil.copy(system_library(soname), library / soname)
        flags = f"caller.c -lwork -Wl,-rpath,/absent:$ORIGIN/../lib,--{tags}-new-dtags"
        output = hardened(build(tmp_path / "bin/program", flags, "-L", library))
        binary = lief.ELF.parse(output)
        entry = binary[TAG.RUNPATH if tags == "enable" else TAG.RPATH]
        assert entry.paths[:2] == ["/absent", "$ORIGIN/../lib"]
        assert copies_in(output) == bundled(output)

    def test_whatever_ld_library_path_says(self, hardened, tmp_path):
        output = hardened(build(tmp_path / "program", USES_OPENSSL))
        stock = f"LD_LIBRARY_PATH={system_library('libssl.so.3').parent}"
        assert copies_in("env", stock, output) == bundled(output)

    def test_a_module_as_input(self, hardened, tmp_path):
        output = hardened(build(tmp_path / "module.so", MODULE))
        assert copies_in(build(tmp_path / "host", "host.c"), output) == bundled(output)

    def test_a_linked_library_as_input(self, hardened, tmp_path):
        output = hardened(build(tmp_path / "libwork.so", MODULE))
        program = build(tmp_path / "program", "caller.c -lwork -L", tmp_path)
        assert copies_in("env", f"LD_LIBRARY_PATH={output.parent}", program) == bundled(output)

    @pytest.mark.parametrize("soname", SONAMES)
    def test_openssl_itself_as_input(self, hardened, tmp_path, soname):
        output = hardened(system_library(soname))
        program = build(tmp_path / "program", USES_OPENSSL)
        copies = copies_in("env", f"LD_LIBRARY_PATH={output.parent}:{output}.libs", program)
        assert copies == sorted([output, *bundled(output)])
        assert len(copies) == len(SONAMES) + 1

        # The program asks for the other library by name before the output can bring in its own.
        alone = ["env", f"LD_LIBRARY_PATH={output.parent}", program]
        mixed = subprocess.run(alone, capture_output=True, text=True)
        assert mixed.returncode == 126 and "is not the protected copy" in mixed.stderr
