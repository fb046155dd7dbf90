"""Programs that check passwords with libxcrypt."""

import hashlib
import shutil

import pytest

from tests.support import sha512_crypt
from tests.support.exposure import running, search, wait_until_busy
from tests.support.processes import run
from tests.support.testbins import SOURCES, build

pytestmark = pytest.mark.usefixtures("protection_keys")

PASSWORD = b"Tq7-vexed nymphs go for quick waltz job"
SALT = b"Zk3mQ9pLx2"
ENDLESS = 999_999_999

# No driver ran Sun's MD5, and yescrypt at this cost maps its memory by another call.
SETTINGS = [
    "$y$j9T$Zk3mQ9pL",
    "$y$jAT$Zk3mQ9pL",
    "$gy$j7T$Zk3mQ9pL",
    "$7$86..../....Zk3m",
    "$2y$05$Zk3mQ9pLx2Zk3mQ9pLx2Z.",
    "$5$Zk3m",
    "$6$rounds=1234$Zk3m",
    "$md5$Zk3m$",
    "$1$Zk3m",
    "Zk",
]
HASH_EACH = 'my $password = shift; print crypt($password, $_), "\\n" for @ARGV'


@pytest.fixture(scope="module")
def login(tmp_path_factory):
    folder = tmp_path_factory.mktemp("login")
    return build(folder / "login", SOURCES / "libraries/login.c", "-lcrypt")


def users_with(folder, *hashes):
    path = folder / "users"
    path.write_text("".join(f"user{number}:{text}\n" for number, text in enumerate(hashes)))
    return path


def while_hashing(harden, program, users, values, *options):
    with running(program, *options, users) as process:
        process.stdin.write(b"user0:" + PASSWORD + b"\n")
        wait_until_busy(process.pid)
        return search(harden, process.pid, values)


def check_logins(program, folder, *options):
    hashes = run("perl", "-e", HASH_EACH, PASSWORD, *SETTINGS).decode().split()
    users = users_with(folder, *hashes, sha512_crypt.hashed(PASSWORD, SALT), "*", "$9$unknown")
    right = len(SETTINGS) + 1
    lines = [b"user%d:%s\n" % (number, PASSWORD) for number in range(right + 2)]
    lines += [b"user0:wrong\n", b"user6:\n", b"nobody:x\n"]
    answers = run(program, *options, users, stdin=b"".join(lines)).split()
    assert answers == [b"granted"] * right + [b"denied"] * 5


@pytest.mark.parametrize("options", [(), ("-r",)], ids=["crypt", "crypt_r"])
def test_every_method_still_logs_in(hardened, login, tmp_path, options):
    check_logins(hardened(login), tmp_path, *options)


def test_perl_computes_the_same_hashes(hardened):
    arguments = "-e", HASH_EACH, PASSWORD, *SETTINGS, "!invalid"
    stock = shutil.which("perl")
    assert run(hardened(stock), *arguments) == run(stock, *arguments)


def test_the_state_of_sha512_crypt_is_protected(harden, hardened, login, tmp_path):
    users = users_with(tmp_path, f"$6$rounds={ENDLESS}${SALT.decode()}$")
    values = sha512_crypt.intermediates(PASSWORD, SALT)
    stock = while_hashing(harden, login, users, values)
    assert "digest of the repeated password" in stock.exposed
    found = while_hashing(harden, hardened(login), users, values)
    assert found.exposed == set()
    assert "digest of the repeated password" in found.protected


@pytest.mark.parametrize("cost", ["A", "D"], ids=["4 MB", "32 MB"])
def test_scratch_memory_is_protected(harden, hardened, login, tmp_path, cost):
    # scrypt's lanes take turns, and the last of these 512 still holds what the password gave it.
    users = users_with(tmp_path, f"$7${cost}6.....6...{SALT.decode()}$")
    values = {"last lane": hashlib.pbkdf2_hmac("sha256", PASSWORD, SALT, 1, 512 * 1024)[-64:]}
    assert while_hashing(harden, login, users, values).exposed == {"last lane"}
    found = while_hashing(harden, hardened(login), users, values)
    assert (found.exposed, found.protected) == (set(), {"last lane"})
