"""Files that are endless, huge, deeply nested, or that claim far more than they hold.

Each command gets little memory and processor time, so one that reads on fails the test.
"""

import gzip
import json
import os
import shutil
import struct
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.support import crafted
from tests.support.archives import tar, zstd
from tests.support.audit import WRPKRU, with_sequence
from tests.support.crafted import BASE, Tag
from tests.support.processes import TIMEOUT, run
from tests.support.testbins import SOURCES

PROGRAM = "/usr/bin/true"
TERABYTE = 1 << 40
WORKLOAD = b'{"kind":"harden-workload","schema":1,'
LIBRARY_PROFILE = b'{"kind":"harden-profile","schema":1,'
LOG = b'{"kind":"harden-violation","schema":1,'
BASELINE = b'{"kind":"audit-baseline","schema":1,'
MODEL = (SOURCES / "toy/toy.toml").read_text().replace('"driver"', '"built-in:openssl"')

# The arguments that make harden read `input`, and how a file of that kind starts.
READERS = {
    "program": (["input", "-o", "out"], Path(PROGRAM).read_bytes()),
    "degadget": (["degadget", "input", "-o", "out"], Path(PROGRAM).read_bytes()),
    "verify": (["verify", "input"], Path(PROGRAM).read_bytes()),
    "module": (["show", PROGRAM, "--with=input"], Path(PROGRAM).read_bytes()),
    "workload": (["show", PROGRAM, "--profile=input"], WORKLOAD),
    "profile": (["show", "input"], LIBRARY_PROFILE),
    "log": (["show", "input"], LOG),
    "model": (["show", PROGRAM, "--model=input"], b"schema = 1\n"),
    "baseline": (["audit", PROGRAM, "--baseline=input"], BASELINE),
    "secret": (["scan", "--pid=PID", "--secret=file:input"], b""),
    "passphrase": (["scan", "--pid=PID", "--secret=env:PATH", "--passphrase=file:input"], b""),
}


@pytest.fixture(scope="module")
def sleeper():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process.pid
        process.kill()


@pytest.fixture
def call(harden, tmp_path, sleeper):
    def bounded(*arguments, **options):
        words = [str(word).replace("=PID", f"={sleeper}") for word in arguments]
        command = ["prlimit", f"--data={1 << 30}", "--cpu=20", "--core=0", harden, *words]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT, **options
        )

    return bounded


@pytest.fixture
def refusal(call):
    def message(*arguments):
        result = call(*arguments)
        assert result.returncode == 2, result.stderr
        return result.stderr

    return message


@pytest.fixture
def file(tmp_path):
    return tmp_path / "input"


def sparse(path, start, size=TERABYTE):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(start)
    os.truncate(path, size)


@pytest.mark.parametrize("reader", READERS)
def test_a_pipe_a_device_and_a_terabyte_of_holes(refusal, file, reader):
    arguments, start = READERS[reader]
    sparse(file, start)
    assert "input: exceeds the limit of" in refusal(*arguments)
    for make in (os.mkfifo, lambda path: path.symlink_to("/dev/zero")):
        file.unlink()
        make(file)
        assert "input: is " in refusal(*arguments)


def test_a_baseline_may_come_from_a_command(call, tmp_path):
    program = with_sequence(tmp_path / "program")
    call("audit", program, "--write-baseline=accepted", check=True)
    piped = call(
        "audit", program, "--baseline=/dev/stdin", input=(tmp_path / "accepted").read_text()
    )
    assert piped.returncode == 0


def test_an_endless_pipe(call):
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as writer:
        result = call("show", PROGRAM, "--model=/dev/stdin", stdin=writer.stdout)
        writer.kill()
    assert "exceeds the limit of" in result.stderr


def test_a_huge_file_is_not_replaced_by_a_baseline(refusal, file):
    sparse(file, b"")
    assert "is not a baseline" in refusal("audit", PROGRAM, "--write-baseline=input")


@pytest.mark.parametrize("command", ["show", "verify"])
def test_the_manifest_of_an_output(call, refusal, tmp_path, command):
    call(PROGRAM, "-o", "out", "--keyed-heap=all", check=True)
    (manifest,) = (tmp_path / "out.libs").glob("*.json")
    sparse(manifest, b"{")
    assert "exceeds the limit of" in refusal(command, "out")
    manifest.unlink()
    os.mkfifo(manifest)
    assert "is a pipe" in refusal(command, "out")


