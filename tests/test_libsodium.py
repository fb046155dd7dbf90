"""A file encryptor on libsodium's secretstream, and minisign."""

import base64
import hashlib
import os
import random
import shutil
import struct
import subprocess

import pytest

from tests.support.exposure import running, search, wait_until_busy
from tests.support.processes import TIMEOUT, proc_file, run, status, wait_until, wait_until_asleep
from tests.support.testbins import SOURCES, build

pytestmark = pytest.mark.usefixtures("protection_keys")

MINISIGN = shutil.which("minisign")
KEY = random.Random(2).randbytes(32)
PLAIN = random.Random(3).randbytes(100_000)
PASSWORD = b"Jb5-pack my box with five dozen liquor jugs"
SALT = random.Random(4).randbytes(32)
SCRYPT_N, SCRYPT_R = 4096, 8
OPENAT = 257


def hchacha20(key, nonce):
    """How a stream's key comes from the user's key and the header."""
    x = list(struct.unpack("<16I", b"expand 32-byte k" + key + nonce))
    for shift in [0, 1] * 10:
        for column in range(4):
            a, b, c, d = (4 * row + (column + row * shift) % 4 for row in range(4))
            for total, added, mixed, bits in (
                (a, b, d, 16),
                (c, d, b, 12),
                (a, b, d, 8),
                (c, d, b, 7),
            ):
                x[total] = (x[total] + x[added]) % 2**32
                word = x[mixed] ^ x[total]
                x[mixed] = (word << bits | word >> 32 - bits) % 2**32
    return struct.pack("<8I", *x[:4], *x[12:])


