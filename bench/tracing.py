"""What tracing a CPU-bound workload costs, and whether its memory grows with the run's length."""

import os
import random
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.processes import SetupError

MEGABYTE = 1_000_000
SHORT_MEGABYTES = 4
LONGER = 10
NATIVE_RUNS = 3

# A fresh process counts only its own children, and so leaves harden's memory out of the peak.
PEAK_MEMORY = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "open('peak', 'w').write(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))"
)


class Scenario(NamedTuple):
    title: str
    program: Path
    arguments: str


SCENARIOS = [
    Scenario("ccrypt, all data derived from the key", Path("/usr/bin/ccrypt"), "-e -k key < data"),
    Scenario("gzip, no data derived from the key", Path("/usr/bin/gzip"), "-c key data"),
]


class Result(NamedTuple):
    title: str
    native_seconds: float
    traced_seconds: float
    short_peak: int
    long_peak: int


def _cpu_seconds(command: list[str | Path], folder: Path) -> float:
    """With those of all its descendants."""
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise SetupError(f"`{' '.join(map(str, command))}` exited with {process.returncode}")
    return usage.ru_utime + usage.ru_stime


def _trace(harden: Path, scenario: Scenario, folder: Path, megabytes: int) -> tuple[float, int]:
    (folder / "data").write_bytes(random.Random(0).randbytes(megabytes * MEGABYTE))
    workload = f"'{sys.executable}' peak.py {{}} {scenario.arguments}"
    options = ["--secret", "file:key", "--run", workload, "-o", "profile", "--quiet"]
    seconds = _cpu_seconds([harden, "trace", scenario.program, *options], folder)
    return seconds, 1024 * int((folder / "peak").read_text())


def measure(harden: Path, scenario: Scenario, folder: Path) -> Result:
    folder.mkdir(exist_ok=True)
    (folder / "key").write_text(os.urandom(12).hex() + "\n")
    (folder / "peak.py").write_text(PEAK_MEMORY)
    _, short_peak = _trace(harden, scenario, folder, SHORT_MEGABYTES)
    traced, long_peak = _trace(harden, scenario, folder, LONGER * SHORT_MEGABYTES)
    command: list[str | Path] = ["sh", "-c", f"{scenario.program} {scenario.arguments}"]
    native = min(_cpu_seconds(command, folder) for _ in range(NATIVE_RUNS))
    return Result(scenario.title, native, traced, short_peak, long_peak)
