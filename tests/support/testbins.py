"""Builds the programs in `testbins/`, and runs their stock and hardened forms side by side."""

import os
import random
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import TIMEOUT, run
from tests.support.product import ROOT

SOURCES = ROOT / "testbins"
KEY = bytes(random.Random(1).sample(range(1, 255), 32))


def build(output: Path, *arguments: str | Path, compiler: str = "cc") -> Path:
    run(compiler, f"@{SOURCES}/compile_flags.txt", "-Werror", *arguments, "-o", output)
    return output


def build_library(output: Path, *arguments: str | Path) -> Path:
    return build(output, "-shared", "-fPIC", f"-Wl,-soname,{output.name}", *arguments)


@dataclass(frozen=True)
class Outcome:
    status: int
    facts: dict[str, int]
    errors: str


@dataclass(frozen=True)
class Program:
    path: Path
    folder: Path

    def run(self, case: str, *, under: tuple[str, ...] = (), **environment: str) -> Outcome:
        """`under` is options for prlimit."""
        result = subprocess.run(
            ["prlimit", "--core=0", *under, "env"]
            + [f"{name}={value}" for name, value in environment.items()]
            + [os.fspath(self.path), case],
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        pairs = (line.split("=") for line in result.stdout.splitlines())
        facts = {name: int(value) for name, value in pairs}
        return Outcome(result.returncode, facts, result.stderr)

    def facts(
        self, case: str, *, under: tuple[str, ...] = (), **environment: str
    ) -> dict[str, int]:
        outcome = self.run(case, under=under, **environment)
        assert (outcome.status, outcome.errors) == (0, ""), self.path
        return outcome.facts


@dataclass(frozen=True)
class Pair:
    stock: Program
    hardened: Program

    def facts(self, case: str, **environment: str) -> tuple[dict[str, int], dict[str, int]]:
        return (
            self.stock.facts(case, under=(), **environment),
            self.hardened.facts(case, under=(), **environment),
        )


class Toy:
    """One build of the toy library, with its model, its driver and a key."""

    def __init__(
        self,
        folder: Path,
        harden: Callable[..., Path],
        *flags: str,
        settings: str = "",
        options: tuple[str, ...] = (),
    ) -> None:
        self.folder = folder
        self._harden = harden
        self._options = options
        self.library = build_library(folder / "libtoy.so", SOURCES / "toy/toy.c", *flags)
        build(folder / "driver", SOURCES / "toy/driver.c", self.library)
        self._probe = build(folder / "probe.o", "-c", SOURCES / "runtime/probe.c")
        self.model = folder / "toy.toml"
        self.model.write_text(settings + (SOURCES / "toy/toy.toml").read_text())
        (folder / "key").write_bytes(KEY)
        (folder / "key.inverted").write_bytes(bytes(byte ^ 0xFF for byte in KEY))

    def pair(self, name: str, *flags: str) -> Pair:
        source = SOURCES / "runtime" / name
        inputs = (source, self._probe, self.library)
        flags += (f"-Wl,-rpath,{self.folder}",)
        compiler = "c++" if source.suffix == ".cc" else "cc"
        stock = build(self.folder / source.stem, *inputs, *flags, compiler=compiler)
        hardened = self._harden(stock, "--model", self.model, *self._options)
        return Pair(Program(stock, self.folder), Program(hardened, self.folder))


def copy_output(program: Program, folder: Path) -> Program:
    """A copy of a hardened program and its libraries, which a test may change."""
    shutil.copytree(program.path.parent, folder, dirs_exist_ok=True)
    return Program(folder / program.path.name, program.folder)