@pytest.mark.parametrize("reader", ["workload", "profile", "log", "baseline"])
@pytest.mark.parametrize("opening", [b"[", b'{"a":'])
def test_deep_json(refusal, file, reader, opening):
    arguments, start = READERS[reader]
    closing = b"]" if opening == b"[" else b"}"
    file.write_bytes(start + b'"deep":' + opening * 200_000 + b"0" + closing * 200_000 + b"}")
    assert "input: " in refusal(*arguments)


def rule(*patterns):
    return f"[[public]]\nfunctions = {json.dumps(patterns)}\n"


MODELS = {
    "arrays": ("a = " + "[" * 100_000, "line 1: "),
    "tables": ("a = " + "{a=" * 50_000, "line 1: "),
    "keys": ("a." * 100_000 + "a = 1", "line 1: "),
    "headers": ("[" + "a." * 100_000 + "a]", "line 1: "),
    "braces": (MODEL + rule("{a,b}" * 100), "functions in a model"),
    "rules": (MODEL + rule("{a,b,c,d}" * 6) * 2000, "functions in a model"),
    "names": (MODEL + rule("{a,b}" * 12 + "n" * 200_000), "bytes of function names"),
    "versions": (f"other_versions = {[['a']] * 10_000}\n{MODEL}", "other versions"),
}


@pytest.mark.parametrize("name", MODELS)
def test_models(refusal, file, name):
    text, cause = MODELS[name]
    file.write_text(text)
    assert cause in refusal(*READERS["model"][0])


def test_a_profile_whose_ranges_all_overlap(harden, call, file):
    reading = "--secret=stdin", "--run=echo a throw-away secret | {}"
    run(harden, "trace", "/usr/bin/cat", "-o", file, *reading)
    profile = json.loads(file.read_text())
    ranges = ([low, 400_000 - low] for low in range(150_000))
    profile["holders"] += [[{"global": {"file": 0, "bytes": r}}, {"sent": True}] for r in ranges]
    file.write_text(json.dumps(profile))
    result = call("show", "/usr/bin/cat", "--profile=input", "--profile=input")
    assert result.returncode == 0, result.stderr


LONG_NAME = b"n" * 500_000 + b"\0"
VERSION_RECORD = struct.pack("<8xII", 16, 16)
ELF_FILES = {
    "program headers": lambda: crafted.elf(segments=[(crafted.NOTE, 0, 0, 0)] * 60_000),
    "times its own size": lambda: crafted.elf(
        bytes(1 << 20), segments=[(crafted.LOAD, 0, n << 24, 1 << 20) for n in range(1, 8000)]
    ),
    "dynamic entries": lambda: crafted.elf(dynamic=[(Tag.DEBUG, 0)] * 100_000),
    "sections": lambda: crafted.elf(sections=200_000),
    "in its names": lambda: crafted.elf(LONG_NAME, sections=50_000),
    "table in its names": lambda: crafted.with_strings(
        LONG_NAME,
        [(Tag.SYMTAB, BASE + len(LONG_NAME) + 8), (Tag.HASH, BASE + len(LONG_NAME))],
        struct.pack("<II", 0, 50_000) + bytes(24 * 50_000),
    ),
    "relocations": lambda: crafted.elf(
        b"\xff" * (4 << 20), dynamic=[(Tag.RELR, BASE), (Tag.RELRSZ, 4 << 20)]
    ),
    "symbol versions": lambda: crafted.elf(VERSION_RECORD * 100_000, dynamic=[(Tag.VERNEED, BASE)]),
    "name of a library": lambda: crafted.with_strings(LONG_NAME, [(Tag.NEEDED, 0)]),
    "names and search paths": lambda: crafted.with_strings(LONG_NAME, [(Tag.RPATH, 0)] * 10_000),
    "folders": lambda: crafted.with_strings(b":" * 500_000 + b"\0", [(Tag.RPATH, 0)]),
    "notes and tables": lambda: crafted.elf(
        WRPKRU, segments=[(crafted.NOTE, 0, n * 16, 12) for n in range(8000)]
    ),
}


@pytest.mark.parametrize("cause", ELF_FILES)
def test_counts_in_an_elf_file(call, refusal, file, cause):
    file.write_bytes(ELF_FILES[cause]())
    message = refusal("degadget", "input", "-o", "out")
    assert "input: exceeds the limit of" in message and cause in message
    # An audit reads fewer tables, and need refuse only for those.
    assert call("audit", "input").returncode in (0, 1, 2)


def test_an_audit_reads_no_terabyte(call, refusal, file):
    sparse(file, crafted.elf(segments=[(crafted.LOAD, 0, TERABYTE, TERABYTE)]))
    assert "executable bytes" in refusal("audit", "input")
    whole = bytearray(crafted.elf(WRPKRU, sections=2))
    struct.pack_into("<I24xQ", whole, len(whole) - 60, crafted.SYMBOL_TABLE, 24 << 30)
    sparse(file, whole)
    assert call("audit", "input").returncode == 1


