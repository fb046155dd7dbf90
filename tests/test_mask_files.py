"""What `--mask` writes around the copies: unwind tables, variables, the report, the checks."""

import json
import re
import struct
import subprocess
import sys
from pathlib import Path

import lief
import pytest

from tests import test_verify as verification
from tests.support.own_code import KEY, protect
from tests.support.processes import TIMEOUT, run
from tests.support.product import ROOT
from tests.support.programs import bundled, copy_with_libraries, libraries_of
from tests.support.testbins import SOURCES, build, build_library

call, problems = verification.call, verification.problems

GLOBALS = SOURCES / "own/globals.c"
FRAMES = SOURCES / "own/frames.cc"
SMALLEST_LIBRARY = Path("/usr/lib/x86_64-linux-gnu/libcrypt.so.1")
HASHES_A_PASSWORD = """
import ctypes, sys
crypt = ctypes.CDLL(sys.argv[1]).crypt
crypt.restype = ctypes.c_char_p
print(crypt(b"password", b"$6$salt"))
"""


def masked(harden, stock, *options):
    (stock.parent / "key").write_text(KEY)
    return protect(harden, stock, "--mask", *(options or ["--run={} traced"]))


def masked_count(stock, hardened, *arguments):
    """The last line that the hardened program prints, after comparing the others."""
    before, after = (
        run(program, "key", *arguments, cwd=stock.parent).splitlines()
        for program in (stock, hardened)
    )
    assert before[:-1] == after[:-1]
    assert before[-1] == b"0"
    return int(after[-1])


def report_of(harden, output):
    return json.loads(run(harden, "show", output, "--format=json"))


def warnings_of(harden, output):
    return "\n".join(warning["text"] for warning in report_of(harden, output)["warnings"])


@pytest.fixture(scope="module")
def with_globals(harden, tmp_path_factory):
    stock = build(tmp_path_factory.mktemp("globals") / "globals", GLOBALS)
    return stock, masked(harden, stock)


@pytest.fixture
def output(with_globals, tmp_path):
    """A copy, which a test may change."""
    return copy_with_libraries(with_globals[1], tmp_path)


@pytest.mark.usefixtures("protection_keys")
class TestRunning:
    @pytest.mark.parametrize(
        ("command", "options"),
        [
            ("c++ -O2", []),
            ("c++ -O0 -fno-pie -no-pie", ["--exclude=libstdc++*"]),
            ("clang++-14 -O2", ["--exclude=libstdc++*"]),
        ],
    )
    def test_exceptions_cross_every_kind_of_masked_frame(self, harden, tmp_path, command, options):
        compiler, *flags = command.split()
        stock = build(tmp_path / "frames", FRAMES, *flags, "-s", compiler=compiler)
        hardened = masked(harden, stock, "--run={} traced", *options)
        assert masked_count(stock, hardened) == 12
        assert "unwinder of its own" not in warnings_of(harden, hardened)

    def test_a_library_as_the_input(self, harden, tmp_path):
        run(harden, SMALLEST_LIBRARY, "-o", tmp_path / "masked.so", "--mask")
        stock, hardened = (
            run(sys.executable, "-c", HASHES_A_PASSWORD, library)
            for library in (SMALLEST_LIBRARY, tmp_path / "masked.so")
        )
        assert hardened == stock and b"$6$salt$" in stock

    def test_pointers_to_globals_compare_equal_wherever_they_are_made(self, with_globals):
        assert masked_count(*with_globals) == 3

    def test_a_stripped_output_runs_and_verifies(self, with_globals, output, problems):
        run("strip", output, *bundled(output))
        assert masked_count(with_globals[0], output) == 3
        assert not problems(output)

    def test_globals_of_a_module(self, harden, tmp_path):
        module = build_library(tmp_path / "module.so", GLOBALS, "-DMODULE")
        stock = build(tmp_path / "host", GLOBALS, "-DHOST")
        hardened = masked(harden, stock, f"--with={module}", f"--run={{}} traced {module}")
        assert masked_count(stock, hardened, module) == 3

    def test_globals_at_fixed_addresses_are_named_and_still_work(self, harden, tmp_path):
        stock = build(tmp_path / "globals", GLOBALS, "-fno-pie", "-no-pie")
        hardened = masked(harden, stock)
        assert masked_count(stock, hardened) == 0
        assert re.search(r"\(preset, .*is not masked: .*-fPIE", warnings_of(harden, hardened))


