"""Talks to a program that prints `ready` whenever it waits for a line."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tests.support.processes import TIMEOUT, wait_until_asleep


class Dialogue:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process
        self.pid = process.pid
        self._read()

    def _read(self) -> str:
        assert self.process.stdout
        lines = iter(self.process.stdout.readline, "")
        said = ""
        for line in lines:
            if line == "ready\n":
                wait_until_asleep(self.pid)
                break
            said += line
        return said.strip()

    def ask(self, line: str) -> str:
        """What it prints until it waits again, or ends."""
        assert self.process.stdin
        self.process.stdin.write(line + "\n")
        self.process.stdin.flush()
        return self._read()

    def end(self) -> tuple[int, str]:
        """Its status, and what it wrote to standard error."""
        errors = self.process.communicate(timeout=TIMEOUT)[1]
        return self.process.returncode, errors


@contextlib.contextmanager
def dialogue(*command: str | Path, cwd: Path, **environment: str) -> Iterator[Dialogue]:
    pipe = subprocess.PIPE
    with subprocess.Popen(
        ["prlimit", "--core=0", *command],
        cwd=cwd,
        env=os.environ | environment,
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        text=True,
        errors="replace",
    ) as process:
        try:
            yield Dialogue(process)
        finally:
            process.kill()
