"""A file encryptor on libsodium's secretstream, hardened with a workload, against stock.

The two run at the same time on one core, so the scheduler interleaves them.
"""

import os
import subprocess
from pathlib import Path

from bench import footprint
from bench.cpu import Comparison
from bench.speed import side_by_side
from tests.support import product
from tests.support.processes import SetupError, run
from tests.support.testbins import SOURCES, build

MEGABYTES = 100


def _start(binary: Path, mode: str, source: Path) -> subprocess.Popen[bytes]:
    core = str(min(os.sched_getaffinity(0)))
    command = ["taskset", "-c", core, str(binary), mode, str(source.with_name("key"))]
    with source.open("rb") as data:
        return subprocess.Popen(command, stdin=data, stdout=subprocess.DEVNULL)


def _nanoseconds(process: subprocess.Popen[bytes]) -> float:
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SetupError(f"{process.args!r} exited with {process.returncode}")
    return (usage.ru_utime + usage.ru_stime) * 1e9


def _compare(binaries: tuple[Path, Path], mode: str, source: Path, pairs: int) -> Comparison:
    return side_by_side(lambda side: _start(binaries[side], mode, source), _nanoseconds, pairs)


def measure(folder: Path, pairs: int, *, same: bool) -> dict[str, Comparison]:
    """With `same`, stock is compared with itself."""
    folder.mkdir()
    stock = build(folder / "stock", SOURCES / "libraries/secretstream.c", "-lsodium")
    key, plain, sealed = (folder / name for name in ("key", "plain", "sealed"))
    key.write_bytes(os.urandom(32))
    plain.write_bytes(os.urandom(MEGABYTES * 1_000_000))
    sealed.write_bytes(run(stock, "-e", key, stdin=plain.read_bytes()))
    hardened = stock if same else folder / "hardened"
    if not same:
        workload = f"--secret=file:{key}", f"--run=seq 5000 | {{}} -e '{key}' | {{}} -d '{key}'"
        footprint.run_harden(product.find_harden(), stock, hardened, None, *workload)
    return {
        f"encrypting {MEGABYTES} MB": _compare((stock, hardened), "-e", plain, pairs),
        f"decrypting {MEGABYTES} MB": _compare((stock, hardened), "-d", sealed, pairs),
    }