class TestCommand:
    @pytest.mark.parametrize(
        ("options", "message"),
        [
            (["--mask-generator=aes"], "--mask"),
            (["--mask", "--mask-generator=lfsr"], "aes, xorshift, rdrand"),
            (["--mask"], "is statically linked, and masking needs"),
        ],
    )
    def test_errors(self, harden, tmp_path, options, message):
        static = build(tmp_path / "static", GLOBALS, "-static")
        for command in ([static, "-o", tmp_path / "out"], ["show", static]):
            command = [harden, *command, *options]
            result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
            assert (result.returncode, result.stdout) == (2, "")
            assert message in result.stderr
        assert list(tmp_path.iterdir()) == [static]

    def test_the_same_options_give_the_same_bytes_and_others_another_plan(self, harden, tmp_path):
        def write(*options):
            run(harden, SMALLEST_LIBRARY, "-o", tmp_path / "out", *options)
            return [path.read_bytes() for path in (tmp_path / "out", *bundled(tmp_path / "out"))]

        first = write("--mask")
        assert write("--mask", "--mask-generator=aes") == first
        outputs = [first, write("--mask", "--mask-generator=xorshift"), write()]
        assert len({re.search(rb"harden 1 plan \w+", files[0])[0] for files in outputs}) == 3
        assert "mask" not in report_of(harden, tmp_path / "out")

    def test_the_report_says_what_is_masked(self, harden, output, tmp_path):
        mask = report_of(harden, output)["mask"]
        assert mask["generator"] == "aes"
        assert {variable["name"] for variable in mask["variables"]} >= {"large", "preset"}
        [file] = mask["files"]
        assert file["code_bytes"] == lief.ELF.parse(output).get_section(".harden.mask").size
        assert 0 < file["functions"] < file["instructions"]
        page = (ROOT / "docs/commands.md").read_text()
        assert [
            name for name in (*mask, *file, *mask["variables"][0]) if f"`{name}`" not in page
        ] == []
        text = run(harden, "show", output, "--report", tmp_path / "report.html").decode()
        for shown in (text, (tmp_path / "report.html").read_text()):
            assert all(part in shown for part in ("Masking with aes", "Masked copies", "preset"))

    def test_a_plan_names_a_librarys_masked_globals(self, harden):
        command = [harden, "show", SMALLEST_LIBRARY, "--mask", "--mask-generator=rdrand"]
        mask = json.loads(run(*command, "--format=json"))["mask"]
        assert (mask["generator"], mask["files"]) == ("rdrand", [])
        assert {variable["file"] for variable in mask["variables"]} == {SMALLEST_LIBRARY.name}

    def test_a_file_with_its_own_unwinder_is_named(self, harden, tmp_path):
        stock = build(tmp_path / "frames", FRAMES, "-static-libgcc", compiler="c++")
        hardened = masked(harden, stock, "--run={} traced", "--exclude=libstdc++*")
        assert "unwinder of its own" in warnings_of(harden, hardened)

    def test_each_secret_that_keeps_only_its_key_is_named(self, harden, tmp_path):
        stock = build(tmp_path / "holders", SOURCES / "own/holders.c")
        kinds = ("stream", "environment", "thread", "shared", "global", "heap")
        runs = [f"--run=echo mac a | {{}} {kind} traced" for kind in kinds]
        hardened = masked(harden, stock, "--secret=env:HOLDER_KEY", *runs)
        secrets = report_of(harden, hardened)["program"]["secrets"]
        left = [secret["memory"] for secret in secrets if "unmasked_because" in secret]
        assert set(left) == {"stream", "environment", "thread-local", "mapping"}
        assert warnings_of(harden, hardened).count("is not masked: ") == len(left)

    @pytest.mark.parametrize("flag", ["-O0", "-fno-plt", "-D_FORTIFY_SOURCE=2"])
    def test_heap_objects_that_the_c_library_fills_are_named(self, harden, tmp_path, flag):
        stock = build(tmp_path / "made", SOURCES / "own/made_by_libc.c", flag)
        makers = ("getline", "getdelim", "asprintf", "strdup")
        hardened = masked(harden, stock, *(f"--run={{}} {maker} traced" for maker in makers))
        secrets = report_of(harden, hardened)["program"]["secrets"]
        named = ["unmasked_because" in one for one in secrets if one["memory"] == "heap"]
        assert sorted(named) == [False, True, True, True]
        assert warnings_of(harden, hardened).count("is not masked: `getline`") == 3


def table_field(path, index):
    """The file offset at which a field of `struct mask_image` points."""
    binary, content = lief.ELF.parse(path), path.read_bytes()
    offset = binary.virtual_address_to_offset
    description = offset(int(re.search(rb"harden-mask 1 at (\w+)", content)[1], 16))
    return offset(struct.unpack_from("<I", content, description + 4 * index)[0])


class TestVerifying:
    def test_an_output_is_whole_and_has_no_stray_sequence(self, harden, call, output):
        result = call(output)
        assert result.returncode == 0 and "masked instructions" in result.stdout
        run(harden, "audit", output, libraries_of(output))

    @pytest.mark.parametrize(
        "pattern",
        [
            rb"\xff\x15(.)",  # A call through a link.
            rb"\x0f\x85..(\x00)\x00",  # A branch within a copy.
            rb"\x24(.)\x07\x00\x40.{,12}\x48\x8d\x64\x24\xf8",  # The mask share of a push.
        ],
    )
    def test_changed_code(self, output, problems, pattern):
        verification.add_one(output, verification.find(output, ".harden.mask", pattern))
        assert (output.name, "mask") in problems(output)

    @pytest.mark.parametrize(
        ("field", "offset"),
        [(4, 2), (4, 7), (6, 2), (6, 7), (8, 0), (10, 0)],
        ids=["entry", "its copy", "origin", "its original", "variable", "pointer"],
    )
    def test_a_changed_table(self, output, problems, field, offset):
        verification.add_one(output, table_field(output, field) + offset)
        assert (output.name, "mask") in problems(output)

    def test_a_sequence_among_the_copies(self, output, problems):
        content = bytearray(output.read_bytes())
        at = verification.find(output, ".harden.mask", rb"(\xcc{3})")
        content[at : at + 3] = b"\x0f\x01\xef"
        output.write_bytes(content)
        assert (output.name, "sequence") in problems(output)
