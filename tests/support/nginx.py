"""Runs nginx on loopback from a folder of its own, as root or as a normal user."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path
from string import Template
from typing import Self

from tests.support import processes
from tests.support.processes import SetupError, wait_until

NGINX = Path("/usr/sbin/nginx")
STREAM_MODULE = Path("/usr/lib/nginx/modules/ngx_stream_module.so")

TROUBLE = re.compile(r"harden:|exited on signal|exited with (fatal )?code [1-9]|\[(alert|emerg)\]")

PROTOCOLS = "ssl_protocols TLSv1.2 TLSv1.3;"

CONFIG = """\
{main}
daemon {daemon};
{user}
worker_processes {workers};
worker_rlimit_nofile 2048;
pid nginx.pid;
error_log error.log notice;
events {{ worker_connections 2000; }}
http {{
    access_log off;
    root html;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    uwsgi_temp_path temp;
    scgi_temp_path temp;
    {protocols}
    {http}
}}
{stream}
"""


class _Addresses(Template):
    # nginx has its own use for "$".
    delimiter = "@"


class Nginx:
    """A context manager that raises on leaving if nginx crashed or reported a violation.

    In `http` and `stream`, `@front` and `@back` stand for two free loopback addresses.
    """

    def __init__(
        self,
        binary: Path,
        prefix: Path,
        http: str,
        *,
        main: str = "",
        stream: str = "",
        workers: int = 1,
        daemon: bool = False,
        drop_root: bool = False,
    ) -> None:
        self.binary = binary.absolute()
        self.prefix = prefix.absolute()
        self.html = self.prefix / "html"
        self.port, self.back_port = processes.free_ports(2)
        self._worker_count = workers
        self._masters: list[int] = []
        self._settings = {
            "main": f"load_module {STREAM_MODULE};\n{main}" if stream else main,
            "daemon": "on" if daemon else "off",
            # Workers that run as "nobody" cannot read a private temporary folder.
            "user": "user root;" if os.geteuid() == 0 and not drop_root else "",
            "workers": str(workers),
            "stream": f"stream {{ {PROTOCOLS} {stream} }}" if stream else "",
            "protocols": PROTOCOLS,
        }
        self.html.mkdir(parents=True, exist_ok=True)
        (self.html / "index.html").write_text("hello\n")
        self._configure(http)

    def _configure(self, http: str) -> None:
        config = _Addresses(CONFIG.format(http=http, **self._settings)).safe_substitute(
            front=f"127.0.0.1:{self.port}", back=f"127.0.0.1:{self.back_port}"
        )
        (self.prefix / "nginx.conf").write_text(config)

    def __enter__(self) -> Self:
        command = [str(self.binary), "-p", f"{self.prefix}/", "-c", "nginx.conf", "-e", "error.log"]
        with (self.prefix / "stderr.log").open("wb") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        try:
            self._adopt_master()
        except BaseException:
            self._kill()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if not processes.is_alive(self.master):
                raise SetupError(f"the master process died:\n{self.log()}")
            self._stop(self.master, signal.SIGTERM)
        finally:
            self._kill()
        self.check()

    @property
    def master(self) -> int:
        return self._masters[-1]

    @property
    def workers(self) -> list[int]:
        return [
            pid
            for pid in processes.children(self.master)
            if processes.proc_file(pid, "cmdline").rstrip("\0 ") == "nginx: worker process"
        ]

    def log(self) -> str:
        logs = (self.prefix / name for name in ("stderr.log", "error.log"))
        return "".join(log.read_text(errors="replace") for log in logs if log.exists())

    def check(self) -> None:
        if TROUBLE.search(self.log()) or self._process.poll():
            status = self._process.returncode
            raise SetupError(f"{self.binary} failed (exit status {status}):\n{self.log()[-4000:]}")

    def reload(self, http: str) -> None:
        """Switches to a new configuration, and waits until only new workers accept."""
        old = set(self.workers)
        self._configure(http)
        os.kill(self.master, signal.SIGHUP)
        self._wait_for_workers(old)

    def upgrade(self) -> None:
        """Replaces the master with a new run of the binary. nginx allows this only as a daemon."""
        old = self.master
        os.kill(old, signal.SIGUSR2)
        self._adopt_master()
        self._stop(old, signal.SIGQUIT)

    def _adopt_master(self) -> None:
        def announced() -> bool:
            self.check()
            with contextlib.suppress(FileNotFoundError, ValueError):
                pid = int((self.prefix / "nginx.pid").read_text())
                if pid not in self._masters:
                    self._masters.append(pid)
                    return True
            return False

        wait_until(announced, "nginx to start")
        self._wait_for_workers(set())

    def _wait_for_workers(self, old: set[int]) -> None:
        def ready() -> bool:
            self.check()
            workers = self.workers
            return len(workers) == self._worker_count and old.isdisjoint(workers)

        wait_until(ready, "nginx's workers")

    def _stop(self, master: int, how: signal.Signals) -> None:
        os.kill(master, how)
        wait_until(lambda: not processes.is_alive(master), "nginx to stop")
        self._masters.remove(master)

    def _kill(self) -> None:
        for master in filter(processes.is_alive, self._masters):
            for pid in [master, *processes.children(master)]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
