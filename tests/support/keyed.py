"""Builds the programs in `testbins/keyed/`, and reads the keyed heap's messages."""

import functools
import re
import signal
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.support.processes import run
from tests.support.testbins import SOURCES, Outcome, Pair, Program, build

KEYED = SOURCES / "keyed"
ALL = "--keyed-heap=all"
KEY_BITS = 0xFF << 36

MESSAGE = re.compile(
    r"harden: heap violation: (?P<kind>[a-z ]+): the instruction at (?P<file>\S+)\+(?P<offset>\w+) "
    r"(?P<verb>read|wrote to|freed) (?P<address>0x[0-9a-f]+).*?"
    r"(?:; the object at (?P<object>0x[0-9a-f]+) has (?P<size>\d+) bytes.*)?\n"
)


class Violation(NamedTuple):
    kind: str
    file: str
    offset: int
    verb: str
    address: int
    # The address and the size, if there is an object.
    object: tuple[int, int] | None


def violation(outcome: Outcome) -> Violation:
    """The run must have been stopped, with one line."""
    found = MESSAGE.fullmatch(outcome.errors)
    assert found and outcome.status == -signal.SIGABRT, outcome
    return Violation(
        found["kind"],
        Path(found["file"]).name,
        int(found["offset"], 16),
        found["verb"],
        int(found["address"], 16),
        (int(found["object"], 16), int(found["size"])) if found["object"] else None,
    )


@functools.cache
def functions(file: Path) -> dict[int, str]:
    """The function of each instruction."""
    listing = run("objdump", "-d", "--no-show-raw-insn", file).decode()
    return {
        int(address, 16): name
        for name, body in re.findall(r"^\w+ <([^.>]+).*>:\n((?:.+\n)+)", listing, re.MULTILINE)
        for address in re.findall(r"^ *(\w+):", body, re.MULTILINE)
    }


def build_stock(folder: Path, name: str, *more: str | Path) -> Path:
    source = KEYED / name
    driver = build(folder / "driver.o", "-c", KEYED / "driver.c")
    compiler = "c++" if source.suffix == ".cc" else "cc"
    return build(folder / source.stem, source, driver, *more, compiler=compiler)


def build_pair(folder: Path, harden: Callable[..., Path], name: str, *more: str | Path) -> Pair:
    stock = build_stock(folder, name, *more)
    return Pair(Program(stock, folder), Program(harden(stock, ALL), folder))
