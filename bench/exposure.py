"""Counts the memory instructions that the nginx tests ever run with the long-term key open."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support import product
from tests.support.processes import SetupError, run

SOURCES = Path(__file__).with_name("counter")
# The upgrade test checks which file is running, and that would be DynamoRIO.
TESTS = ["tests/test_nginx_behaviour.py", "-k", "not stock and not binary_upgrade", "-q", "-x"]


@dataclass(frozen=True)
class Exposure:
    """Memory instructions of the program and its bundled libraries."""

    ran_open: int
    reachable: int
    total: int


class Counter:
    """Makes launchers that run hardened programs under DynamoRIO, and adds up what they list."""

    def __init__(self, folder: Path) -> None:
        default = product.ROOT / "target/release/dynamorio"
        self._dynamorio = Path(os.environ.get("HARDEN_DYNAMORIO", default))
        self._library = self._dynamorio / "lib64/release/libdynamorio.so"
        if not self._library.exists():
            raise SetupError(f"{self._library}: not found; run `make build`")
        self._folder = folder
        self._listing = folder / "open.txt"
        self._client = folder / "counter.so"
        flags = f"@{SOURCES}/compile_flags.txt", "-shared", "-nostdlib", "-isystem"
        inputs = SOURCES / "counter.c", self._library
        run("cc", *flags, self._dynamorio / "include", *inputs, "-o", self._client)

    def launcher(self, program: Path) -> Path:
        options = f"-code_api -disable_traces -client_lib '{self._client};0;{self._listing}'"
        script = self._folder / program.name
        script.write_text(
            "#!/bin/bash\n"
            f"export DYNAMORIO_EXE_PATH={shlex.quote(str(program))}\n"
            f"export DYNAMORIO_OPTIONS={shlex.quote(options)}\n"
            f'exec -a "$DYNAMORIO_EXE_PATH" {shlex.quote(str(self._library))} "$@"\n'
        )
        script.chmod(0o755)
        return script

    def by_file(self) -> dict[str, set[int]]:
        found: dict[str, set[int]] = {}
        for line in self._listing.read_text().splitlines():
            name, offset = line.rsplit(" ", 1)
            found.setdefault(name, set()).add(int(offset))
        return found

    def result(self, program: Path) -> Exposure:
        report = json.loads(run(product.find_harden(), "show", program, "--format=json"))
        found = self.by_file()
        ran_open = sum(
            # Code that harden added lies above the last range.
            sum(offset < part["ranges"][-1][1] for offset in found.get(part["file"], ()))
            for part in report["map"]
        )
        reachable = report["domains"][1]["reachable"]["memory_instructions"]
        return Exposure(ran_open, reachable, report["code"]["memory_instructions"])


def measure(hardened: Path, folder: Path) -> Exposure:
    folder.mkdir()
    counter = Counter(folder)
    environment = {**os.environ, "HARDEN_TEST_NGINX": str(counter.launcher(hardened))}
    command = [sys.executable, "-m", "pytest", *TESTS]
    tests = subprocess.run(command, cwd=product.ROOT, env=environment, capture_output=True)
    if tests.returncode:
        raise SetupError(
            f"the nginx tests failed under DynamoRIO:\n{tests.stdout.decode()[-4000:]}"
        )
    return counter.result(hardened)
