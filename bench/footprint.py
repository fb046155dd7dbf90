"""Memory, file sizes, and the cost of hardening itself."""

import contextlib
import os
import re
import resource
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from bench.servers import Testbed
from tests.support import clients, memory, processes
from tests.support.processes import SetupError

T = TypeVar("T")
# Mask shares lie about this far above their data, at addresses that have this bit.
MASK_STRIPE = 1 << 30
CONNECTIONS = 1000
HARDENING_TIMEOUT = 900


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class FileSize:
    name: str
    # None for a file that hardening adds.
    stock: int | None
    hardened: int


def rollup_bytes(pid: int, field: str) -> int:
    # Unlike the counters in "status", this is exact.
    match = re.search(rf"^{field}: +(\d+)", processes.proc_file(pid, "smaps_rollup"), re.MULTILINE)
    return int(match[1]) << 10 if match else 0


class Keyed(NamedTuple):
    """Resident bytes under a protection key."""

    protected: int
    masks: int


def keyed_bytes(pid: int) -> Keyed:
    parts = [part for part in memory.mappings(pid) if part.key]

    def holds_masks(part: memory.Mapping) -> bool:
        start, end = part.start - MASK_STRIPE, part.end - MASK_STRIPE
        return bool(part.start & MASK_STRIPE) and any(
            other.start < end and start < other.end for other in parts
        )

    masks = sum(part.resident for part in parts if holds_masks(part))
    return Keyed(sum(part.resident for part in parts) - masks, masks)


def worker_memory(testbed: Testbed, binary: Path) -> int:
    return in_busy_worker(testbed, binary, lambda pid: rollup_bytes(pid, "Rss"))


def in_busy_worker(testbed: Testbed, binary: Path, count: Callable[[int], T]) -> T:
    """With many connections open, each after one request."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * CONNECTIONS, hard)), hard))
    with testbed.serve(binary, "rsa") as server, contextlib.ExitStack() as stack:
        for _ in range(CONNECTIONS):
            clients.get(stack.enter_context(clients.connect(server.port, testbed.tls)), "/1k")
        processes.wait_until_asleep(server.worker)
        return count(server.worker)


def file_sizes(stock: Path, hardened: Path) -> list[FileSize]:
    listing = processes.run("ldd", stock).decode()
    originals = {name: Path(path) for name, path in re.findall(r"(\S+) => (/\S+)", listing)}
    originals[hardened.name] = stock
    bundled = (path for path in Path(f"{hardened}.libs").rglob("*") if path.is_file())
    return [
        FileSize(
            path.name,
            originals[path.name].stat().st_size if path.name in originals else None,
            path.stat().st_size,
        )
        for path in [hardened, *sorted(bundled)]
    ]


def _tree_bytes(pid: int) -> int:
    own = int(processes.status(pid, "VmRSS") or 0) << 10
    return own + sum(_tree_bytes(child) for child in processes.children(pid))


def run_harden(
    harden: Path, stock: Path, output: Path, cache: Path | None, *options: str | Path
) -> Cost:
    """The peak is that of the largest process, or of all together when sampled, if that is more."""
    environment = os.environ | ({"XDG_CACHE_HOME": str(cache)} if cache else {})
    start, peak, next_sample = time.monotonic(), 0, 0.0
    command = [str(harden), str(stock), "-o", str(output), *options]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            elapsed = time.monotonic() - start
            if elapsed > HARDENING_TIMEOUT:
                process.terminate()
                raise SetupError(f"hardening {stock} took more than {HARDENING_TIMEOUT} s")
            if elapsed >= next_sample:
                peak, next_sample = max(peak, _tree_bytes(process.pid)), elapsed + 0.5
            time.sleep(0.01)
        _, status, usage = ended
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise SetupError(f"hardening {stock} exited with {process.returncode}")
    return Cost(time.monotonic() - start, max(peak, usage.ru_maxrss << 10))
