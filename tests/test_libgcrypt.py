"""A loopback server on libgcrypt, and GnuPG."""

import contextlib
import hashlib
import hmac
import os
import shutil
import socket
import tempfile
from pathlib import Path

import pytest

from tests.support.exposure import running, search
from tests.support.processes import TIMEOUT, free_ports, run, wait_until, wait_until_asleep
from tests.support.testbins import SOURCES, build

pytestmark = pytest.mark.usefixtures("protection_keys")

PASSPHRASE = b"Xw4-sphinx of black quartz, judge my vow"
MESSAGE = bytes(range(256)) * 3
CIPHER_NAMES = {"AES256": "aes-256-ctr", "AES128": "aes-128-ctr", "CAMELLIA192": "camellia-192-ctr"}


@pytest.fixture(scope="module")
def sealer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sealer")
    (folder / "passphrase").write_bytes(PASSPHRASE)
    return build(folder / "sealer", SOURCES / "libraries/sealer.c", "-lgcrypt")


def ask(port):
    with socket.create_connection(("127.0.0.1", port), TIMEOUT) as connection:
        connection.sendall(MESSAGE)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read()


def serve_and_search(harden, program, passphrase, cipher, digest, *options):
    keys = hashlib.pbkdf2_hmac(digest, PASSPHRASE, b"sealer", 10, 64)
    key, mac_key = keys[: int(cipher[-3:]) // 8], keys[32:]
    sealed = run(
        *("openssl", "enc", f"-{CIPHER_NAMES[cipher]}", "-K", key.hex(), "-iv", "00" * 16),
        stdin=MESSAGE,
    )
    tags = (hmac.digest(mac_key, sealed, kind) for kind in (digest, "sha256"))
    expected = sealed + b"".join(tags)
    values = {
        "passphrase": PASSPHRASE,
        "cipher key": key,
        "MAC key": mac_key,
        "inner pad": bytes(byte ^ 0x36 for byte in mac_key),
        "outer pad": bytes(byte ^ 0x5C for byte in mac_key),
    }
    (port,) = free_ports(1)
    with running(program, str(port), passphrase, cipher, digest, *options) as process:
        assert process.stdout.readline() == b"listening\n"
        assert [ask(port), ask(port)] == [expected] * 2
        wait_until_asleep(process.pid)
        return search(harden, process.pid, values)


@pytest.mark.parametrize(
    "options",
    [("AES256", "sha256"), ("AES128", "sha512", "secure"), ("CAMELLIA192", "sha1", "secure")],
    ids=" ".join,
)
def test_a_server_s_handles_are_protected(harden, hardened, sealer, options):
    passphrase = sealer.with_name("passphrase")
    stock = serve_and_search(harden, sealer, passphrase, *options)
    assert stock.exposed
    found = serve_and_search(harden, hardened(sealer), passphrase, *options)
    assert found.exposed == set()
    assert found.protected


@contextlib.contextmanager
def gnupg(gpg, agent):
    """Gives a function that runs `gpg`, with a throw-away home and an agent of its own."""
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as home:
        options = "--homedir", home
        common = "--batch", "--no-autostart", "--pinentry-mode=loopback", "--passphrase=throw-away"
        path = Path(os.fsdecode(run("gpgconf", *options, "--list-dirs", "agent-socket").strip()))
        # With a command, the agent ends when that does.
        with running(agent, *options, "--s2k-count=65536", "-q", "--daemon", "cat"):
            wait_until(path.exists, "the agent's socket")
            yield lambda *words, stdin=b"": run(gpg, *options, *common, *words, stdin=stdin)


@pytest.mark.parametrize("kinds", [("rsa1024",) * 2, ("ed25519", "cv25519"), ("nistp384",) * 2])
def test_gnupg_makes_keys_and_uses_them(hardened, kinds):
    with gnupg(*(hardened(shutil.which(name)) for name in ("gpg", "gpg-agent"))) as gpg:
        gpg("--quick-generate-key", "tester", kinds[0], "sign")
        listing = gpg("--with-colons", "--list-keys").decode().splitlines()
        fingerprint = next(line for line in listing if line.startswith("fpr")).split(":")[9]
        gpg("--quick-add-key", fingerprint, kinds[1], "encr")
        exported = gpg("--export-secret-keys")
        gpg("--yes", "--delete-secret-keys", fingerprint)
        gpg("--import", stdin=exported)
        sealed = gpg("--recipient=tester", "--sign", "--encrypt", stdin=MESSAGE)
        assert gpg("--decrypt", stdin=sealed) == MESSAGE
        sealed = gpg("--symmetric", "--cipher-algo=TWOFISH", stdin=MESSAGE)
        assert gpg("--decrypt", stdin=sealed) == MESSAGE
