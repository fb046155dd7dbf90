"""Which files an output covers: several models, --with, --exclude and --sysroot."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import programs
from tests.support.processes import run
from tests.support.programs import MODULE, bundled, libraries_of, loaded_copies
from tests.support.testbins import SOURCES, Program, build, build_library

TRACE_TIMEOUT = 900
SYSTEM = Path("/usr/lib/x86_64-linux-gnu")
WITH_OPENSSL = ("-Wl,--no-as-needed", "-lcrypto")


@pytest.fixture
def call(harden, tmp_path):
    def command(*arguments, status=0):
        result = subprocess.run(
            [harden, *arguments],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=TRACE_TIMEOUT,
        )
        assert result.returncode == status, result.stderr
        return result

    return command


def user_of(toy, path, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    return build(path, SOURCES / "runtime/heap.c", SOURCES / "runtime/probe.c", toy.library, *flags)


def manifest(output):
    return json.loads((libraries_of(output) / "harden.json").read_text())


def sources(output):
    return {one["soname"]: Path(one["source"]["path"]) for one in manifest(output)["libraries"]}


def test_every_model_that_fits_is_followed(call, toy, tmp_path, protection_keys):
    stock = user_of(toy, tmp_path / "stock", f"-Wl,-rpath,{toy.folder}", *WITH_OPENSSL)
    call(stock, "-o", "out", "--model", toy.model)
    report = manifest(tmp_path / "out")
    assert (report["domain"], report["models"]) == ("toy", ["toy", "openssl"])
    sites = {site["library"] for site in report["allocations"]}
    assert sites == {"libtoy.so", "libcrypto.so.3", "libssl.so.3"}
    assert Program(stock, toy.folder).facts("placement")["key"] == 1
    assert Program(tmp_path / "out", toy.folder).facts("placement")["key"] == 0
    call("verify", "out")


def test_a_log_from_fewer_models_is_accepted(call, toy, tmp_path, protection_keys):
    stock = toy.pair("missed.c", *WITH_OPENSSL).stock.path
    options = "--model", toy.model
    call(stock, "-o", "staged", *options, "--exclude", "libssl.*", "--on-violation", "log")
    assert Program(tmp_path / "staged", toy.folder).run("parse").status == 0
    call(stock, "-o", "out", *options, "--profile", "staged.violations")
    assert Program(tmp_path / "out", toy.folder).facts("parse")["pieces"] > 0


@pytest.mark.parametrize("glob", ["libcrypto.so.3", "libssl*", "*/x86_64-linux-gnu/libcrypto.*"])
def test_excluding_a_library_leaves_out_its_model(call, toy, tmp_path, glob):
    stock = user_of(toy, tmp_path / "stock", f"-Wl,-rpath,{toy.folder}", *WITH_OPENSSL)
    result = call(stock, "-o", "out", "--model", toy.model, "--exclude", glob, "--exclude", "typo*")
    assert [path.name for path in bundled(tmp_path / "out")] == ["libharden-rt.so", "libtoy.so"]
    assert "the openssl model is left out" in result.stderr
    assert "typo*: --exclude matches no library" in result.stderr


def test_a_secondary_model_that_fails_is_left_out(call, toy, tmp_path):
    (tmp_path / "empty.c").write_text("int nothing(void) { return 0; }")
    impostors = [
        build_library(tmp_path / f"lib{n}.so.3", tmp_path / "empty.c") for n in ("ssl", "crypto")
    ]
    flags = f"-Wl,-rpath,{toy.folder}:{tmp_path}", "-Wl,--no-as-needed", *impostors
    stock = user_of(toy, tmp_path / "stock", *flags)
    result = call(stock, "-o", "out", "--model", toy.model)
    assert "the openssl model is left out" in result.stderr
    assert manifest(tmp_path / "out")["models"] == ["toy"]
    assert "libcrypto.so.3: cannot be traced" in call(stock, "-o", "out", status=2).stderr


def test_a_model_needs_only_the_libraries_that_its_driver_needs(call, toy, tmp_path):
    wider = toy.folder / "wider.toml"
    wider.write_text(toy.model.read_text().replace('"libtoy.so"', '"libabsent.so", "libtoy.so"'))
    stock = user_of(toy, tmp_path / "stock", f"-Wl,-rpath,{toy.folder}")
    call(stock, "-o", "out", "--model", wider)
    assert sources(tmp_path / "out") == {"libtoy.so": toy.library}
    assert manifest(tmp_path / "out")["allocations"]


def test_a_module_brings_its_libraries(call, tmp_path, protection_keys):
    module = programs.build(tmp_path / "modules/module.so", MODULE)
    host = programs.build(tmp_path / "host", "host.c -Wl,--enable-new-dtags,-rpath,$ORIGIN/modules")
    refusal = call(host, "-o", "out", status=2).stderr
    assert all(word in refusal for word in ("nothing to protect", "--secret", "--run", "--with"))
    assert "absent.so: no such file" in call("show", host, "--with", "absent.so", status=2).stderr
    output = tmp_path / "out"
    call(host, "-o", output, "--with", module.name)
    # The last two are found only if `dlopen` still sees who called it.
    for name in [module, module.name, "$ORIGIN/modules/module.so"]:
        assert loaded_copies(run(output, name).decode()) == bundled(output)


@pytest.fixture
def tree(toy, tmp_path):
    """An unpacked package, whose library is a build of its own in /opt/toy."""
    tree = tmp_path / "tree"
    for folder in ["opt/toy", "usr/lib", "usr/bin", "etc/ld.so.conf.d"]:
        (tree / folder).mkdir(parents=True)
    (tree / "opt/toy/libtoy.so").write_bytes(toy.library.read_bytes() + b"packaged")
    return tree


@pytest.mark.parametrize("way", ["rpath", "origin", "link", "climbing", "configuration", "cache"])
def test_libraries_are_found_in_a_sysroot(call, toy, tree, tmp_path, way):
    flags = {"rpath": ["-Wl,-rpath,/opt/toy"], "origin": ["-Wl,-rpath,$ORIGIN/../../opt/toy"]}
    user_of(toy, tree / "usr/bin/real", *flags.get(way, []))
    (tree / "usr/bin/program").symlink_to("/usr/bin/real")
    if way in ("link", "climbing"):
        start = "/" if way == "link" else "../" * 20
        (tree / "usr/lib/libtoy.so").symlink_to(f"{start}opt/toy/libtoy.so")
    if way in ("configuration", "cache"):
        (tree / "etc/ld.so.conf").write_text("include ld.so.conf.d/*.conf\n")
        (tree / "etc/ld.so.conf.d/toy.conf").write_text("/opt/toy # here\ninclude ../ld.so.conf\n")
    if way == "cache":
        (tree / "etc/ld.so.conf").write_text("/opt/toy\n")
        run("unshare", "-r", "/sbin/ldconfig", "-r", tree)
        (tree / "etc/ld.so.conf").unlink()
    result = call("tree/usr/bin/program", "-o", "out", "--sysroot", "tree", "--model", toy.model)
    assert sources(tmp_path / "out") == {"libtoy.so": tree / "opt/toy/libtoy.so"}
    assert f"{tree}: lacks ld-linux-x86-64.so.2, libc.so.6; this machine's" in result.stderr
    for path in [tmp_path / "out", *bundled(tmp_path / "out")]:
        assert bytes(tree) not in path.read_bytes()
    call("verify", "out")


def test_no_link_leads_out_of_a_sysroot(call, toy, tree):
    user_of(toy, tree / "usr/bin/program")
    (tree / "usr/lib/libtoy.so").symlink_to(toy.library)
    options = "--model", toy.model, "--sysroot"
    refusal = call("show", "/usr/bin/program", *options, tree, status=2).stderr
    assert "needs the library libtoy.so, which was not found" in refusal
    assert (
        "absent: is not a folder" in call("show", toy.library, *options, "absent", status=2).stderr
    )


def test_a_driver_runs_on_the_newer_glibc_of_a_sysroot(call, toy, tree, tmp_path):
    """The library needs a version of glibc's that this machine's lacks."""
    for folder in ["lib", "lib64"]:
        (tree / folder).mkdir()
    shutil.copy(SYSTEM / "ld-linux-x86-64.so.2", tree / "lib64")
    libc = (SYSTEM / "libc.so.6").read_bytes()
    # The second is the first one's ELF hash, by which ld.so compares versions first.
    renamed = {b"GLIBC_2.26\0": b"GLIBC_2.96\0", b"\x86\x91\x96\x06": b"\x16\x91\x96\x06"}
    for old, new in renamed.items():
        libc = libc.replace(old, new)
    (tree / "lib/libc.so.6").write_bytes(libc)
    (tmp_path / "new.c").write_text("#include <stdlib.h>\nvoid *newer = reallocarray;")
    inputs = SOURCES / "toy/toy.c", tmp_path / "new.c", tree / "lib/libc.so.6"
    assert b"GLIBC_2.96" in build_library(tree / "opt/toy/libtoy.so", *inputs).read_bytes()
    program = user_of(toy, tree / "usr/bin/program", "-Wl,-rpath,/opt/toy")
    result = call(program, "-o", "out", "--sysroot", tree, "--model", toy.model)
    assert "lacks" not in result.stderr
    assert manifest(tmp_path / "out")["allocations"]
