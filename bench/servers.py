"""The nginx configuration that is measured, and the cores that it and its client run on."""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.support import clients
from tests.support.keys import Authority
from tests.support.nginx import Nginx
from tests.support.processes import run

FILES = {"/1k": 1 << 10, "/100k": 100 << 10}


@dataclass(frozen=True)
class Server:
    port: int
    worker: int


def with_own_libraries(stock: Path, folder: Path) -> Path:
    """A launcher that gives a stock program copies of OpenSSL's libraries, as a hardened one has.

    The client runs the system's, and would keep their code in the processor's cache for one side.
    """
    folder.mkdir()
    for library in re.findall(r"=> (\S+/lib(?:ssl|crypto)\.so\S*)", run("ldd", stock).decode()):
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
        self._curve = curve
        self._authority = Authority(folder / "keys")
        self._started = 0
        self._cores = sorted(os.sched_getaffinity(0))
        self.tls = clients.context(self._authority.certificate, tls_version)
        # The client's first key share must suit the server. By default it is X25519.
        if curve != "X25519":
            self.tls.set_ecdh_curve(curve)

    def pin_client(self) -> None:
        os.sched_setaffinity(0, self._cores[:1])

    @contextlib.contextmanager
    def serve(self, binary: Path, algorithm: str) -> Iterator[Server]:
        self._started += 1
        # TLS 1.2 accepts an ECDSA certificate only if its curve is listed too.
        curves = ":".join(dict.fromkeys([self._curve, "prime256v1"]))
        http = f"""server {{
            listen @front ssl;
            {self._authority.identity(algorithm).directives()}
            ssl_ecdh_curve {curves};
            keepalive_requests 1000000000;
            keepalive_timeout 1h;
        }}"""
        # Names of one length give both servers' configuration pools the same layout.
        with Nginx(binary, self._folder / f"nginx-{self._started:05}", http) as nginx:
            for path, size in FILES.items():
                (nginx.html / path.lstrip("/")).write_bytes(os.urandom(size))
            [worker] = nginx.workers
            os.sched_setaffinity(worker, self._cores[-1:])
            yield Server(nginx.port, worker)
