"""nginx and Apache as a soak sees them: a site for each load, a master, workers and logs."""

import contextlib
import os
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from bench.servers import FILES
from bench.soak_load import LOADS, PATH, Load
from tests.support import apache, processes
from tests.support.keys import Authority
from tests.support.nginx import Nginx

CONTENT = os.urandom(FILES[PATH])
IGNORED = [signal.SIGCHLD, signal.SIGPIPE, signal.SIGURG, signal.SIGCONT]


class AccessLog:
    """Each line has the status, the kind of session, and the request's number on its connection."""

    def __init__(self, file: TextIO, full_handshake: list[str]) -> None:
        self._file = file
        self._full_handshake = full_handshake
        self._unfinished = ""

    def read_on(self) -> Counter[str]:
        *lines, self._unfinished = (self._unfinished + self._file.read()).split("\n")
        counts: Counter[str] = Counter()
        for line, count in Counter(lines).items():
            status, session, number = line.split()
            counts["requests" if status == "200" else f"status {status}"] += count
            if number == self._full_handshake[1]:
                counts["full" if session == self._full_handshake[0] else "resumed"] += count
        return counts


@dataclass(frozen=True)
class Server:
    ports: dict[Load, int]
    master: int
    workers: Callable[[], list[int]]
    # Returns once the earlier workers take no more connections.
    reload: Callable[[], None]
    master_signals: list[signal.Signals]
    worker_signals: list[signal.Signals]
    access_log: AccessLog
    error_log: Callable[[], str]


def _ports() -> dict[Load, int]:
    return dict(zip(LOADS, processes.free_ports(len(LOADS)), strict=True))


@contextlib.contextmanager
def serve_nginx(binary: Path, folder: Path, authority: Authority) -> Iterator[Server]:
    ports = _ports()
    http = "log_format soak '$status $ssl_session_reused $connection_requests';"
    for load, port in ports.items():
        http += f"""server {{
            listen 127.0.0.1:{port} ssl;
            {authority.identity(load.algorithm).directives()}
            ssl_protocols {load.protocol};
            ssl_ecdh_curve {load.curve};
            ssl_session_cache off;
            ssl_session_tickets {"on" if load.resumes else "off"};
            keepalive_requests {load.requests_per_connection};
            access_log access.log soak;
        }}"""
    with Nginx(binary, folder, http, workers=2) as nginx, (folder / "access.log").open() as log:
        (nginx.html / PATH.lstrip("/")).write_bytes(CONTENT)
        rotated: list[Path] = []

        def reload() -> None:
            # Each signal adds a line, and the wait for new workers reads the log again and again.
            rotated.append((folder / "error.log").rename(folder / f"error.{len(rotated)}.log"))
            nginx.reload(http)

        # SIGUSR1 reopens the logs. The others have handlers, which interrupt any code.
        handled = [signal.SIGUSR1, signal.SIGIO, signal.SIGWINCH]
        yield Server(
            ports,
            nginx.master,
            lambda: nginx.workers,
            reload,
            master_signals=[*handled, *IGNORED],
            worker_signals=[*handled, signal.SIGHUP, signal.SIGUSR2, *IGNORED],
            access_log=AccessLog(log, [".", "1"]),
            error_log=lambda: "".join(path.read_text() for path in rotated) + nginx.log(),
        )


@contextlib.contextmanager
def serve_apache(binary: Path, folder: Path, authority: Authority) -> Iterator[Server]:
    ports = _ports()
    sites = 'CustomLog access.log "%>s %{SSL_SESSION_RESUMED}x %k"\n'
    for load, port in ports.items():
        settings = f"""
            SSLProtocol {load.protocol}
            SSLOpenSSLConfCmd Curves {load.curve}
            SSLSessionTickets {"on" if load.resumes else "off"}
            MaxKeepAliveRequests {load.requests_per_connection}
        """
        sites += apache.site(authority.identity(load.algorithm), settings, f"127.0.0.1:{port}")
    # It closes idle connections when all threads are busy, and closing one takes a thread too.
    server = apache.Apache(
        binary, folder, sites, threads=2 * sum(load.connections for load in LOADS)
    )
    with server, (folder / "access.log").open() as log:
        server.publish(PATH.lstrip("/"), CONTENT)
        # Apache reopens its logs only in a reload. In a child, SIGHUP wakes the listening thread.
        yield Server(
            ports,
            server.parent,
            lambda: server.children,
            lambda: server.restart(sites),
            master_signals=IGNORED,
            worker_signals=[signal.SIGHUP, *IGNORED],
            access_log=AccessLog(log, ["Initial", "0"]),
            error_log=server.log,
        )
