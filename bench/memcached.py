"""memcached with its values protected, against stock. The time is that of all its threads."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bench import cpu, footprint, servers
from bench.progress import progress
from tests.support import product
from tests.support.memcached import MEMCACHED, Memcached, get_request, set_request, workload
from tests.support.processes import SetupError

CONNECTIONS = 16
KEYS = 4096


@dataclass(frozen=True)
class Scenario:
    title: str
    value_size: int
    # For each connection, in one round.
    requests: int
    # How many keys a request fetches; it stores one if there are none.
    fetched: int


SCENARIOS = [
    Scenario("set, 100 bytes", 100, 32, 0),
    Scenario("get, 100 bytes", 100, 32, 1),
    Scenario("get, 10 KB", 10_000, 24, 1),
    Scenario("get of 64 keys, 100 bytes each", 100, 8, 64),
]


@contextlib.contextmanager
def _start(scenario: Scenario, binary: Path) -> Iterator[cpu.Turn]:
    value = os.urandom(scenario.value_size)
    keys = [f"key{number:05}" for number in range(KEYS)]

    def exchange(number: int) -> tuple[bytes, bytes]:
        if not scenario.fetched:
            return set_request(keys[number % KEYS], value), b"STORED\r\n"
        wanted = [keys[(number * scenario.fetched + n) % KEYS] for n in range(scenario.fetched)]
        found = (b"VALUE %b 0 %d\r\n%b\r\n" % (key.encode(), len(value), value) for key in wanted)
        return get_request(wanted), b"".join(found) + b"END\r\n"

    batches = [
        [exchange(batch * CONNECTIONS + number) for number in range(CONNECTIONS)]
        for batch in range(scenario.requests)
    ]
    with Memcached(binary, "-t", "1") as memcached, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(memcached.connect()) for _ in range(CONNECTIONS)]
        clients[0].send(b"".join(set_request(key, value, "noreply") for key in keys))
        clients[0].ask("version")
        server = servers.pinned(memcached.port, memcached.pid)

        def work() -> None:
            for batch in batches:
                for client, (request, _) in zip(clients, batch, strict=True):
                    client.send(request)
                for client, (_, reply) in zip(clients, batch, strict=True):
                    if client.read(len(reply)) != reply:
                        raise SetupError(f"{binary} gave a wrong reply")

        yield cpu.Turn(server, work, scenario.requests * CONNECTIONS)


def measure(
    folder: Path, pairs: int, rounds: int, *, same: bool
) -> Iterator[tuple[str, cpu.Comparison]]:
    """With `same`, stock is compared with itself."""
    folder.mkdir()
    hardened, values = MEMCACHED if same else folder / "memcached", folder / "values"
    if not same:
        progress(f"hardening {MEMCACHED}")
        values.write_text(os.urandom(16).hex())
        footprint.run_harden(product.find_harden(), MEMCACHED, hardened, None, *workload(values))
    os.sched_setaffinity(0, servers.CORES[:1])
    for scenario in SCENARIOS:
        title = f"memcached, {scenario.title}"
        progress(f"measuring: {title}")
        start = functools.partial(_start, scenario)
        yield title, cpu.compare_turns(start, MEMCACHED, hardened, pairs, rounds)
