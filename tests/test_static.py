"""Statically linked, stripped programs, which get the runtime inside them."""

import json
import os
import random
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest

from tests.support import memory, product, testbins
from tests.support.processes import TIMEOUT, run, wait_until_asleep
from tests.support.programs import libraries_of

ORDER = 2**252 + 27742317777372353535851937790883648493
CASES = ["threads", "handlers", "forks", "jumps", "exceptions", "memory", "filter"]

pytestmark = pytest.mark.usefixtures("protection_keys")


def gimli(state):
    words = [int.from_bytes(state[at : at + 4], "little") for at in range(0, 48, 4)]
    for number in range(24, 0, -1):
        for i in range(4):
            x = (words[i] << 24 | words[i] >> 8) % 2**32
            y = (words[4 + i] << 9 | words[4 + i] >> 23) % 2**32
            z = words[8 + i]
            words[8 + i] = (x ^ z << 1 ^ (y & z) << 2) % 2**32
            words[4 + i] = (y ^ x ^ (x | z) << 1) % 2**32
            words[i] = (z ^ y ^ (x & y) << 3) % 2**32
        if number % 4 == 0:
            words[:4] = words[1] ^ 0x9E377900 ^ number, words[0], words[3], words[2]
        elif number % 4 == 2:
            words[:4] = words[2], words[3], words[0], words[1]
    return bytearray(b"".join(word.to_bytes(4, "little") for word in words))


def scalar_of(seed):
    """What `key_expand` derives."""
    state = bytearray(48)
    for piece in b"scalar", seed:
        for at, byte in enumerate(piece + b"\1"):
            state[at % 16] ^= byte
            if at % 16 == 15:
                state = gimli(state)
        state[47] ^= 1
        state = gimli(state)
    wide = b""
    while len(wide) < 64:
        wide += state[:16]
        state = gimli(state)
    return (int.from_bytes(wide, "little") % ORDER).to_bytes(32, "little")


def new_key(path, number):
    path.write_bytes(random.Random(number).randbytes(32))
    return path


@pytest.fixture(scope="module", params=["-static", "-static-pie"])
def linking(request):
    return request.param


@pytest.fixture(scope="module")
def signer(linking, hardened, tmp_path_factory):
    """The stock and the hardened program."""
    folder = tmp_path_factory.mktemp("signer")
    sources = sorted((testbins.SOURCES / "signer").glob("*.c"))
    stock = testbins.build(folder / "signer", *sources, linking, "-s")
    key = new_key(folder / "traced.key", 0)
    return stock, hardened(
        stock,
        f"--secret=file:{key}",
        f"--run=echo hello | {{}} sign {key}",
        f"--run=echo sign hello | {{}} serve {key}",
    )


