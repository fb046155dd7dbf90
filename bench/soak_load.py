"""The kinds of traffic in a soak, and the runs of wrk that make them."""

import contextlib
import subprocess
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import TIMEOUT, SetupError

ROUND_SECONDS = 3
PATH = "/1k"

SCRIPT = """\
function done(summary)
    print("count requests " .. summary.requests)
    for kind, count in pairs(summary.errors) do print("count " .. kind .. " " .. count) end
end
"""


@dataclass(frozen=True)
class Load:
    """One run of wrk, against a site of its own."""

    name: str
    algorithm: str
    protocol: str
    # Left to itself wrk may offer P-384, which takes it several times as long.
    curve: str
    # wrk offers its last session, so only the server can insist on a full handshake.
    resumes: bool
    requests_per_connection: int
    connections: int

    @property
    def keeps_alive(self) -> bool:
        return self.requests_per_connection > 1


LOADS = (
    Load("handshakes", "ecdsa", "TLSv1.3", "X25519", False, 1, 16),
    Load("keep-alive", "rsa", "TLSv1.2", "prime256v1", False, 200, 8),
    Load("resumptions", "rsa", "TLSv1.3", "X25519", True, 50, 4),
)


class Wrk:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def is_running(self) -> bool:
        return self._process.poll() is None

    def counts(self) -> Counter[str]:
        """The completed `requests`, and the errors by wrk's names for them."""
        said, _ = self._process.communicate(timeout=TIMEOUT)
        rows = [line.split() for line in said.splitlines() if line.startswith("count ")]
        if self._process.returncode != 0 or not rows:
            raise SetupError(f"wrk exited with {self._process.returncode}:\n{said}")
        return Counter({kind: int(count) for _, kind, count in rows})


@contextlib.contextmanager
def wrk(load: Load, port: int, folder: Path) -> Iterator[Wrk]:
    script = folder / f"{load.name}.lua"
    script.write_text(SCRIPT)
    command = f"wrk -t1 -c{load.connections} -d{ROUND_SECONDS} --timeout {TIMEOUT}".split()
    command += [] if load.keeps_alive else ["-H", "Connection: close"]
    command += ["-s", str(script), f"https://127.0.0.1:{port}{PATH}"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield Wrk(process)
        finally:
            process.kill()
