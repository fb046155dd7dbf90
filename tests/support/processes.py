"""Running commands, and looking at processes through /proc."""

import itertools
import random
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

# Generous, because it only bounds how long a failure takes to show.
TIMEOUT = 60
INTERVAL = 0.002
LONGEST_INTERVAL = 0.1

# The states of a process that has exited.
GONE = ("", "Z", "X")

# Below those that the kernel gives to clients.
PORTS = range(20000, 32768)
KEPT_CLAIMS = 32
_claims: list[socket.socket] = []


class SetupError(Exception):
    """A command or server did not do what a test or measurement depends on."""


def run(*command: str | Path, stdin: bytes = b"", cwd: Path | None = None) -> bytes:
    """Runs a command that must succeed, and gives its standard output."""
    try:
        result = subprocess.run(command, input=stdin, cwd=cwd, capture_output=True, timeout=TIMEOUT)
    except FileNotFoundError:
        raise SetupError(f"{command[0]}: not found; install it") from None
    if result.returncode != 0:
        words = " ".join(map(str, command))
        stderr = result.stderr.decode(errors="replace")
        raise SetupError(f"`{words}` exited with {result.returncode}:\n{stderr}")
    return result.stdout


def wait_until(condition: Callable[[], object], what: str, interval: float = INTERVAL) -> None:
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > TIMEOUT:
            raise SetupError(f"gave up waiting for {what}")
        # Many conditions read all of /proc, which would take a core from what is awaited.
        time.sleep(interval and max(interval, min(waited / 20, LONGEST_INTERVAL)))


def free_ports(count: int) -> list[int]:
    """Distinct loopback ports that are not in use, and that no other run of this will take soon."""
    ports = [*itertools.islice(filter(_claim, random.sample(PORTS, len(PORTS))), count)]
    if len(ports) < count:
        raise SetupError(f"too few ports from {PORTS[0]} to {PORTS[-1]} are free")
    return ports


def _claim(port: int) -> bool:
    """A server may take seconds to bind its port. Meanwhile an abstract socket's name holds it."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0harden-test-port-{port}")
        with socket.socket() as trial:
            trial.bind(("127.0.0.1", port))
    except OSError:
        claim.close()
        return False
    _claims.append(claim)
    if len(_claims) > KEPT_CLAIMS:
        _claims.pop(0).close()
    return True


def proc_file(pid: int, name: str) -> str:
    """The content of /proc/PID/NAME; empty once the process is gone."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except (FileNotFoundError, ProcessLookupError):
        return ""


def status(pid: int, field: str) -> str:
    """The first word of a field of /proc/PID/status; empty if there is none."""
    for line in proc_file(pid, "status").splitlines():
        name, _, value = line.partition(":")
        if name == field:
            return value.split()[0]
    return ""


def is_alive(pid: int) -> bool:
    return status(pid, "State") not in GONE


def wait_until_asleep(pid: int, interval: float = INTERVAL) -> None:
    wait_until(lambda: status(pid, "State") in ("S", *GONE), f"process {pid} to wait", interval)


def threads(pid: int) -> list[int]:
    """Each id serves as a process id in the functions here."""
    return [int(entry.name) for entry in Path(f"/proc/{pid}/task").glob("*")]


def _parent_of(pid: int) -> int | None:
    # Far cheaper than `status`, and waits call this for every process. The name may hold any byte.
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
            return int(stat.read(256).rpartition(b")")[2].split()[1])
    except (FileNotFoundError, ProcessLookupError):
        return None


def children(parent: int) -> list[int]:
    pids = (int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdigit())
    return sorted(pid for pid in pids if _parent_of(pid) == parent)
