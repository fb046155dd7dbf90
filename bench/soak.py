"""Loads a hardened server with wrk on loopback, under reloads and signals, and looks for leaks.

The first and the last quarter of the load come with reloads. The half between them goes to the
same workers, whose leaks a reload would hide. Signals come throughout. The stock server runs first,
with a small share of the load, to show what it logs and drops by itself.
"""

import argparse
import contextlib
import itertools
import os
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from bench import soak_servers
from bench.footprint import run_harden
from bench.progress import progress
from bench.soak_load import LOADS, PATH, Load, wrk
from bench.soak_servers import CONTENT, Server
from bench.soak_usage import FIFTHS, SLACK, History
from tests.support import apache, clients, nginx, processes, product
from tests.support.keys import Authority
from tests.support.processes import SetupError

SERVERS = {
    "nginx": (nginx.NGINX, (), soak_servers.serve_nginx),
    "apache": (apache.APACHE, apache.WITH_SSL, soak_servers.serve_apache),
}
REQUESTS, HANDSHAKES = 1_000_000, 100_000
CONTROL_SHARE = 0.02
# The share of the load at which each phase ends, whether it has reloads, and its fewest rounds.
PHASES = (0.25, True, 3), (0.75, False, FIFTHS), (1, True, 3)
# A load rests while it is this far ahead, since requests cost far less than handshakes.
LONGEST_LEAD = 0.02
SECONDS_BETWEEN_SIGNALS = 0.02
SECONDS_BETWEEN_RELOADS = 0.8


@dataclass
class Result:
    requests: int = 0
    reloads: int = 0
    signals: int = 0
    # By the server's access log.
    logged: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    # Keep-alive connections that ended in a round with reloads, at most one each for each reload.
    dropped: int = 0
    messages: dict[str, str] = field(default_factory=dict)
    master: History = field(default_factory=lambda: History("reloads"))
    workers: History = field(default_factory=lambda: History("handshakes"))

    def add(self, load: Load, counts: Counter[str], reloads: int) -> None:
        requests = counts.pop("requests")
        self.requests += requests
        if not requests:
            counts["round without an answer"] = 1
        ended = counts["read"] + counts["write"]
        if load.keeps_alive and ended <= reloads * load.connections:
            self.dropped += ended
            del counts["read"], counts["write"]
        self.errors += {f"{load.name}: {kind}": count for kind, count in counts.items()}


class Soak:
    def __init__(self, server: Server, authority: Authority, folder: Path) -> None:
        self._server = server
        self._folder = folder
        self._authority = authority
        self._workers = server.workers()
        self._signals = zip(
            itertools.cycle(server.master_signals), itertools.cycle(server.worker_signals)
        )
        self._result = Result()

    def run(self, requests: float, handshakes: float) -> Result:
        result = self._result

        def share(load: Load) -> float:
            if load.keeps_alive:
                return result.requests / requests
            return result.logged["full"] / handshakes

        for end, has_reloads, fewest_rounds in PHASES:
            progress(f"  Up to {end:.0%} of the load, {'with' if has_reloads else 'no'} reloads")
            rounds = 0
            while (done := min(map(share, LOADS))) < end or rounds < fewest_rounds:
                due = [load for load in LOADS if share(load) < done + LONGEST_LEAD]
                before = result.logged["full"]
                self._round(due if rounds >= fewest_rounds else list(LOADS), has_reloads)
                result.logged += self._server.access_log.read_on()
                if result.logged["full"] == before:
                    raise SetupError(f"a round had no full handshake: {dict(result.errors)}")
                self._inspect(has_reloads)
                rounds += 1
        return result

    def _round(self, loads: list[Load], has_reloads: bool) -> None:
        result, reloads = self._result, 0
        with contextlib.ExitStack() as stack:
            runs = {
                load: stack.enter_context(wrk(load, self._server.ports[load], self._folder))
                for load in loads
            }
            last_reload = time.monotonic()
            while any(run.is_running() for run in runs.values()):
                self._signal()
                time.sleep(SECONDS_BETWEEN_SIGNALS)
                if has_reloads and time.monotonic() - last_reload > SECONDS_BETWEEN_RELOADS:
                    self._reload()
                    reloads += 1
                    last_reload = time.monotonic()
            for load, run in runs.items():
                result.add(load, run.counts(), reloads)
        result.reloads += reloads

    def _signal(self) -> None:
        for_master, for_workers = next(self._signals)
        os.kill(self._server.master, for_master)
        for worker in self._workers:
            os.kill(worker, for_workers)
        self._result.signals += 1 + len(self._workers)

    def _reload(self) -> None:
        earlier = self._workers
        self._server.reload()
        processes.wait_until(lambda: not any(map(processes.is_alive, earlier)), "workers to end")
        self._workers = self._server.workers()

    def _inspect(self, had_reloads: bool) -> None:
        server, result = self._server, self._result
        if server.workers() != self._workers:
            raise SetupError(f"the workers changed without a reload:\n{server.error_log()[-4000:]}")
        # wrk looks at neither the certificate nor the content.
        for load, port in server.ports.items():
            tls = clients.context(self._authority.certificate, load.protocol.removeprefix("TLSv"))
            with clients.connect(port, tls) as connection:
                if clients.get(connection, PATH) != CONTENT:
                    result.errors[f"{load.name}: wrong content"] += 1
        for pid in server.master, *self._workers:
            for thread in processes.threads(pid):
                processes.wait_until_asleep(thread)
        # These are not wrk's, and do not count.
        server.access_log.read_on()
        if had_reloads:
            result.master.add(result.reloads, [server.master])
        else:
            result.workers.add(result.logged["full"], self._workers)


