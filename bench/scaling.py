"""Each command's time and memory on a library of 10 MB, and on one of 100 MB.

Both are the toy crypto library and many renamed copies of zlib, each with a stray sequence. So they
differ in size alone, where two real libraries would differ in the kind of their code too.
"""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from bench import table
from bench.footprint import Cost
from bench.progress import progress
from tests.support import product, testbins
from tests.support.processes import SetupError, run

MEGABYTES = 10, 100
# Of the cost of a byte. Sorting and the processor's caches take a little.
MAX_GROWTH = 1.5
PREFIX = "copy0000_"
STRAY = "unsigned stray(unsigned x) { return x + 0xef010f; }"
COMMANDS = [
    "audit libtoy.so",
    "degadget libtoy.so -o clean.so",
    "verify clean.so",
    "move libtoy.so -o moved.so",
    "driver -o protected --model toy.toml",
    "verify protected",
    "driver -o keyed --keyed-heap=all",
]


def _unit(folder: Path) -> bytes:
    """An object file in which every name that it defines starts with the prefix."""
    zlib = run("cc", "-print-file-name=libz.a").decode().strip()
    run("cc", "-O2", "-c", "-xc", "-", "-o", "stray.o", stdin=STRAY.encode(), cwd=folder)
    run("ld", "-r", "-x", "--whole-archive", zlib, "stray.o", "-o", "unit.o", cwd=folder)
    names = run("nm", "-gj", "--defined-only", "unit.o", cwd=folder).decode().split()
    run("objcopy", *(f"--redefine-sym={n}={PREFIX}{n}" for n in names), "unit.o", cwd=folder)
    return (folder / "unit.o").read_bytes()


def build(folder: Path, megabytes: int) -> int:
    """Makes the library, its model and a program that uses it. Gives the library's size."""
    folder.mkdir(parents=True)
    unit, library = _unit(folder), folder / "libtoy.so"

    def link(count: int) -> int:
        parts = [folder / f"{number:04}.o" for number in range(count)]
        for part in parts:
            part.write_bytes(unit.replace(PREFIX.encode(), f"copy{part.stem}_".encode()))
        source = testbins.SOURCES / "toy/toy.c"
        testbins.build_library(library, source, *parts, "-s", "-Wl,-Bsymbolic")
        for part in parts:
            part.unlink()
        return library.stat().st_size

    size = link(round(megabytes * 1e6 / (link(20) / 20)))
    source = testbins.SOURCES / "toy/driver.c"
    testbins.build(folder / "driver", source, library, f"-Wl,-rpath,{folder}")
    (folder / "toy.toml").write_text((testbins.SOURCES / "toy/toy.toml").read_text())
    return size


def _cost(command: str, folder: Path) -> Cost:
    """CPU time, and the peak of the largest process."""
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    words = [str(product.find_harden()), *command.split()]
    with (
        (folder / "messages").open("w") as log,
        subprocess.Popen(words, cwd=folder, env=environment, stdout=log, stderr=log) as process,
    ):
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != command.startswith("audit"):
        raise SetupError(f"harden {command} failed:\n{(folder / 'messages').read_text()[-2000:]}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10)


def rows(folder: Path) -> Iterator[table.Row]:
    small, large = (build(folder / str(megabytes), megabytes) for megabytes in MEGABYTES)
    for command in COMMANDS:
        progress(f"measuring: scaling of harden {command}")
        first, second = (_cost(command, folder / str(megabytes)) for megabytes in MEGABYTES)
        title = f"{small / 1e6:.0f} MB, then {large / 1e6:.0f} MB: {command}"
        limit = MAX_GROWTH * large / small
        yield table.growth_row(f"CPU on {title}", first.seconds, second.seconds, "s", limit)
        peaks = first.peak_bytes / 1e6, second.peak_bytes / 1e6
        yield table.growth_row(f"memory on {title}", *peaks, "MB", limit)
