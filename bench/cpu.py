"""The worker's CPU time for a fixed amount of work, hardened against stock.

A difference of 1% drowns in two kinds of noise. The machine's speed drifts, so the servers take
turns in rounds of some tens of milliseconds, and only neighbouring rounds are compared. One process
can be lucky in its address layout, so the servers are started afresh several times.
"""

import contextlib
import random
import ssl
import statistics
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bench.progress import progress
from bench.servers import Server, Testbed
from tests.support import clients, processes
from tests.support.processes import SetupError

CONNECTIONS = 16
RESAMPLES = 2000


@dataclass(frozen=True)
class Scenario:
    title: str
    algorithm: str
    # Handshakes or requests in one round.
    operations: int
    # The file to fetch over keep-alive connections; none for handshakes.
    path: str | None = None


SCENARIOS = {
    "rsa": Scenario("handshake, RSA-2048", "rsa", 8),
    "p256": Scenario("handshake, P-256", "ecdsa", 10),
    "1k": Scenario("1 KB keep-alive request", "ecdsa", 24 * CONNECTIONS, "/1k"),
    "100k": Scenario("100 KB keep-alive request", "ecdsa", 4 * CONNECTIONS, "/100k"),
}


class Turn(NamedTuple):
    """A running server, and one round of its client."""

    server: Server
    work: Callable[[], None]
    operations: int


Start = Callable[[Path], contextlib.AbstractContextManager[Turn]]


@dataclass(frozen=True)
class Round:
    """Nanoseconds for one operation."""

    stock: float
    hardened: float


@dataclass(frozen=True)
class Comparison:
    stock_ns: float
    hardened_ns: float
    ratio: float
    interval: tuple[float, float]


def compare(
    testbed: Testbed, stock: Path, hardened: Path, scenario: Scenario, pairs: int, rounds: int
) -> Comparison:
    @contextlib.contextmanager
    def start(binary: Path) -> Iterator[Turn]:
        with (
            testbed.serve(binary, scenario.algorithm) as server,
            _workload(server, testbed.tls, scenario) as work,
        ):
            yield Turn(server, work, scenario.operations)

    return compare_turns(start, stock, hardened, pairs, rounds)


def compare_turns(start: Start, stock: Path, hardened: Path, pairs: int, rounds: int) -> Comparison:
    results = [_run_pair(start, (stock, hardened), rounds, first=pair % 2) for pair in range(pairs)]
    ratios = [[each.hardened / each.stock for each in pair] for pair in results]
    return Comparison(
        statistics.median(each.stock for pair in results for each in pair),
        statistics.median(each.hardened for pair in results for each in pair),
        _median_of_all(ratios),
        confidence_interval(ratios),
    )


def compare_each(
    prefix: str,
    testbed: Testbed,
    stock: Path,
    hardened: Path,
    pairs: int,
    rounds: int,
    chosen: Container[str] = SCENARIOS,
) -> Iterator[tuple[str, Comparison]]:
    """The title, after `prefix`, and the result of each chosen scenario."""
    for name, scenario in SCENARIOS.items():
        if name in chosen:
            title = prefix + scenario.title
            progress(f"measuring: {title}")
            yield title, compare(testbed, stock, hardened, scenario, pairs, rounds)


def confidence_interval(ratios: list[list[float]]) -> tuple[float, float]:
    """A 95% bootstrap interval of the median.

    Rounds of one pair of servers share its luck, so pairs are resampled first, then their rounds.
    """
    chance = random.Random(0)

    def resample() -> list[list[float]]:
        return [chance.choices(pair, k=len(pair)) for pair in chance.choices(ratios, k=len(ratios))]

    cuts = statistics.quantiles([_median_of_all(resample()) for _ in range(RESAMPLES)], n=40)
    return cuts[0], cuts[-1]


def _median_of_all(ratios: list[list[float]]) -> float:
    return statistics.median(ratio for pair in ratios for ratio in pair)


def _run_pair(start: Start, binaries: tuple[Path, Path], rounds: int, first: int) -> list[Round]:
    order = [first, 1 - first]
    with contextlib.ExitStack() as stack:
        turns = {side: stack.enter_context(start(binaries[side])) for side in order}
        results = []
        for _ in range(1 + rounds):
            times = {side: _cpu_time(*turns[side]) for side in order}
            results.append(Round(times[0], times[1]))
            order.reverse()
    # The first round pays for page faults and lazy initialisation.
    return results[1:]


def _cpu_time(server: Server, work: Callable[[], None], operations: int) -> float:
    def counters() -> dict[int, int]:
        # The kernel brings a counter up to date when its thread goes to sleep.
        server.wait_until_idle()
        files = {thread: processes.proc_file(thread, "schedstat") for thread in server.threads}
        if not files.get(server.worker):
            raise SetupError(f"/proc/{server.worker}/schedstat: missing; did the worker exit?")
        return {thread: int(file.split()[0]) for thread, file in files.items() if file}

    # Apache has a thread that ends soon after the start.
    before = counters()
    work()
    return sum(time - before.get(thread, 0) for thread, time in counters().items()) / operations


@contextlib.contextmanager
def _workload(
    server: Server, tls: ssl.SSLContext, scenario: Scenario
) -> Iterator[Callable[[], None]]:
    def handshakes() -> None:
        for _ in range(scenario.operations):
            connection = clients.connect(server.port, tls)
            # A server answers close_notify by closing, which shows that it did all of its part.
            with connection, contextlib.suppress(ssl.SSLEOFError):
                connection.unwrap()

    if scenario.path is None:
        yield handshakes
        return

    request = clients.request_for(scenario.path)
    with contextlib.ExitStack() as stack:
        connections = [
            stack.enter_context(clients.connect(server.port, tls)) for _ in range(CONNECTIONS)
        ]

        def requests() -> None:
            for _ in range(scenario.operations // CONNECTIONS):
                for connection in connections:
                    connection.sendall(request)
                # Reading only afterwards keeps the worker from sleeping between requests, which
                # would add to both sides and so hide part of the overhead.
                server.wait_until_idle(interval=0)
                for connection in connections:
                    clients.read_response(connection)

        yield requests