def test_an_audit_lists_each_sequence_among_many_sections(call, file):
    file.write_bytes(crafted.elf(WRPKRU * 50_000, sections=30_000))
    report = json.loads(call("audit", "input", "--format=json").stdout)
    assert len(report["files"][0]["findings"]) == 50_000


def test_a_terabyte_of_zeroed_memory_costs_nothing(call, file):
    file.write_bytes(crafted.elf(zeroes=TERABYTE))
    for command in (["degadget", "input", "-o", "out"], ["verify", "out"], ["audit", "out"]):
        assert call(*command).returncode == 0


def test_libraries_that_need_each_other(refusal, tmp_path):
    for name, other in ("ab", "ba"):
        needs = crafted.with_strings(f"./{other}\0".encode(), [(Tag.NEEDED, 0)] * 10_000)
        (tmp_path / name).write_bytes(needs)
    assert "nothing to protect" in refusal("show", "a")


@pytest.mark.parametrize(
    "name", ["etc/ld.so.cache", "etc/ld.so.conf", "lib/x86_64-linux-gnu/libc.so.6"]
)
def test_the_files_of_a_sysroot(refusal, tmp_path, name):
    path, arguments = tmp_path / "root" / name, ("show", "root/true", "--sysroot=root")
    sparse(path, Path(PROGRAM).read_bytes())
    shutil.copy(PROGRAM, tmp_path / "root")
    assert f"{name}: exceeds the limit of" in refusal(*arguments)
    path.unlink()
    os.mkfifo(path)
    # ld.so does without its settings, but not without a library.
    assert ("is a pipe" if "libc" in name else "nothing to protect") in refusal(*arguments)


def test_a_long_chain_of_includes(refusal, tmp_path):
    (tmp_path / "root/etc").mkdir(parents=True)
    for number in range(1100):
        name = f"{number}/next" if number else "ld.so.conf"
        (tmp_path / f"root/etc/{number + 1}").mkdir()
        (tmp_path / "root/etc" / name).write_text(f"include /etc/{number + 1}/next\n")
    assert "that ld.so.conf includes" in refusal("show", PROGRAM, "--sysroot=root")


def test_a_name_that_each_inner_member_would_repeat(refusal, file):
    file.write_bytes(zstd(tar({"n" * (1 << 20): tar({"inner": b"1"})}, tarfile.GNU_FORMAT)))
    assert "the path of a member" in refusal("audit", "input")


def test_an_archive_of_little_but_sequences(harden, file):
    member = tar({"full": crafted.elf(WRPKRU * 190_000, entry=0)})
    file.write_bytes(gzip.compress(member) * 10_000)
    result = subprocess.run(
        [harden, "audit", file], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, timeout=TIMEOUT
    )
    assert b"findings in one archive" in result.stderr


def der(tag, *parts):
    body = b"".join(parts)
    length = len(body).to_bytes(max(1, (len(body).bit_length() + 7) // 8))
    return (
        bytes([tag]) + (length if len(body) < 128 else bytes([0x80 | len(length)]) + length) + body
    )


def integer(number):
    return der(2, number.to_bytes(number.bit_length() // 8 + 1))


def oid(digits):
    return der(6, bytes.fromhex(digits))


def encrypted(function, *costs):
    derivation = der(0x30, oid(function), der(0x30, der(4, bytes(8)), *map(integer, costs)))
    aes = der(0x30, oid("60864801650304012a"), der(4, bytes(16)))
    scheme = der(0x30, oid("2a864886f70d01050d"), der(0x30, derivation, aes))
    return der(0x30, scheme, der(4, bytes(32)))


def wrapped_in_itself():
    key, rsa = b"", der(0x30, oid("2a864886f70d010101"))
    for _ in range(5000):
        key = der(0x30, integer(0), rsa, der(4, key))
    return key


KEYS = {
    "rounds of PBKDF2": lambda: encrypted("2a864886f70d01050c", 4_000_000_000),
    "scrypt": lambda: encrypted("2b06010401da47040b", 1 << 40, 8, 1),
    "damaged PKCS#8": wrapped_in_itself,
    "bytes for a private key": lambda: der(0x30, *[der(2, bytes(range(1, 256)) * 4000)] * 9),
}


@pytest.mark.parametrize("cause", KEYS)
def test_keys(refusal, file, cause):
    file.write_bytes(KEYS[cause]())
    assert cause in refusal(*READERS["secret"][0], "--passphrase=env:PATH")
