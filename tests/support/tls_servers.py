"""Runs a TLS server on loopback, talks to it with a client that logs its keys, and scans it."""

import contextlib
import socket
import ssl
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.support import clients, product
from tests.support.keys import Authority, Identity, openssl
from tests.support.processes import TIMEOUT, SetupError, free_ports, wait_until, wait_until_asleep

Command = Callable[[int], Sequence[str | Path]]

PASSPHRASE = "not the driver's"


def _is_listening(port: int) -> bool:
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


@contextlib.contextmanager
def running(command: Command) -> Iterator[tuple[int, int]]:
    """Gives the process id and the port. The server must still be running at the end."""
    (port,) = free_ports(1)
    with subprocess.Popen(command(port), stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: server.poll() is not None or _is_listening(port), "the server")
            yield server.pid, port
            if server.poll() is not None:
                raise SetupError(f"the server exited with {server.returncode}")
        finally:
            server.kill()


def key_in_form(identity: Identity, form: str, folder: Path) -> Path:
    conversions = {
        "pkcs8": ["pkey"],
        "traditional": ["pkey", "-traditional"],
        "der": ["pkey", "-outform", "DER"],
        "encrypted": ["pkcs8", "-topk8", "-v2", "aes256", "-passout", f"pass:{PASSPHRASE}"],
        "des3": ["pkcs8", "-topk8", "-v2", "des3", "-passout", f"pass:{PASSPHRASE}"],
        "legacy": ["pkey", "-traditional", "-aes256", "-passout", f"pass:{PASSPHRASE}"],
    }
    path = folder / f"key.{form}"
    openssl(*conversions[form], "-in", identity.key, "-out", path)
    return path


@dataclass(frozen=True)
class Case:
    algorithm: str
    form: str
    version: str
    suite: str = ""
    tickets: bool = True

    def __str__(self) -> str:
        return "-".join(filter(None, (self.algorithm, self.form, self.version, self.suite)))

    def client(self, authority: Authority, key_log: Path) -> ssl.SSLContext:
        tls = clients.context(authority.certificate, self.version, key_log)
        identity = authority.identity("ecdsa", "visitor")
        tls.load_cert_chain(identity.certificate, identity.key)
        if self.suite:
            tls.set_ciphers(self.suite)
        if not self.tickets:
            tls.options |= ssl.OP_NO_TICKET
        return tls


@dataclass(frozen=True)
class Visit:
    answers: list[bytes]
    resumed: bool
    scans: list[product.Scan]


def visit(harden: Path, command: Command, tls: ssl.SSLContext, key: Path) -> Visit:
    """Connects, resumes, and scans with each connection open and after both."""
    secrets = (key, Path(tls.keylog_filename))
    answers, scans, session = [], [], None
    with running(command) as (pid, port):
        for _ in range(2):
            plain = socket.create_connection(("127.0.0.1", port), TIMEOUT)
            with tls.wrap_socket(plain, server_hostname="localhost", session=session) as connection:
                connection.sendall(b"hello\n")
                answers.append(connection.recv(1000))
                wait_until_asleep(pid)
                scans.append(product.scan(harden, pid, *secrets))
                session, resumed = connection.session, connection.session_reused
                with contextlib.suppress(OSError):
                    connection.unwrap()
        wait_until_asleep(pid)
        scans.append(product.scan(harden, pid, *secrets))
    return Visit(answers, bool(resumed), scans)


def compare(stock: Visit, hardened: Visit, key: Path) -> None:
    """The two behave alike, and only the stock one exposes its key and a connection's secrets."""
    assert (hardened.answers, hardened.resumed) == (stock.answers, stock.resumed)
    assert all(stock.answers)
    for scan in hardened.scans:
        assert not scan.exposures(), scan.exposures()
    for found in (stock, hardened):
        rows = [row for row in found.scans[0].rows if row["protected"] == (found is hardened)]
        assert {Path(row["secret"]).name == key.name for row in rows} == {True, False}


def check_test_server(
    harden: Path, programs: tuple[Path, Path], authority: Authority, case: Case, folder: Path
) -> None:
    """For the stock and the hardened form of a server in `testbins/tls/`."""
    identity = authority.identity(case.algorithm)
    key = key_in_form(identity, case.form, folder)
    arguments = (key, identity.certificate, authority.certificate, PASSPHRASE)

    def visit_to(program: Path, key_log: str) -> Visit:
        tls = case.client(authority, folder / key_log)
        return visit(harden, lambda port: (program, str(port), *arguments), tls, identity.key)

    stock, hardened = map(visit_to, programs, ("stock.log", "hardened.log"))
    compare(stock, hardened, identity.key)
    assert hardened.resumed
    assert b"peer=visitor" in hardened.answers[0]
