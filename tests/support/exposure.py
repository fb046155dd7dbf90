"""Runs a program until it holds a secret, and searches it for values that the test computed."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.support import product
from tests.support.processes import proc_file, wait_until

CLOCK_TICKS_OF_WORK = 10


@dataclass(frozen=True)
class Found:
    """The names of the values that have such a copy."""

    exposed: set[str]
    protected: set[str]


def search(harden: Path, pid: int, values: dict[str, bytes]) -> Found:
    with tempfile.TemporaryDirectory() as folder:
        for name, value in values.items():
            Path(folder, name).write_bytes(value)
        rows = product.scan(harden, pid, *(Path(folder, name) for name in values)).rows
    exposed, protected = (
        {Path(row["secret"]).name for row in rows if row["protected"] == wanted}
        for wanted in (False, True)
    )
    return Found(exposed, protected)


@contextlib.contextmanager
def running(*command: str | Path) -> Iterator[subprocess.Popen[bytes]]:
    """The process has unbuffered pipes, and is killed afterwards."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until_busy(pid: int) -> None:
    """Until it has computed for far longer than starting takes."""

    def user_ticks() -> int:
        return int(proc_file(pid, "stat").rpartition(")")[2].split()[11])

    wait_until(lambda: user_ticks() >= CLOCK_TICKS_OF_WORK, f"process {pid} to compute")