@contextmanager
def serving(program, key):
    """Gives the process, and a function that sends it a request and returns the answer."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = ["prlimit", "--core=0", program, "serve", key]
    with subprocess.Popen(command, text=True, bufsize=1, **pipes) as process:

        def ask(request):
            process.stdin.write(f"{request}\n")
            return process.stdout.readline().strip()

        try:
            assert process.stdout.readline() == "ready\n"
            yield process, ask
        finally:
            process.kill()


def test_the_key_and_its_scalar_are_exposed_only_in_the_stock_signer(harden, signer, tmp_path):
    key = new_key(tmp_path / "key", 1)
    scalar = tmp_path / "scalar"
    scalar.write_bytes(scalar_of(key.read_bytes()))
    scans = []
    for program in signer:
        with serving(program, key) as (process, ask):
            assert len(ask("sign something new")) == 128
            wait_until_asleep(process.pid)
            scans.append([product.scan(harden, process.pid, secret) for secret in (key, scalar)])
    for stock, protected in zip(*scans, strict=True):
        assert stock.exposed > 0
        assert protected.exposures() == []
        assert protected.protected > 0


def test_signatures_equal_stock_with_unseen_keys_messages_and_options(signer, tmp_path):
    stock, protected = signer
    key = tmp_path / "key"
    public = run(protected, "keygen", key)
    assert public == run(stock, "public", key) == run(protected, "public", key)
    for size, context in (0, ""), (17, "invoices"), (100_000, "x" * 40):
        message = random.Random(size).randbytes(size)
        options = ("--context", context)
        for more in ("--binary",), ():
            signature = run(protected, "sign", key, *options, *more, stdin=message)
            assert signature == run(stock, "sign", key, *options, *more, stdin=message)
        check = [protected, "verify", public.strip(), signature.strip(), *options]
        assert run(*check, stdin=message) == b"good\n"
        forged = subprocess.run(check, input=message + b"!", capture_output=True, timeout=TIMEOUT)
        assert (forged.returncode, forged.stdout) == (1, b"bad\n")


@pytest.mark.parametrize("content", [None, b"short"])
def test_errors_about_the_key_equal_stock(signer, tmp_path, content):
    if content:
        (tmp_path / "key").write_bytes(content)
    results = [
        subprocess.run([program, "public", tmp_path / "key"], capture_output=True, timeout=TIMEOUT)
        for program in signer
    ]
    assert [result.returncode for result in results] == [2, 2]
    assert results[0].stderr == results[1].stderr


def test_an_over_read_leaks_the_key_only_from_the_stock_signer(signer, tmp_path):
    key = new_key(tmp_path / "key", 2)
    leaks = []
    for program in signer:
        with serving(program, key) as (_, ask):
            answer = bytes.fromhex(ask("echo 8192"))
        assert len(answer) == 8192
        leaks.append([part in answer for part in (key.read_bytes(), scalar_of(key.read_bytes()))])
    assert leaks == [[True, True], [False, False]]


def test_a_read_at_the_keys_address_stops_only_the_hardened_signer(signer, tmp_path):
    key = new_key(tmp_path / "key", 3)
    scalar = scalar_of(key.read_bytes())
    with serving(signer[0], key) as (process, ask):
        assert ask(f"peek {memory.find(process.pid, scalar)[0][0]}") == scalar.hex()
    with serving(signer[1], key) as (process, ask):
        assert ask(f"peek {memory.find(process.pid, scalar)[0][0]}") == ""
        assert process.wait(TIMEOUT) == -signal.SIGABRT
        assert "harden: violation: the instruction at signer+0x" in process.stderr.read()


def test_the_output_is_one_file_that_survives_strip_and_every_check(harden, signer, tmp_path):
    stock, protected = signer
    assert os.listdir(libraries_of(protected)) == ["harden.json"]
    alone = tmp_path / protected.name
    run("strip", protected, "-o", alone)
    key = new_key(tmp_path / "key", 4)
    assert run(alone, "sign", key) == run(stock, "sign", key)

    shutil.copytree(libraries_of(protected), libraries_of(alone))
    assert subprocess.run([harden, "audit", stock], capture_output=True).returncode == 1
    for program in protected, alone:
        run(harden, "audit", program)
        (file,) = json.loads(run(harden, "verify", program, "--format=json"))["files"]
        assert file["gates"] > 0 and file["guarded_xrstors"] > 0 and file["stubs"] > 0
        assert b"signer" in run(harden, "show", program)


@pytest.fixture(scope="module")
def crossings(linking, hardened, tmp_path_factory):
    folder = tmp_path_factory.mktemp("crossings")
    source = testbins.SOURCES / "static/crossings.cc"
    stock = testbins.build(folder / "crossings", source, linking, "-s", compiler="c++")
    key = new_key(folder / "key", 5)
    workloads = (f"--run=cd {folder} && {{}} {case}" for case in ("none", "memory"))
    output = hardened(stock, f"--secret=file:{key}", *workloads)
    new_key(key, 6)
    return testbins.Pair(testbins.Program(stock, folder), testbins.Program(output, folder))


@pytest.mark.parametrize("case", CASES)
def test_leaving_a_gate_in_an_unseen_way_behaves_as_stock(crossings, case):
    stock, protected = crossings.facts(case)
    assert len(stock) > 2
    assert protected == stock


def test_a_secret_variable_is_hidden_and_still_passed_on(harden, hardened, linking, tmp_path):
    source = testbins.SOURCES / "static/token.c"
    stock = testbins.build(tmp_path / "token", source, linking, "-s")
    protected = hardened(stock, "--secret=env:TOKEN", "--run=TOKEN=a-token-for-the-trace {}")
    token = "another token, which no trace saw"
    # Its first shell scans the program, and the second is the program.
    scan = f"{harden} scan --pid $PPID --secret env:TOKEN > /dev/null; echo $?"
    command = f'echo "$TOKEN"; if mkdir once; then {scan}; fi'
    lines = []
    for program in stock, protected:
        lines.append(run("env", f"TOKEN={token}", program, command, cwd=tmp_path).split(b"\n"))
        (tmp_path / "once").rmdir()
    assert lines[0][1:] == [token.encode(), b"1", token.encode(), b""]
    assert lines[1] == [lines[0][0], token.encode(), b"0", token.encode(), b""]


def test_a_program_without_glibc_is_refused(harden, tmp_path):
    source = tmp_path / "bare.c"
    source.write_text('void _start(void) { __asm__("syscall" : : "a"(60), "D"(0)); }')
    program = testbins.build(tmp_path / "bare", source, "-static", "-nostdlib")
    command = [harden, program, "-o", tmp_path / "out", "--secret=stdin", "--run={}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 2
    assert f"{program}: is statically linked with musl, a glibc before 2.34 or no" in result.stderr
