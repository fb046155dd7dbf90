"""Runs Apache with the event MPM on loopback, from a folder of its own."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from tests.support import processes
from tests.support.keys import Identity
from tests.support.processes import TIMEOUT, SetupError, wait_until

APACHE = Path("/usr/sbin/apache2")
MODULES = Path("/usr/lib/apache2/modules")
WITH_SSL = ("--with", MODULES / "mod_ssl.so")

TROUBLE = re.compile(r"harden:|exit signal|:(alert|emerg|crit)\]")

# Apache closes idle connections once all its threads are busy.
THREADS = 25

CONFIG = """\
{modules}
ServerName localhost
DefaultRuntimeDir .
PidFile apache.pid
ErrorLog error.log
User #65534
Group #65534
StartServers 1
ServerLimit 4
ThreadLimit {threads}
ThreadsPerChild {threads}
MaxRequestWorkers {threads}
AsyncRequestWorkerFactor 16
MaxKeepAliveRequests 0
KeepAliveTimeout 3600
DocumentRoot "{html}"
DirectoryIndex index.html
Define front 127.0.0.1:{port}
Define back 127.0.0.1:{back_port}
{sites}
"""


def site(identity: Identity, settings: str = "", address: str = "${front}") -> str:
    return f"""
        Listen {address} https
        <VirtualHost {address}>
            SSLEngine on
            SSLCertificateFile "{identity.certificate}"
            SSLCertificateKeyFile "{identity.key}"
            {settings}
        </VirtualHost>
    """


class Apache:
    """A context manager that raises on leaving if Apache crashed or reported a violation.

    In `sites`, `${front}` and `${back}` stand for two free loopback addresses.
    """

    def __init__(
        self,
        binary: Path,
        root: Path,
        sites: str,
        modules: Sequence[str] = (),
        threads: int = THREADS,
    ) -> None:
        self.binary = binary.absolute()
        self.root = root.absolute()
        self.port, self.back_port = processes.free_ports(2)
        self._sites = sites
        self._threads = threads
        self._modules = ["mpm_event", "authz_core", "dir", "ssl", *modules]

    def _configure(self, sites: str) -> None:
        load = (f"LoadModule {name}_module {MODULES}/mod_{name}.so" for name in self._modules)
        config = CONFIG.format(
            modules="\n".join(load),
            threads=self._threads,
            html=self.html,
            port=self.port,
            back_port=self.back_port,
            sites=sites,
        )
        (self.root / "apache.conf").write_text(config)

    def __enter__(self) -> Self:
        # Apache's children give up root, and could not read a private temporary folder.
        self.html = Path(tempfile.mkdtemp(prefix="apache-"))
        self.html.chmod(0o755)
        self.publish("index.html", b"hello\n")
        self.root.mkdir(parents=True, exist_ok=True)
        self._configure(self._sites)
        command: list[str | Path] = [self.binary, "-d", self.root, "-f", "apache.conf"]
        with (self.root / "stderr.log").open("wb") as log:
            # Apache signals its whole process group when it stops.
            self._process = subprocess.Popen(
                [*command, "-DFOREGROUND"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                env=os.environ | {"HTML": str(self.html)},
            )
        try:
            self._wait_for_child(set())
        except BaseException:
            self._clean_up()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.check()
            self._process.terminate()
            self._process.wait(TIMEOUT)
        finally:
            self._clean_up()
        self.check()

    @property
    def parent(self) -> int:
        return self._process.pid

    @property
    def children(self) -> list[int]:
        return [pid for pid in processes.children(self.parent) if processes.is_alive(pid)]

    def publish(self, name: str, content: bytes) -> Path:
        """Writes a file that the children can read. The configuration has its folder as ${HTML}."""
        path = self.html / name
        path.write_bytes(content)
        path.chmod(0o644)
        return path

    def log(self) -> str:
        logs = (self.root / name for name in ("stderr.log", "error.log"))
        return "".join(log.read_text(errors="replace") for log in logs if log.exists())

    def check(self) -> None:
        if TROUBLE.search(self.log()) or self._process.poll():
            status = self._process.returncode
            raise SetupError(f"{self.binary} failed (exit status {status}):\n{self.log()[-4000:]}")

    def restart(self, sites: str) -> None:
        """Switches gracefully to a new configuration, and waits until the old child is gone."""
        old = set(self.children)
        self._configure(sites)
        self._process.send_signal(signal.SIGUSR1)
        self._wait_for_child(old)

    def _wait_for_child(self, old: set[int]) -> None:
        def ready() -> bool:
            self.check()
            children = self.children
            counts = [int(processes.status(pid, "Threads") or 0) for pid in children]
            return old.isdisjoint(children) and any(count > self._threads + 1 for count in counts)

        wait_until(ready, "Apache's child", interval=0.02)

    def _clean_up(self) -> None:
        if self._process.poll() is None:
            for pid in [self.parent, *self.children]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self._process.wait()
        shutil.rmtree(self.html)
