"""`harden audit` against `cat`, over the installed programs and libraries, with a warm cache."""

import itertools
import os
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support import installed
from tests.support.processes import SetupError

ROUNDS = 9
COPIES = 10


@dataclass(frozen=True)
class Result:
    files: int
    total_bytes: int
    cat_seconds: float
    audit_seconds: float
    peak_bytes: int
    peak_bytes_of_copies: int


def _seconds(*command: str | Path) -> float:
    start = time.perf_counter()
    result = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if result.returncode not in (0, 1):
        raise SetupError(f"{command[0]} exited with {result.returncode}:\n{result.stderr}")
    return time.perf_counter() - start


def _peak_bytes(harden: Path, folder: Path, copies: int) -> int:
    """Naming the folders again stands for a tree that many times as large."""
    folders = [path for path in installed.FOLDERS if path.is_dir()] * copies
    # A child of this process would start with this process's peak.
    command = ["time", "--quiet", "-f%M", f"--output={folder / 'peak'}", str(harden), "audit"]
    subprocess.run([*command, "--format=json", *folders], stdout=subprocess.DEVNULL)
    return int((folder / "peak").read_text()) << 10


def measure(harden: Path, folder: Path) -> Result:
    paths = list(installed.elf_files())
    # What fits on one command line.
    lengths = itertools.accumulate(len(bytes(path)) + 9 for path in paths)
    paths = paths[: sum(length < os.sysconf("SC_ARG_MAX") * 0.9 for length in lengths)]
    _seconds("cat", *paths)
    rounds = [
        (_seconds("cat", *paths), _seconds(harden, "audit", "--format=json", *paths))
        for _ in range(ROUNDS)
    ]
    cat, audit = map(statistics.median, zip(*rounds, strict=True))
    size = sum(path.stat().st_size for path in paths)
    once, many = (_peak_bytes(harden, folder, copies) for copies in (1, COPIES))
    return Result(len(paths), size, cat, audit, once, many)
