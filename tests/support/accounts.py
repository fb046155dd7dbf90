"""Runs a server that checks passwords, among accounts that exist only in its mount namespace."""

import contextlib
import hashlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tests.support import processes
from tests.support.processes import TIMEOUT, SetupError, wait_until
from tests.support.product import ROOT

WITH_PAM = ("--with", Path("/usr/lib/x86_64-linux-gnu/security/pam_unix.so"))

# This account's hash takes minutes, so that a scan finds it in progress.
SLOW = "slow"
SLOW_HASH = "$6$rounds=999999999$saltsalt$" + "." * 86
# Each of these accounts is named after the method of its hash.
METHODS = {"sha512": "$6$", "sha256": "$5$", "yescrypt": "$y$j75$", "bcrypt": "$2b$04$"}
FIRST_ID = 61000

TROUBLE = re.compile(r"harden:")

PAM = "auth required pam_unix.so nodelay\naccount required pam_unix.so\n"

ENTER = """\
set -e
for path in etc/*; do [ ! -e "/$path" ] || mount --bind "$path" "/$path"; done
for folder in /run /var/spool; do mount -t tmpfs -o mode=755 none "$folder"; done
mkdir /run/empty
for user in {users}; do install -d -o "$user" -g "$user" "/run/home/$user"; done
exec "$@"
"""


@dataclass(frozen=True)
class Password:
    text: str

    @classmethod
    def random(cls) -> Self:
        return cls(os.urandom(16).hex())

    def hashes(self) -> dict[str, str]:
        """For each account."""
        script = "print crypt($ARGV[0], $ARGV[1])"
        salt = "saltsaltsaltsaltsalt.."

        def crypt(method: str) -> str:
            setting = method + salt[: 22 if method.startswith("$2") else 16]
            return processes.run("perl", "-e", script, self.text, setting).decode()

        return {user: crypt(method) for user, method in METHODS.items()} | {SLOW: SLOW_HASH}

    def state(self) -> bytes:
        """What sha512crypt keeps for all its rounds. Guesses can be tested against it at once."""
        password = self.text.encode()
        return hashlib.sha512(password * len(password)).digest()[: len(password)]


# A workload runs twice, and the second run looks for the password that the first gave to `crypt`.
TRACED = Password("a-throw-away-Passw0rd")


class LoginServer:
    """A context manager that raises on leaving if the server crashed or reported a violation.

    Only root can use it, since these servers change their user and their root folder.
    """

    def __init__(self, binary: Path, folder: Path, password: Password) -> None:
        self.binary = binary.absolute()
        self.folder = folder.absolute()
        self.password = password
        self.hashes = password.hashes()
        self.port, self.second_port = processes.free_ports(2)
        self._is_stuck = False

    def configure(self) -> list[str | Path]:
        """Writes the server's own files, and gives its arguments."""
        raise NotImplementedError

    def _write_accounts(self) -> None:
        etc = self.folder / "etc"
        (etc / "pam.d").mkdir(parents=True, exist_ok=True)
        (etc / "pam.d/other").write_text(PAM)
        # No name is looked up anywhere else.
        (etc / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
        (etc / "nsswitch.conf").write_text("hosts: files\n")
        (etc / "resolv.conf").write_text("lookup file\n")
        ids = {user: FIRST_ID + index for index, user in enumerate(self.hashes)}
        added = {
            "passwd": [f"{user}:x:{n}:{n}::/run/home/{user}:/bin/sh\n" for user, n in ids.items()],
            "group": [f"{user}:x:{n}:\n" for user, n in ids.items()],
        }
        # The servers need the accounts that their packages made.
        for name, lines in added.items():
            (etc / name).write_text(Path("/etc", name).read_text() + "".join(lines))
        shadow = (f"{user}:{hashed}:20000::::::\n" for user, hashed in self.hashes.items())
        (etc / "shadow").write_text("".join(shadow))

    def __enter__(self) -> Self:
        self._write_accounts()
        script = ENTER.format(users=" ".join(self.hashes))
        with (self.folder / "server.log").open("wb") as log:
            self._process = subprocess.Popen(
                ["unshare", "--mount", "sh", "-c", script, "sh", self.binary, *self.configure()],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            wait_until(self._is_listening, f"{self.binary} to start", interval=0.02)
        except BaseException:
            self._kill(self.processes)
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        family = self.processes
        try:
            self.check()
            if not exception[0] and not self._is_stuck:
                self._process.terminate()
                # A traced process writes its results as it ends.
                wait_until(lambda: not any(map(processes.is_alive, family)), "the server to stop")
        finally:
            self._kill(family)
        if TROUBLE.search(self.log()):
            raise SetupError(self.log())

    @property
    def processes(self) -> list[int]:
        """The server and all its descendants."""
        family = [self._process.pid]
        for pid in family:
            family += processes.children(pid)
        return [pid for pid in family if processes.is_alive(pid)]

    def log(self) -> str:
        return (self.folder / "server.log").read_text(errors="replace")

    def check(self) -> None:
        if TROUBLE.search(self.log()) or self._process.poll() is not None:
            status = self._process.returncode
            raise SetupError(f"{self.binary} failed (exit status {status}):\n{self.log()[-4000:]}")

    def hashing(self) -> int:
        """Waits for a process to be busy with a login of `SLOW`. The server then ends by force."""

        def busy() -> list[int]:
            self.check()
            return [pid for pid in self.processes if _ticks(pid) > before.get(pid, 0) + 15]

        self._is_stuck = True
        before = {pid: _ticks(pid) for pid in self.processes}
        wait_until(busy, "the server to hash", interval=0.02)
        return busy()[0]

    def _is_listening(self) -> bool:
        self.check()
        try:
            with socket.create_connection(("127.0.0.1", self.port), TIMEOUT) as connection:
                return connection.recv(3) == b"220"
        except ConnectionError:
            return False

    def _kill(self, family: list[int]) -> None:
        for pid in filter(processes.is_alive, family):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._process.wait()


def _ticks(pid: int) -> int:
    """Hundredths of a second that a process has computed."""
    fields = processes.proc_file(pid, "stat").rpartition(")")[2].split()
    return int(fields[11]) if fields else 0


def run_line(module: str, *arguments: str | Path) -> str:
    """A `--run` line for a module that takes the launcher and then these arguments."""
    python = shlex.join(["env", f"PYTHONPATH={ROOT}", sys.executable, "-m", module])
    return f"{python} {{}} {shlex.join(map(str, arguments))}"
