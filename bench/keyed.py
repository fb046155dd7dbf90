"""The keyed heap against stock: five programs with `=all`, and nginx with its secrets alone.

The two forms of a program run at the same time on one core, so the scheduler interleaves them.
"""

import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from bench import cpu, footprint, table
from bench.filters import cpu_nanoseconds
from bench.progress import progress
from bench.servers import CORES, Testbed, with_own_libraries
from bench.speed import side_by_side
from tests.support import product
from tests.support.keyed_work import WORK, Arguments
from tests.support.processes import SetupError, run

MAX_MEAN_RATIO = 1.6
MAX_MEMORY_RATIO = 1.5
MAX_HANDSHAKE_RATIO = 1.16
SAMPLING_SECONDS = 0.005


def _compare(binaries: tuple[Path, Path], arguments: Arguments, pairs: int) -> cpu.Comparison:
    def start(side: int) -> subprocess.Popen[bytes]:
        command = ["taskset", "-c", str(CORES[-1]), binaries[side], *arguments]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL)

    return side_by_side(start, cpu_nanoseconds, pairs)


def _peak_bytes(binary: Path, arguments: Arguments) -> int:
    """The resident size would count a page once for each alias.

    This is a run of its own, because the kernel walks all the aliases for each sample.
    """
    peak = 0
    with subprocess.Popen([binary, *arguments], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, footprint.rollup_bytes(process.pid, "Pss"))
            time.sleep(SAMPLING_SECONDS)
    if process.returncode:
        raise SetupError(f"{binary} exited with {process.returncode}")
    return peak


def program_rows(folder: Path, pairs: int, *, same: bool) -> list[table.Row]:
    """With `same`, stock is compared with itself."""
    folder.mkdir()
    ratios, time_rows, memory_rows = [], [], []
    for stock, prepare in WORK.items():
        progress(f"measuring: keyed heap, {stock.name}")
        hardened = stock if same else folder / stock.name
        if not same:
            footprint.run_harden(product.find_harden(), stock, hardened, None, "--keyed-heap=all")
        arguments = prepare(folder, 1)
        if run(hardened, *arguments) != run(stock, *arguments):
            raise SetupError(f"{stock.name} with a keyed heap gave another result than stock")
        result = _compare((stock, hardened), arguments, pairs)
        ratios.append(result.ratio)
        time_rows.append(table.ratio_row(f"keyed heap: CPU, {stock.name}", result))
        before, after = (_peak_bytes(binary, arguments) for binary in (stock, hardened))
        title = f"keyed heap: peak PSS, {stock.name}"
        memory_rows.append(table.bytes_row(title, before, after, MAX_MEMORY_RATIO))
    title = f"keyed heap: CPU, geometric mean of {len(ratios)}"
    mean = table.mean_row(title, statistics.geometric_mean(ratios), MAX_MEAN_RATIO)
    return [*time_rows, mean, *memory_rows]


def nginx_rows(
    stock: Path, testbed: Testbed, folder: Path, pairs: int, rounds: int
) -> Iterator[table.Row]:
    hardened = folder / "nginx"
    progress(f"hardening {stock}")
    footprint.run_harden(product.find_harden(), stock, hardened, None, "--keyed-heap")
    served = with_own_libraries(stock, folder / "stock")
    testbed.pin_client()
    results = cpu.compare_each("keyed heap: nginx, ", testbed, served, hardened, pairs, rounds)
    for scenario, (title, result) in zip(cpu.SCENARIOS.values(), results, strict=True):
        if scenario.path is None:
            yield table.cpu_row(title, result, MAX_HANDSHAKE_RATIO)
        else:
            yield table.ratio_row(title, result)
