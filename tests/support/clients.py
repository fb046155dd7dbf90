"""TLS clients for a server on loopback. All of them verify its certificate."""

import contextlib
import socket
import ssl
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.keys import OPENSSL
from tests.support.processes import TIMEOUT, SetupError, run

VERSIONS = {"1.2": ssl.TLSVersion.TLSv1_2, "1.3": ssl.TLSVersion.TLSv1_3}

LAST_REQUEST = b"GET / HTTP/1.0\r\nHost: localhost\r\n\r\n"


def curl(
    port: int, ca: Path, *options: str | Path, path: str = "/", host: str = "localhost"
) -> bytes:
    # No configuration file or proxy setting may send the request elsewhere.
    command = f"curl -q -sS --noproxy * --resolve {host}:{port}:127.0.0.1"
    return run(*command.split(), "--cacert", ca, *options, f"https://{host}:{port}{path}")


def s_client_arguments(port: int, ca: Path) -> list[str | Path]:
    options = f"-connect 127.0.0.1:{port} -servername localhost -verify_return_error -ign_eof"
    return ["s_client", *options.split(), "-CAfile", ca]


def s_client(port: int, ca: Path, *options: str | Path, request: bytes = LAST_REQUEST) -> str:
    """Sends one request, and gives the report on the connection together with the answer."""
    # The answer bypasses stdio, so it could land in the middle of a buffered line of the report.
    unbuffered = ["stdbuf", "-o0", str(OPENSSL)]
    return run(*unbuffered, *s_client_arguments(port, ca), *options, stdin=request).decode()


@contextlib.contextmanager
def open_s_client(port: int, ca: Path, *options: str | Path) -> Iterator[None]:
    """Keeps a connection open after one request has been answered."""
    command = [OPENSSL, *s_client_arguments(port, ca), "-quiet", *options]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as client:
        assert client.stdin and client.stdout and client.stderr
        watchdog = threading.Timer(TIMEOUT, client.kill)
        watchdog.start()
        try:
            client.stdin.write(request_for("/"))
            client.stdin.flush()
            if b"200 OK" not in client.stdout.readline():
                client.kill()
                raise SetupError(f"s_client got no answer: {client.stderr.read().decode()}")
            yield
        finally:
            watchdog.cancel()
            client.kill()


def context(ca: Path, version: str = "1.3", key_log: Path | None = None) -> ssl.SSLContext:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.load_verify_locations(ca)
    tls.minimum_version = tls.maximum_version = VERSIONS[version]
    if key_log:
        tls.keylog_filename = str(key_log)
    return tls


def connect(port: int, tls: ssl.SSLContext) -> ssl.SSLSocket:
    """Makes a full handshake: no earlier session is offered."""
    connection = socket.create_connection(("127.0.0.1", port), TIMEOUT)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return tls.wrap_socket(connection, server_hostname="localhost")


def request_for(path: str) -> bytes:
    return f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()


def read_response(connection: ssl.SSLSocket) -> bytes:
    """Reads one successful response from a keep-alive connection, and gives its body."""

    def receive() -> bytes:
        if data := connection.recv(1 << 14):
            return data
        raise SetupError("the server closed the connection")

    data = receive()
    while b"\r\n\r\n" not in data:
        data += receive()
    head, _, start = data.partition(b"\r\n\r\n")
    if not head.startswith(b"HTTP/1.1 200"):
        raise SetupError(f"the server answered {head!r}")
    missing = int(head.partition(b"Content-Length: ")[2].partition(b"\r")[0]) - len(start)
    body = [start]
    while missing > 0:
        body.append(receive())
        missing -= len(body[-1])
    return b"".join(body)


def get(connection: ssl.SSLSocket, path: str = "/") -> bytes:
    connection.sendall(request_for(path))
    return read_response(connection)


@contextlib.contextmanager
def load(port: int, tls: ssl.SSLContext, path: str, clients: int = 4) -> Iterator[None]:
    """Keeps a server busy with handshakes and requests; raises on leaving if any failed."""
    done = threading.Event()

    def client() -> None:
        while not done.is_set():
            with connect(port, tls) as connection:
                for _ in range(3):
                    get(connection, path)

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield
        finally:
            done.set()
    for future in running:
        future.result()
