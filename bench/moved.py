"""What it costs to move every function and add nothing, in nginx and OpenSSL's libraries."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from bench import cpu, speed, table
from bench.progress import progress
from bench.servers import Testbed, with_own_libraries
from tests.support import product
from tests.support.keys import OPENSSL
from tests.support.processes import run


def _stock_and_moved(stock: Path, folder: Path) -> tuple[Path, Path]:
    launchers = []
    for side in ("stock", "moved"):
        (folder / side).mkdir(parents=True)
        program, libraries = Path(shutil.copy(stock, folder / side)), folder / side / "lib"
        launchers.append(with_own_libraries(program, libraries))
    for file in [program, *libraries.glob("*.so*")]:
        run(product.find_harden(), "move", file, "-o", folder / "file")
        (folder / "file").replace(file)
    return launchers[0], launchers[1]


def rows(
    nginx: Path, testbed: Testbed, folder: Path, pairs: int, rounds: int
) -> Iterator[table.Row]:
    programs = _stock_and_moved(OPENSSL, folder / "openssl")
    for scenario in speed.SCENARIOS:
        title = f"moved: openssl speed, {scenario.title}"
        progress(f"measuring: {title}")
        yield table.cpu_row(title, speed.compare(*programs, scenario, pairs))
    servers = _stock_and_moved(nginx, folder / "nginx")
    testbed.pin_client()
    for title, result in cpu.compare_each("moved: nginx, ", testbed, *servers, pairs, rounds):
        yield table.cpu_row(title, result)
