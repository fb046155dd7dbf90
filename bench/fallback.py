"""Outputs of `--fallback mprotect`, with protection keys taken away."""

from collections.abc import Iterator
from itertools import starmap
from pathlib import Path
from statistics import median

from bench import cpu, footprint, table
from bench.servers import Testbed, with_own_libraries
from tests.support import product
from tests.support.keyless import FALLBACK, build_key_filter, launcher
from tests.support.testbins import Program, Toy


def _harden(stock: Path, *options: str | Path, folder: Path) -> Path:
    output = folder / f"{stock.name}.protected"
    footprint.run_harden(product.find_harden(), stock, output, None, *map(str, options), *FALLBACK)
    return launcher(output, build_key_filter(folder))


def gate_row(folder: Path, runs: int) -> table.Row:
    pair = Toy(folder, lambda *given: _harden(*given, folder=folder)).pair("timed.c")

    def nanoseconds(program: Program) -> str:
        return f"{median(program.facts('calls')['nanoseconds'] for _ in range(runs)):,.0f} ns"

    title = "without keys: a call into a small library"
    return table.Row(title, nanoseconds(pair.stock), nanoseconds(pair.hardened))


def nginx_rows(
    stock: Path, testbed: Testbed, folder: Path, pairs: int, rounds: int
) -> Iterator[table.Row]:
    binaries = with_own_libraries(stock, folder / "stock"), _harden(stock, folder=folder)
    testbed.pin_client()
    results = cpu.compare_each("without keys: nginx, ", testbed, *binaries, pairs, rounds)
    return starmap(table.ratio_row, results)
