"""The C library against a bare WRPKRU pair, and against mprotect.

One process alternates between the two, and counts the CPU time of all its threads.
"""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench.cpu import Comparison, confidence_interval
from tests.support.processes import run
from tests.support.sdk import Sdk
from tests.support.testbins import SOURCES

ROUNDS = 8


class Scenario(NamedTuple):
    title: str
    mode: str
    pages: int
    threads: int
    limit: float


SCENARIOS = [
    Scenario("begin and end, 1 page", "pair", 1, 1, 1.5),
    Scenario("begin and end, 100 MB", "pair", 25_600, 1, 1.5),
    Scenario("rights for all, 1 thread", "waiting", 1000, 1, 1),
    Scenario("rights for all, 4 threads, 3 in sem_wait", "waiting", 1000, 4, 1),
    Scenario("rights for all, 4 threads, 3 in read", "reading", 1000, 4, 1),
]


def _compare(program: Path, scenario: Scenario, processes: int) -> Comparison:
    def times() -> list[list[float]]:
        output = run(program, scenario.mode, *map(str, (scenario.pages, scenario.threads, ROUNDS)))
        return [list(map(float, line.split())) for line in output.splitlines()]

    runs = [times() for _ in range(processes)]
    ratios = [[ours / bare for bare, ours in each] for each in runs]
    bare, ours = (median(pair[side] for each in runs for pair in each) for side in (0, 1))
    ratio = median(value for each in ratios for value in each)
    return Comparison(bare, ours, ratio, confidence_interval(ratios))


def measure(harden: Path, folder: Path, processes: int) -> Iterator[tuple[Scenario, Comparison]]:
    folder.mkdir()
    run(harden, "sdk", folder / "sdk")
    program = Sdk(folder / "sdk").build(folder / "speed", SOURCES / "groups/speed.c")
    return ((scenario, _compare(program, scenario, processes)) for scenario in SCENARIOS)
