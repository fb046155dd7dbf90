"""Programs that check passwords with libxcrypt."""

import hashlib
import shutil

import pytest

from tests.support import sha512_crypt
from tests.support.exposure import running, search, wait_until_busy
from tests.support.processes import run, wait_until_asleep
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


@pytest.fixture(scope="module")
def traced_login(hardened, login):
    users = users_with(login.parent, sha512_crypt.hashed(b"the traced password", b"salt", 1000))
    attempts = login.with_name("attempts")
    attempts.write_text("user0:the traced password\nuser0:another password, wrong\n")
    runs = (f"--run={{}} {option} {users} < {attempts}" for option in ("", "-r"))
    return hardened(login, "--secret=stdin", *runs)


@pytest.mark.parametrize("options", [(), ("-r",)], ids=["crypt", "crypt_r"])
def test_a_workload_protects_the_password(harden, login, traced_login, tmp_path, options):
    values = {"password": PASSWORD, **sha512_crypt.intermediates(PASSWORD, SALT)}

    def afterwards(program):
        users = users_with(tmp_path, sha512_crypt.hashed(PASSWORD, SALT))
        with running(program, *options, users) as process:
            process.stdin.write(b"user0:" + PASSWORD + b"\n")
            assert process.stdout.readline() == b"granted\n"
            wait_until_asleep(process.pid)
            return search(harden, process.pid, values)

    def meanwhile(program):
        users = users_with(tmp_path, f"$6$rounds={ENDLESS}${SALT.decode()}$")
        return while_hashing(harden, program, users, values, *options)

    assert "password" in afterwards(login).exposed
    assert meanwhile(login).exposed >= {"password", "digest of the repeated password"}
    assert afterwards(traced_login).exposed == meanwhile(traced_login).exposed == set()
    check_logins(traced_login, tmp_path, *options)


def test_the_data_of_crypt_r_is_protected_without_a_workload(harden, hardened, login, tmp_path):
    users = users_with(tmp_path, f"$6$rounds={ENDLESS}${SALT.decode()}$")
    values = sha512_crypt.intermediates(PASSWORD, SALT)
    assert while_hashing(harden, login, users, values, "-r").exposed
    assert while_hashing(harden, hardened(login), users, values, "-r").exposed == set()
