"""`openssl speed`, hardened against stock.

The two run at the same time on one core, so the scheduler interleaves them, and each reports its
operations for a second of its own CPU time.
"""

import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import TypeVar

from bench.cpu import Comparison, confidence_interval
from tests.support.processes import TIMEOUT, SetupError

Run = TypeVar("Run")


@dataclass(frozen=True)
class Scenario:
    title: str
    arguments: str
    limit: float


SCENARIOS = [
    Scenario("RSA-2048 signature", "rsa2048", 1.02),
    Scenario("P-256 signature", "ecdsap256", 1.02),
    Scenario("AES-128-GCM, 1 KB", "-bytes 1024 -evp aes-128-gcm", 1.05),
    Scenario("AES-128-GCM, 16 KB", "-bytes 16384 -evp aes-128-gcm", 1.05),
]


def _start(binary: Path, scenario: Scenario) -> subprocess.Popen[str]:
    core = str(min(os.sched_getaffinity(0)))
    command = ["taskset", "-c", core, str(binary), "speed", "-mr", "-seconds", "1"]
    pipe = subprocess.PIPE
    return subprocess.Popen(
        command + scenario.arguments.split(), stdout=pipe, stderr=pipe, text=True
    )


def _nanoseconds(process: subprocess.Popen[str]) -> float:
    """The first result is that of signing or encrypting: `+R:COUNT:...:SECONDS`."""
    errors = process.communicate(timeout=TIMEOUT)[1]
    results = [line.split(":") for line in errors.splitlines() if line.startswith("+R")]
    if process.returncode or not results:
        raise SetupError(f"openssl speed failed:\n{errors}")
    return float(results[0][-1]) * 1e9 / int(results[0][1])


def side_by_side(
    start: Callable[[int], Run], nanoseconds: Callable[[Run], float], pairs: int
) -> Comparison:
    """`start` takes 0 for stock and 1 for hardened, which take turns to go first."""
    times = []
    for pair in range(pairs):
        running = {side: start(side) for side in ([1, 0] if pair % 2 else [0, 1])}
        times.append((nanoseconds(running[0]), nanoseconds(running[1])))
    ratios = [after / before for before, after in times]
    before, after = map(median, zip(*times, strict=True))
    return Comparison(before, after, median(ratios), confidence_interval([[r] for r in ratios]))


def compare(stock: Path, hardened: Path, scenario: Scenario, pairs: int) -> Comparison:
    return side_by_side(lambda side: _start((stock, hardened)[side], scenario), _nanoseconds, pairs)