@pytest.fixture(scope="module")
def secretstream(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secretstream")
    (folder / "key").write_bytes(KEY)
    return build(folder / "secretstream", SOURCES / "libraries/secretstream.c", "-lsodium")


def check_round_trips(stock, hardened):
    key = stock.with_name("key")
    for sender, receiver, chunk in (stock, hardened, "4096"), (hardened, stock, "70001"):
        for plain in PLAIN, b"":
            sealed = run(sender, "-e", key, chunk, stdin=plain)
            assert run(receiver, "-d", key, chunk, stdin=sealed) == plain
    damaged = run(stock, "-e", key, stdin=PLAIN)[:-1] + b"damage"
    command = hardened, "-d", key
    result = subprocess.run(command, input=damaged, capture_output=True, timeout=TIMEOUT)
    assert (result.returncode, result.stderr) == (1, b"secretstream: wrong key, or damaged input\n")


def test_streams_cross_between_stock_and_hardened(hardened, secretstream):
    check_round_trips(secretstream, hardened(secretstream))


def make_minisign_key(folder, password, lanes=1):
    """Locks a fresh key at a far lower cost than minisign would. Gives what is secret about it."""
    path = folder / "minisign.key"
    run(MINISIGN, "-G", "-W", "-f", "-p", folder / "minisign.pub", "-s", path)
    number_and_key = base64.b64decode(path.read_text().splitlines()[1])[54:126]
    plain = number_and_key + hashlib.blake2b(b"Ed" + number_and_key, digest_size=32).digest()
    pad = hashlib.scrypt(password, salt=SALT, n=SCRYPT_N, r=SCRYPT_R, p=1, dklen=len(plain))
    blocks = SCRYPT_N * SCRYPT_R
    costs = struct.pack("<QQ", 4 * blocks * lanes, 128 * blocks)
    locked = b"EdScB2" + SALT + costs + bytes(a ^ b for a, b in zip(plain, pad, strict=True))
    path.write_bytes(b"untrusted comment: throw-away\n" + base64.b64encode(locked) + b"\n")
    (folder / "message").write_bytes(PLAIN)
    seed = number_and_key[8:40]
    expanded = hashlib.sha512(seed).digest()
    return {"password": password, "seed": seed, "expanded key": expanded, "pad": pad[8:40]}


def sign(folder, *options):
    return "-S", "-s", folder / "minisign.key", "-m", folder / "message", *options


def check_signatures(program, folder):
    make_minisign_key(folder, PASSWORD)
    verify = "-V", "-p", folder / "minisign.pub", "-m", folder / "message"
    for options in (), ("-l", "-t", "a comment"):
        run(program, *sign(folder, *options), stdin=PASSWORD + b"\n")
        for verifier in MINISIGN, program:
            assert b"signature verified" in run(verifier, *verify)
    command = program, *sign(folder)
    wrong = subprocess.run(command, input=b"wrong\n", capture_output=True, timeout=TIMEOUT)
    assert wrong.returncode == 2
    assert b"Wrong password" in wrong.stderr
    run(program, "-G", "-W", "-f", "-p", folder / "minisign.pub", "-s", folder / "minisign.key")
    run(program, *sign(folder))
    assert b"signature verified" in run(MINISIGN, *verify)


def test_minisign_signs_and_verifies(hardened, tmp_path):
    check_signatures(hardened(MINISIGN), tmp_path)


def test_scratch_memory_is_protected(harden, hardened, tmp_path):
    # scrypt's lanes take turns, and the last one still holds what the password gave it.
    lanes = 512
    make_minisign_key(tmp_path, PASSWORD, lanes)
    last = hashlib.pbkdf2_hmac("sha256", PASSWORD, SALT, 1, lanes * 128 * SCRYPT_R)[-64:]

    def while_unlocking(program):
        with running(program, *sign(tmp_path)) as process:
            process.stdin.write(PASSWORD + b"\n")
            wait_until_busy(process.pid)
            return search(harden, process.pid, {"last lane": last})

    assert while_unlocking(MINISIGN).exposed == {"last lane"}
    found = while_unlocking(hardened(MINISIGN))
    assert (found.exposed, found.protected) == (set(), {"last lane"})


def test_the_program_s_own_stack_is_still_wiped(hardened, tmp_path):
    program = build(tmp_path / "wiper", SOURCES / "libraries/wiper.c", "-lsodium")
    assert run(program) == run(hardened(program)) == b"left\nwiped\n"


def mid_stream(harden, program, key):
    with running(program, "-e", key) as process:
        process.stdin.write(PLAIN[:20_000])
        header = process.stdout.read(24)
        wait_until_asleep(process.pid)
        return search(harden, process.pid, {"key": KEY, "stream key": hchacha20(KEY, header[:16])})


def test_a_stream_s_state_is_protected_without_a_workload(harden, hardened, secretstream):
    key = secretstream.with_name("key")
    assert mid_stream(harden, secretstream, key).exposed == {"key", "stream key"}
    found = mid_stream(harden, hardened(secretstream), key)
    assert "stream key" not in found.exposed
    assert found.protected == {"key", "stream key"}


def test_a_workload_protects_a_stream_s_keys(harden, hardened, secretstream, tmp_path):
    traced_key = tmp_path / "traced.key"
    traced_key.write_bytes(os.urandom(32))
    workload = f"--run=seq 5000 | {{}} -e {traced_key}"
    program = hardened(secretstream, f"--secret=file:{traced_key}", workload)
    key = secretstream.with_name("key")
    assert mid_stream(harden, secretstream, key).exposed == {"key", "stream key"}
    found = mid_stream(harden, program, key)
    assert (found.exposed, found.protected) == (set(), {"key", "stream key"})
    check_round_trips(secretstream, program)


def is_opening(pid):
    """Loading a library may wait in that call too, but only on the disk."""
    return status(pid, "State") == "S" and proc_file(pid, "syscall").startswith(f"{OPENAT} ")


def test_a_workload_protects_minisign_s_keys(harden, hardened, tmp_path):
    make_minisign_key(tmp_path, b"the password that is traced")
    workload = "--run=echo the password that is traced | {} " + " ".join(map(str, sign(tmp_path)))
    program = hardened(MINISIGN, "--secret=stdin", workload)
    values = make_minisign_key(tmp_path, PASSWORD)
    os.mkfifo(tmp_path / "unread")

    def after_signing(program):
        with running(program, *sign(tmp_path, "-x", tmp_path / "unread")) as process:
            process.stdin.write(PASSWORD + b"\n")
            # It has signed once it waits for a reader of the signature.
            wait_until(lambda: is_opening(process.pid), "minisign to sign")
            return search(harden, process.pid, values)

    assert after_signing(MINISIGN).exposed >= {"password", "seed"}
    found = after_signing(program)
    assert found.exposed == set()
    assert "seed" in found.protected
    check_signatures(program, tmp_path)
