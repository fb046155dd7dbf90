"""Builds and runs `holder.c`, a process that keeps known bytes in a known place."""

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tests.support.processes import SetupError, run


class Holder:
    def __init__(self, folder: Path) -> None:
        self.program = folder / "holder"
        self._content = folder / "content"
        run("cc", "-O1", "-pthread", Path(__file__).with_suffix(".c"), "-o", self.program)

    @contextlib.contextmanager
    def holding(self, content: bytes, place: str = "memory") -> Iterator[subprocess.Popen[bytes]]:
        self._content.write_bytes(content)
        command = [str(self.program), place, str(self._content)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                if not process.stdout or process.stdout.readline() != b"ready\n":
                    raise SetupError("the holder did not start")
                yield process
            finally:
                process.kill()
