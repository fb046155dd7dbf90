"""The servers that are measured, and the cores that they and their client run on."""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.support import apache, clients, processes
from tests.support.keys import Authority
from tests.support.nginx import Nginx
from tests.support.processes import run

FILES = {"/1k": 1 << 10, "/100k": 100 << 10}
# Read before any scenario pins this process.
CORES = sorted(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Server:
    port: int
    worker: int
    threads: list[int]

    def wait_until_idle(self, interval: float = processes.INTERVAL) -> None:
        for thread in self.threads:
            processes.wait_until_asleep(thread, interval)


def with_own_libraries(stock: Path, folder: Path, *modules: Path) -> Path:
    """A launcher that gives a stock program copies of OpenSSL's libraries, as a hardened one has.

    The client runs the system's, and would keep their code in the processor's cache for one side.
    """
    folder.mkdir()
    listing = run("ldd", stock, *modules).decode()
    for library in re.findall(r"=> (\S+/lib(?:ssl|crypto)\.so\S*)", listing):
        shutil.copy(library, folder)
    launcher = folder / stock.name
    quoted = shlex.quote(str(folder)), shlex.quote(str(stock.absolute()))
    launcher.write_text('#!/bin/sh\nLD_LIBRARY_PATH={} exec {} "$@"\n'.format(*quoted))
    launcher.chmod(0o755)
    return launcher


class Testbed:
    """Starts servers that differ only in their binary."""

    def __init__(self, folder: Path, curve: str, tls_version: str) -> None:
        self._folder = folder
        # TLS 1.2 accepts an ECDSA certificate only if its curve is listed too.
        self._curves = ":".join(dict.fromkeys([curve, "prime256v1"]))
        self._authority = Authority(folder / "keys")
        self._started = 0
        self.tls = clients.context(self._authority.certificate, tls_version)
        # The client's first key share must suit the server. By default it is X25519.
        if curve != "X25519":
            self.tls.set_ecdh_curve(curve)

    def pin_client(self) -> None:
        os.sched_setaffinity(0, CORES[:1])

    @contextlib.contextmanager
    def serve(self, binary: Path, algorithm: str) -> Iterator[Server]:
        self._started += 1
        http = f"""server {{
            listen @front ssl;
            {self._authority.identity(algorithm).directives()}
            ssl_ecdh_curve {self._curves};
            keepalive_requests 1000000000;
            keepalive_timeout 1h;
        }}"""
        # Names of one length give both servers' configuration pools the same layout.
        with Nginx(binary, self._folder / f"nginx-{self._started:05}", http) as nginx:
            for path, size in FILES.items():
                (nginx.html / path.lstrip("/")).write_bytes(os.urandom(size))
            [worker] = nginx.workers
            yield pinned(nginx.port, worker)


class ApacheTestbed(Testbed):
    @contextlib.contextmanager
    def serve(self, binary: Path, algorithm: str) -> Iterator[Server]:
        self._started += 1
        identity = self._authority.identity(algorithm)
        site = apache.site(identity, f"SSLOpenSSLConfCmd Curves {self._curves}")
        with apache.Apache(binary, self._folder / f"apache-{self._started:05}", site) as server:
            for path, size in FILES.items():
                server.publish(path.lstrip("/"), os.urandom(size))
            [child] = server.children
            yield pinned(server.port, child)


def pinned(port: int, worker: int) -> Server:
    threads = processes.threads(worker)
    for thread in threads:
        os.sched_setaffinity(thread, CORES[-1:])
    return Server(port, worker, threads)
