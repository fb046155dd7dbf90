"""Stock programs on GnuTLS need no flags. The cases' keys and suites are not the driver's."""

import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import product, testbins, tls_servers
from tests.support.keys import openssl
from tests.support.processes import TIMEOUT, run, wait_until_asleep
from tests.support.tls_servers import Case

SERVER = Path("/usr/bin/gnutls-serv")
CLIENT = Path("/usr/bin/gnutls-cli")
CERTTOOL = Path("/usr/bin/certtool")

CASES = [
    Case("rsa3072", "pkcs8", "1.3"),
    Case("rsa", "traditional", "1.2", "AES256-GCM-SHA384"),
    Case("p384", "traditional", "1.2", "ECDHE-ECDSA-AES256-CCM"),
    Case("p521", "pkcs8", "1.3"),
    Case("ed25519", "pkcs8", "1.2", "ECDHE-ECDSA-CHACHA20-POLY1305"),
]


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    source = testbins.SOURCES / "tls/loopback.c"
    loopback = testbins.build_library(tmp_path_factory.mktemp("gnutls") / "loopback.so", source)

    def command(program, key, certificate):
        options = ("--echo", "--quiet", "--x509keyfile", key, "--x509certfile", certificate)
        return lambda port: ("env", f"LD_PRELOAD={loopback}", program, f"--port={port}", *options)

    return command


@pytest.fixture
def stock_port(authority, serving):
    identity = authority.identity("ecdsa")
    with tls_servers.running(serving(SERVER, identity.key, identity.certificate)) as (_, port):
        yield str(port)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_server_works_and_exposes_no_secret(
    harden, hardened, protection_keys, authority, serving, tmp_path, case
):
    identity = authority.identity(case.algorithm)
    key = tls_servers.key_in_form(identity, case.form, tmp_path)

    def visit(program, key_log):
        tls = case.client(authority, tmp_path / key_log)
        command = serving(program, key, identity.certificate)
        return tls_servers.visit(harden, command, tls, identity.key)

    protected = visit(hardened(SERVER), "hardened.log")
    tls_servers.compare(visit(SERVER, "stock.log"), protected, identity.key)
    assert protected.resumed


@pytest.mark.parametrize("version", ["1.2", "1.3"])
def test_the_client_exposes_no_secret(
    harden, hardened, protection_keys, authority, stock_port, tmp_path, version
):
    identity = authority.identity("p384", "visitor")

    def scan(program, key_log):
        command = [program, "--port", stock_port, "--verify-hostname", "localhost", "127.0.0.1"]
        command += ["--priority", f"NORMAL:-VERS-ALL:+VERS-TLS{version}", "--logfile=/dev/null"]
        command += ["--x509cafile", authority.certificate, "--x509keyfile", identity.key]
        command += ["--x509certfile", identity.certificate]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(command, env={"SSLKEYLOGFILE": key_log}, **pipes) as client:
            client.stdin.write(b"hello\n")
            assert client.stdout.readline() == b"hello\n"
            wait_until_asleep(client.pid)
            return product.scan(harden, client.pid, identity.key, key_log)

    stock = scan(CLIENT, tmp_path / "stock.log")
    protected = scan(hardened(CLIENT), tmp_path / "hardened.log")
    assert len({row["secret"] for row in stock.rows if not row["protected"]}) > 1
    assert protected.exposures() == []
    assert len({row["secret"] for row in protected.rows}) > 1


# GMP's assembly has no unwind entries, and jumps to labels through registers.
@pytest.mark.parametrize("options", [(), ("--mask",)], ids=["gated", "masked"])
@pytest.mark.parametrize("algorithm", ["rsa", "ecdsa", "ed25519"])
def test_certtool_hands_out_keys_and_certificates(
    hardened, protection_keys, tmp_path, algorithm, options
):
    key, template = tmp_path / "key", tmp_path / "template"
    template.write_text("cn = throw-away\nexpiration_days = 2\n")
    certtool = hardened(CERTTOOL, *options)
    key.write_bytes(run(certtool, "--generate-privkey", "--key-type", algorithm))
    assert run(certtool, "-k", "--infile", key) == run(CERTTOOL, "-k", "--infile", key)
    made = run(certtool, "--generate-self-signed", "--load-privkey", key, "--template", template)
    assert openssl("x509", "-noout", "-pubkey", stdin=made) == openssl(
        "pkey", "-pubout", "-in", key
    )


def test_public_fields_and_own_numbers_are_readable_but_the_master_secret_is_not(
    hardened, protection_keys, stock_port, tmp_path
):
    source = testbins.SOURCES / "tls/gnutls_client.c"
    stock = testbins.build(tmp_path / "client", source, "-lgnutls", "-lgmp")

    def attempt(program, *arguments):
        key_log = tmp_path / "keys.log"
        result = subprocess.run(
            ["prlimit", "--core=0", program, stock_port, *arguments],
            env={"SSLKEYLOGFILE": key_log},
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        facts = dict(line.split("=") for line in result.stdout.splitlines())
        return result.returncode, facts, key_log.read_text().split()[-2:]

    status, facts, (random, _) = attempt(hardened(stock))
    assert (status, facts["random"], facts["peer"]) == (0, random, "localhost")
    assert (facts["limb"], facts["double"]) == (str((3**1000 + 2) % 2**64), "42")
    _, facts, (_, master) = attempt(stock, "master")
    assert facts["master"] == master
    assert attempt(hardened(stock), "master")[0] == -signal.SIGABRT


def test_loading_only_gmp_calls_for_no_model(harden, tmp_path):
    source = tmp_path / "sum.c"
    source.write_text("#include <gmp.h>\nint main(void) { mpz_t n; mpz_init(n); return 0; }\n")
    program = testbins.build(tmp_path / "sum", source, "-lgmp")
    result = subprocess.run(
        [harden, program, "-o", tmp_path / "out"], capture_output=True, text=True
    )
    assert result.returncode == 2
    assert "nothing to protect" in result.stderr


def test_nettle_is_protected_where_gnutls_is_not_installed(
    harden, hardened, protection_keys, tmp_path
):
    stock = testbins.build(
        tmp_path / "cipher", testbins.SOURCES / "tls/nettle_cipher.c", "-lnettle"
    )
    libraries = Path("usr/lib/x86_64-linux-gnu")
    (tmp_path / "root" / libraries).mkdir(parents=True)
    shutil.copy("/" / libraries / "libnettle.so.8", tmp_path / "root" / libraries)
    output = hardened(stock, "--sysroot", tmp_path / "root")
    assert not list(output.parent.glob("*/libgnutls*"))
    key = tmp_path / "key"
    key.write_bytes(testbins.KEY)

    def encrypt(program):
        with subprocess.Popen([program, key], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as one:
            block = one.stdout.readline()
            wait_until_asleep(one.pid)
            return block, product.scan(harden, one.pid, key)

    (expected, control), (block, scan) = encrypt(stock), encrypt(output)
    assert (block, scan.exposures()) == (expected, [])
    assert control.exposed > 0
