"""Runs `harden trace`, and reads its profiles by the names in a program's symbol table."""

import json
import subprocess
from pathlib import Path
from typing import Any

from tests.support.processes import TIMEOUT, SetupError, run


def trace(harden: Path, program: Path, folder: Path, *options: str | Path) -> "Trace":
    """Runs in `folder`, and writes `profile.json` there."""
    result = attempt(harden, program, folder, *options)
    if result.returncode != 0:
        raise SetupError(f"tracing {program} exited with {result.returncode}:\n{result.stderr}")
    return Trace(program, folder / "profile.json", json.loads(result.stdout), result.stderr)


def attempt(
    harden: Path, program: Path, folder: Path, *options: str | Path
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [harden, "trace", program, "-o", "profile.json", "--format=json", *options],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=5 * TIMEOUT,
    )


class Trace:
    def __init__(self, program: Path, path: Path, summary: dict[str, Any], said: str) -> None:
        self.path, self.summary, self.said = path, summary, said
        self.profile = json.loads(path.read_text())
        lines = map(str.split, run("nm", "-S", program).decode().splitlines())
        self._symbols = [
            (int(w[0], 16), int(w[1], 16), w[3]) for w in lines if len(w) == 4 and w[2] != "r"
        ]

    def symbol(self, place: list[int] | None) -> str | None:
        """The function or variable of the program's that holds a place."""
        if place is None or place[0] != 0:
            return None
        found = (name for start, size, name in self._symbols if 0 <= place[1] - start < size)
        return next(found, None)

    def name(self, holder: str | dict[str, Any]) -> str:
        """Such as `heap:FUNCTION`, `frame:FUNCTION`, `global:VARIABLE` or `standard-input`."""
        if isinstance(holder, str):
            return holder
        [(kind, detail)] = holder.items()
        if kind == "frame":
            return f"frame:{self.symbol(detail)}"
        if kind == "global":
            return f"global:{self.symbol([detail['file'], detail['bytes'][0]])}"
        if kind == "thread-local":
            return f"thread-local:{detail['bytes'][1] - detail['bytes'][0]}"
        if isinstance(detail, str):
            return f"{kind}:{detail}"
        file, after_call = detail["calls"][0]
        return f"{kind}:{self.symbol([file, after_call - 1])}"

    def secret_holders(self) -> set[str]:
        return {
            self.name(holder)
            for holder, held in self.profile["holders"]
            if held["copy"] or (held["derived"] and (held["kept"] or not held["sent"]))
        }

    def touches(self, name: str) -> set[tuple[str | None, ...]]:
        """For each touch of a holder, the functions that it happened in, innermost first."""
        found = (each for holder, each in self.profile["touches"] if self.name(holder) == name)
        return {tuple(map(self.symbol, touch)) for each in found for touch in each}

    def pairs(self, field: str) -> set[tuple[str | None, ...]]:
        return {tuple(map(self.symbol, pair)) for pair in self.profile[field]}
