"""`harden move`: every function of installed programs and their libraries, with nothing added."""

import json
import signal
import subprocess

import lief
import pytest

from tests.support import programs
from tests.support.moving import Mover, listed_work
from tests.support.processes import run

WORK = listed_work("installed.txt")


@pytest.fixture(scope="module")
def mover(harden, tmp_path_factory):
    return Mover(harden, tmp_path_factory.mktemp("moving"))


def test_the_list_has_200_programs():
    assert len({work.find().resolve() for work in WORK}) >= 200


@pytest.mark.parametrize("work", WORK, ids=str)
def test_an_installed_program_behaves_as_before(mover, work):
    before, after = mover.before_and_after(work)
    assert before.status == 0, before.stderr
    assert after == before


def test_the_copies_are_what_runs(harden, tmp_path):
    moved = tmp_path / "true"
    run(harden, "move", "/usr/bin/true", "-o", moved)
    run(moved)
    copies = lief.parse(moved).get_section(".harden.copies")
    with moved.open("r+b") as file:
        file.seek(copies.offset)
        file.write(b"\xcc" * copies.size)
    assert subprocess.run(["prlimit", "--core=0", moved]).returncode == -signal.SIGTRAP


def test_each_function_that_stays_has_a_reason(harden, tmp_path):
    stock, moved = programs.build(tmp_path / "stock", "immovable.s"), tmp_path / "moved"
    report = json.loads(run(harden, "move", stock, "-o", moved, "--format=json"))
    assert {left["symbol"]: left["reason"] for left in report["left"]}.items() >= {
        "own_address": "own-address",
        "transaction": "transaction",
        "computed_jump": "computed-jump",
        "no_room": "no-room",
    }.items()
    assert "main" not in [left["symbol"] for left in report["left"]]
    assert b"(own_address): it reads its own address" in run(harden, "move", stock, "-o", moved)
    run(moved)


def test_generated_code_that_the_program_copies_stays(harden, tmp_path):
    stock, moved = programs.build(tmp_path / "stock", "portable.s"), tmp_path / "moved"
    report = json.loads(run(harden, "move", stock, "-o", moved, "--format=json"))
    run(moved)
    portable = [left["symbol"] for left in report["left"] if left["reason"] == "portable"]
    assert portable == ["block", "last"]


def test_a_file_whose_code_the_loader_changes_is_refused(harden, tmp_path):
    source = b"long g; long *f(void) { return &g; }"
    flags = "-shared -fno-pic -mcmodel=large -Wl,-z,notext -xc - -o stock.so"
    run("cc", *flags.split(), stdin=source, cwd=tmp_path)
    command = [harden, "move", "stock.so", "-o", "moved.so"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2
    assert "stock.so: the loader changes its code" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["stock.so"]


def test_libraries_beside_the_input_are_still_found(harden, tmp_path):
    library = programs.build(tmp_path / "in/libmodule.so", programs.MODULE)
    flags = "caller.c -lmodule -lssl -lcrypto -Wl,-rpath,$ORIGIN"
    stock = programs.build(tmp_path / "in/caller", flags, f"-L{library.parent}")
    run(harden, "move", stock, "-o", tmp_path / "caller")
    assert str(library) in run(tmp_path / "caller").decode()


@pytest.mark.parametrize("binding", ["-z lazy", "-z now", "-z lazy -fcf-protection -z ibtplt"])
def test_a_call_of_an_own_export_can_still_be_interposed(harden, tmp_path, binding):
    def build(output, source, flags="-shared -fPIC"):
        run("cc", "-O2", "-xc", "-", *flags.split(), "-o", output, stdin=source, cwd=tmp_path)

    own = b"""int value(void) { return 1; }
        int call(void) { return 10 * value(); }
        int tail(void) { return value(); }"""
    main = b"""int call(void), tail(void), printf(const char *, ...);
        int main(void) { for (int i = 0; i < 2; i++) printf("%d ", call() + tail()); }"""
    build("stock.so", own, f"-shared -fPIC {binding}")
    run(harden, "move", "stock.so", "-o", "libown.so", cwd=tmp_path)
    build("other.so", b"int value(void) { return 2; }")
    build("main", main, "-L. -lown -Wl,-rpath,$ORIGIN")
    assert run(tmp_path / "main") == b"11 11 "
    assert run("env", "LD_PRELOAD=./other.so", "./main", cwd=tmp_path) == b"22 22 "
