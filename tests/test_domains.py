"""Long-term keys are out of reach of the program, its callbacks and libssl."""

import collections
import contextlib
import re
import signal
import subprocess
import time
from dataclasses import dataclass

import pytest

from tests.support import clients, memory, programs, testbins
from tests.support.keys import openssl
from tests.support.nginx import NGINX, Nginx
from tests.support.processes import TIMEOUT, run, wait_until_asleep

pytestmark = pytest.mark.usefixtures("protection_keys")

# The runtime allocates the first two keys of the process.
CONNECTION_KEY, LONG_TERM_KEY = 1, 2
PIECE = 8
SECRET_FIELDS = "priv|privateExponent|prime1|prime2|exponent1|exponent2"


def secret_numbers(key):
    text = openssl("pkey", "-in", key, "-noout", "-text").decode()
    fields = re.findall(rf"^(?:{SECRET_FIELDS}):\n((?: +.*\n)+)", text, re.MULTILINE)
    return [bytes.fromhex(field.replace(":", " ")).lstrip(b"\0") for field in fields]


def pieces(key):
    """Parts of the private numbers in either byte order, and of the file's text."""
    forms = [number[::step] for number in secret_numbers(key) for step in (1, -1)]
    lines = key.read_bytes().splitlines()[1:-1]
    # The first lines hold the public modulus.
    forms += lines[len(lines) // 2 :]
    return {
        form[at : at + PIECE] for form in forms for at in range(0, len(form) - PIECE + 1, PIECE)
    }


@dataclass(frozen=True)
class Attack:
    disclosed: int
    status: int
    errors: str


@pytest.fixture(scope="module")
def servers(hardened, tmp_path_factory):
    output = tmp_path_factory.mktemp("leaky") / "server"
    stock = testbins.build(output, testbins.SOURCES / "leaky/server.c", "-lssl", "-lcrypto")
    return stock, hardened(stock)


def attack(server, identity, where, bug):
    """The chosen address is always right: the test looks it up."""
    number = secret_numbers(identity.key)[0][::-1]
    command = ["prlimit", "--core=0", server, identity.certificate, identity.key]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as process:
        assert process.stdout.readline() == b"ready\n"
        address = memory.find(process.pid, number)[0][0]
        output, errors = process.communicate(f"{where} {bug} {address:x}\n".encode(), TIMEOUT)
    disclosed = sum(piece in output for piece in pieces(identity.key))
    return Attack(disclosed, process.returncode, errors.decode())


@pytest.mark.parametrize("where", ["program", "callback", "handler"])
@pytest.mark.parametrize("bug", ["direct", "memcpy", "library", "after-unseen-path"])
def test_a_read_at_a_chosen_address_aborts(servers, authority, where, bug):
    stock, hardened = (attack(s, authority.identity("rsa"), where, bug) for s in servers)
    assert stock.disclosed > 0
    assert (hardened.disclosed, hardened.status) == (0, -signal.SIGABRT)
    assert re.fullmatch(
        re.escape(stock.errors) + r"harden: violation: .* heap .* \(long-term secrets\)\n",
        hardened.errors,
    )


@pytest.mark.parametrize("where", ["program", "callback"])
@pytest.mark.parametrize(
    "bug", ["over-read", "use-after-free", "uninitialised-heap", "uninitialised-stack"]
)
def test_a_read_of_what_lies_around_finds_no_key(servers, authority, where, bug):
    stock, hardened = (attack(s, authority.identity("rsa"), where, bug) for s in servers)
    assert stock.disclosed > 0
    assert hardened == Attack(disclosed=0, status=0, errors="")


def site(identity):
    return f"server {{ listen @front ssl; {identity.directives()} }}"


@pytest.mark.parametrize("algorithm", ["rsa", "ecdsa", "ed25519"])
@pytest.mark.parametrize("version", ["1.2", "1.3"])
def test_nginx_has_its_key_only_in_the_inner_domain(
    hardened, authority, tmp_path, algorithm, version
):
    identity = authority.identity(algorithm)
    forms = [number[::step][:PIECE] for number in secret_numbers(identity.key) for step in (1, -1)]

    def keys_of_copies(binary):
        with Nginx(binary, tmp_path, site(identity)) as nginx:
            with clients.connect(nginx.port, clients.context(authority.certificate, version)) as c:
                clients.get(c)
            [worker] = nginx.workers
            wait_until_asleep(worker)
            return {key for form in forms for _, key in memory.find(worker, form)}

    assert keys_of_copies(NGINX) == {0}
    assert keys_of_copies(hardened(NGINX)) == {LONG_TERM_KEY}


@pytest.mark.parametrize("algorithm", ["rsa", "ecdsa"])
def test_sampling_never_finds_the_inner_key_open_in_protocol_code(
    hardened, authority, tmp_path, algorithm
):
    offset = int(run(programs.build(tmp_path / "offset", "pkru_offset.c")))
    counts = collections.Counter()
    wanted = [("nginx", 0), ("libssl.so.3", 1), ("libcrypto.so.3", 1), ("libcrypto.so.3", 2)]
    with Nginx(hardened(NGINX), tmp_path, site(authority.identity(algorithm))) as nginx:
        [worker] = nginx.workers
        parts = memory.mappings(worker)
        deadline = time.monotonic() + TIMEOUT
        with (
            clients.load(nginx.port, clients.context(authority.certificate), "/"),
            contextlib.closing(memory.sample(worker, offset)) as samples,
        ):
            for rip, pkru in samples:
                file = next((p.name for p in parts if p.start <= rip < p.end), "")
                open_keys = sum(not pkru >> 2 * key & 1 for key in (CONNECTION_KEY, LONG_TERM_KEY))
                counts[file, open_keys] += 1
                if min(counts[each] for each in wanted) >= 25 or time.monotonic() > deadline:
                    break
                time.sleep(0.0002)
    # The other counts show that the samples would have seen it.
    assert [each for each in wanted if not counts[each]] == []
    assert (counts["nginx", 2], counts["libssl.so.3", 2]) == (0, 0)
