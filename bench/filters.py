"""File encryptors, hardened with a workload, against stock.

The two run at the same time on one core, so the scheduler interleaves them.
"""

import os
import shlex
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench import footprint
from bench.cpu import Comparison
from bench.speed import side_by_side
from tests.support import product
from tests.support.ccrypt import CCRYPT
from tests.support.processes import SetupError, run
from tests.support.testbins import SOURCES, build


@dataclass(frozen=True)
class Filter:
    """It takes `-e` or `-d`, and then the key's file."""

    find: Callable[[Path], Path]
    key_option: tuple[str, ...]
    megabytes: int
    limit: float


def _build_secretstream(folder: Path) -> Path:
    return build(folder / "stock", SOURCES / "libraries/secretstream.c", "-lsodium")


FILTERS = {
    "libsodium": Filter(_build_secretstream, (), 100, 1.03),
    "ccrypt": Filter(lambda _: CCRYPT, ("-k",), 20, 1.10),
}


def _start(command: list[str | Path], source: Path) -> subprocess.Popen[bytes]:
    core = str(min(os.sched_getaffinity(0)))
    with source.open("rb") as data:
        pinned = ["taskset", "-c", core, *command]
        return subprocess.Popen(pinned, stdin=data, stdout=subprocess.DEVNULL)


def cpu_nanoseconds(process: subprocess.Popen[bytes]) -> float:
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SetupError(f"{process.args!r} exited with {process.returncode}")
    return (usage.ru_utime + usage.ru_stime) * 1e9


def measure(program: Filter, folder: Path, pairs: int, *, same: bool) -> dict[str, Comparison]:
    """With `same`, stock is compared with itself."""
    folder.mkdir()
    stock = program.find(folder)
    key, plain, sealed = (folder / name for name in ("key", "plain", "sealed"))
    key.write_text(os.urandom(16).hex())
    with_key = [*program.key_option, str(key)]
    plain.write_bytes(os.urandom(program.megabytes * 1_000_000))
    sealed.write_bytes(run(stock, "-e", *with_key, stdin=plain.read_bytes()))
    hardened = stock if same else folder / "hardened"
    if not same:
        options = shlex.join(with_key)
        workload = f"--secret=file:{key}", f"--run=seq 5000 | {{}} -e {options} | {{}} -d {options}"
        footprint.run_harden(product.find_harden(), stock, hardened, None, *workload)

    def compare(mode: str, source: Path) -> Comparison:
        def start(side: int) -> subprocess.Popen[bytes]:
            return _start([(stock, hardened)[side], mode, *with_key], source)

        return side_by_side(start, cpu_nanoseconds, pairs)

    return {
        f"encrypting {program.megabytes} MB": compare("-e", plain),
        f"decrypting {program.megabytes} MB": compare("-d", sealed),
    }
