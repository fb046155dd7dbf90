"""Calls the `harden` command."""

import ctypes
import hashlib
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.processes import TIMEOUT, SetupError

ROOT = Path(__file__).resolve().parents[2]


def find_harden() -> Path:
    path = Path(os.environ.get("HARDEN") or ROOT / "target/release/harden").absolute()
    if not path.is_file():
        raise SetupError(f"{path}: not found; run `cargo build --release`, or set HARDEN")
    return path


def cached_profile(library: Path) -> Path:
    """The newest profile of a library file in the command's cache."""
    digest = hashlib.sha256(library.read_bytes()).hexdigest().encode()
    cached = Path(os.environ["XDG_CACHE_HOME"]).glob("harden/*.json")
    return max((path for path in cached if digest in path.read_bytes()), key=os.path.getmtime)


def has_protection_keys() -> bool:
    libc = ctypes.CDLL(None)
    disable_access = 1
    key: int = libc.pkey_alloc(0, disable_access)
    if key >= 0:
        libc.pkey_free(key)
    return key >= 0


@dataclass(frozen=True)
class Scan:
    """The result of `harden scan`."""

    exposed: int
    protected: int
    rows: list[dict[str, Any]]
    open_keys: set[int]

    def forms(self, *, protected: bool) -> set[str]:
        return {row["form"] for row in self.rows if row["protected"] == protected}

    def exposures(self) -> list[str]:
        """A line for each exposed row, for a failure's message."""
        return [
            f"{row['form']} in {row['place']}: {row['locations'][:3]}"
            for row in self.rows
            if not row["protected"]
        ]


def scan(harden: Path, pid: int, *secrets: Path, options: tuple[str, ...] = ()) -> Scan:
    command = [str(harden), "scan", "--pid", str(pid), "--format", "json", *options]
    command += [f"--secret=file:{secret}" for secret in secrets]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    if result.returncode not in (0, 1):
        raise SetupError(f"the scan failed: {result.stderr}")
    report = json.loads(result.stdout)
    if result.returncode != (report["exposed"] > 0):
        raise SetupError(f"the scan exited with {result.returncode} after printing {result.stdout}")
    open_keys = {key for thread in report["threads"] for key in thread["open_keys"]}
    return Scan(report["exposed"], report["protected"], report["rows"], open_keys)