def kinds_of_messages(log: str) -> dict[str, str]:
    """One line of each kind, by its text without dates, paths, numbers and senders of signals."""
    varying = r"^\[\w+ \w+ [^]]*\]|/[^\s']+| from \d+|\b\d+"
    return {re.sub(varying, "", line): line for line in log.splitlines()}


def soak(name: str, binary: Path, folder: Path, requests: float, handshakes: float) -> Result:
    authority = Authority(folder / "keys")
    _, _, serve = SERVERS[name]
    with serve(binary, folder, authority) as server:
        result = Soak(server, authority, folder).run(requests, handshakes)
    result.messages = kinds_of_messages(server.error_log())
    return result


def faults(result: Result, control: Result) -> list[str]:
    """What is wrong with a run, given what the stock server did."""
    found = [f"{count} times, {kind}" for kind, count in result.errors.items()]
    found += [f"{n} times, {kind}" for kind, n in result.logged.items() if "status" in kind]
    if result.logged["requests"] < result.requests:
        found.append("the server logged fewer requests than wrk completed")
    if not result.logged["resumed"]:
        found.append("no session was resumed")
    if result.dropped and not control.dropped:
        found.append(f"reloads dropped {result.dropped} connections, and none of stock's")
    new = result.messages.keys() - control.messages.keys()
    found += [f"stock logs nothing like: {result.messages[kind]}" for kind in sorted(new)]
    found += [f"master: {leak}" for leak in result.master.leaks()]
    found += [f"workers: {leak}" for leak in result.workers.leaks()]
    return found


def show(title: str, result: Result) -> None:
    logged = result.logged
    print(f"{title}: {result.requests:,} requests, {logged['full']:,} full handshakes and ", end="")
    print(f"{logged['resumed']:,} resumed, {result.reloads:,} reloads, {result.signals:,} signals")
    print(f"  {result.errors.total():,} errors; ", end="")
    print(f"{result.dropped:,} keep-alive connections were closed by reloads")
    for kind, count in result.errors.items():
        print(f"    {count:,} times, {kind}")
    for role, history in {"master": result.master, "workers": result.workers}.items():
        print(f"  {role}, in each fifth of {history.work():,} {history.unit}")
        for measure in SLACK:
            print(f"    {measure:18}" + "".join(f"{value:8,}" for value in history.fifths(measure)))
    sys.stdout.flush()


def soak_and_judge(arguments: argparse.Namespace, options: list[str], folder: Path) -> list[str]:
    name, size = arguments.server, (arguments.requests, arguments.handshakes)
    stock, modules, _ = SERVERS[name]
    binary = stock
    if not arguments.stock:
        binary = folder / stock.name
        run_harden(product.find_harden(), stock, binary, None, *modules, *options)
    progress(f"Soaking stock {name}, as a control")
    control = soak(name, stock, folder / "control", *(CONTROL_SHARE * count for count in size))
    show("Control", control)
    title = " ".join(["Stock" if arguments.stock else "Hardened", name, *options])
    progress(f"Soaking: {title}")
    result = soak(name, binary, folder / "subject", *size)
    show(title, result)
    return faults(result, control)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.soak",
        description=__doc__,
        epilog="Other options go to harden. The exit status is 1 for a fault, 2 for a broken run.",
        allow_abbrev=False,
    )
    parser.add_argument("server", choices=SERVERS)
    parser.add_argument("--stock", action="store_true", help="soak the stock server instead")
    for name, count in {"requests": REQUESTS, "handshakes": HANDSHAKES}.items():
        parser.add_argument(f"--{name}", type=int, default=count, help=f"default: {count}")
    arguments, options = parser.parse_known_args()
    if min(arguments.requests, arguments.handshakes) < 1:
        parser.error("--requests and --handshakes must be positive")
    if arguments.stock and options:
        parser.error(f"--stock hardens nothing; leave out {' '.join(options)}")
    # Apache has a session of its own, and would outlive a run that `timeout` ends.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="harden-soak-") as folder:
            found = soak_and_judge(arguments, options, Path(folder))
    except (SetupError, OSError) as error:
        print(f"soak: {error}", file=sys.stderr)
        return 2
    print("\n".join(f"FAILED: {fault}" for fault in found) or "Passed")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
