"""Runs memcached on loopback, and speaks its text protocol. As a script, it is a small workload."""

import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from tests.support import processes
from tests.support.accounts import run_line
from tests.support.processes import TIMEOUT, SetupError, wait_until

MEMCACHED = Path("/usr/bin/memcached")


class Client:
    def __init__(self, port: int) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port), TIMEOUT)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._replies = self._socket.makefile("rb")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._replies.close()
        self._socket.close()

    def send(self, request: bytes) -> None:
        self._socket.sendall(request)

    def read(self, size: int) -> bytes:
        if len(data := self._replies.read(size)) < size:
            raise SetupError("memcached closed the connection")
        return data

    def line(self) -> str:
        if not (line := self._replies.readline()):
            raise SetupError("memcached closed the connection")
        return line.decode().rstrip()

    def ask(self, command: str, value: bytes | None = None) -> str:
        """The first line of the reply."""
        self.send(command.encode() + b"\r\n" + (b"" if value is None else value + b"\r\n"))
        return self.line()

    def lines(self, command: str) -> list[str]:
        """A reply that goes on until END."""
        self.send(command.encode() + b"\r\n")
        return list(iter(self.line, "END"))

    def set(self, key: str, value: bytes) -> None:
        if (reply := self.ask(f"set {key} 0 0 {len(value)}", value)) != "STORED":
            raise SetupError(f"memcached did not store {key}: {reply}")

    def values(self) -> dict[str, bytes]:
        """Reads the reply to a `get`."""
        headers = map(str.split, iter(self.line, "END"))
        return {header[1]: self.read(int(header[3]) + 2)[:-2] for header in headers}

    def get(self, *keys: str) -> dict[str, bytes]:
        self.send(get_request(keys))
        return self.values()

    def counter(self, name: str) -> int:
        return int(dict(line.split()[1:3] for line in self.lines("stats"))[name])


def set_request(key: str, value: bytes, *options: str) -> bytes:
    return " ".join([f"set {key} 0 0 {len(value)}", *options]).encode() + b"\r\n%b\r\n" % value


def get_request(keys: Iterable[str]) -> bytes:
    return " ".join(["get", *keys]).encode() + b"\r\n"


class Memcached:
    """A context manager that raises on leaving if the server crashed or reported a violation."""

    def __init__(self, binary: Path, *options: str) -> None:
        [self.port] = processes.free_ports(1)
        # It insists on being told when root is meant, and otherwise ignores the option.
        user = "-u", "root"
        self._command = [str(binary), *user, "-l", "127.0.0.1", "-p", str(self.port), *options]

    def __enter__(self) -> Self:
        self._log = tempfile.TemporaryFile()
        self._process = subprocess.Popen(self._command, stderr=self._log)
        self.pid = self._process.pid
        try:
            wait_until(self._is_listening, "memcached to start", interval=0.02)
        except BaseException:
            self._process.kill()
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        status = self._process.poll()
        # It would notice SIGTERM only once a second.
        self._process.kill()
        self._process.wait()
        with self._log:
            self._log.seek(0)
            errors = self._log.read().decode(errors="replace")
        if status or "harden:" in errors:
            command = shlex.join(self._command)
            raise SetupError(f"`{command}` failed (exit status {status}):\n{errors}")

    def shut_down(self) -> None:
        """Saves what a restart needs."""
        self._process.send_signal(signal.SIGUSR1)
        self._process.wait(TIMEOUT)

    def connect(self) -> Client:
        return Client(self.port)

    def _is_listening(self) -> bool:
        if self._process.poll() is not None:
            raise SetupError("memcached exited")
        try:
            with self.connect() as client:
                return client.ask("version").startswith("VERSION")
        except ConnectionError:
            return False


def workload(values: Path, commands: str = "set,get", *options: str) -> tuple[str, str]:
    """The options that store each line of a file, perhaps fetch it, and do nothing else."""
    line = run_line("tests.support.memcached", values, commands, *options)
    return f"--secret=file:{values}", f"--run={line}"


def main(launcher: Path, values: Path, commands: list[str], options: list[str]) -> None:
    with Memcached(launcher, *options) as server, server.connect() as client:
        for number, value in enumerate(values.read_bytes().split()):
            client.set(f"key{number}", value)
            if "get" in commands and client.get(f"key{number}") != {f"key{number}": value}:
                raise SetupError("memcached gave another value")
        # Once this is answered, the tracer has recorded all that came before.
        client.ask("version")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3].split(","), sys.argv[4:])
