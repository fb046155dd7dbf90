"""Builds the small programs in `tests/programs`, and reads the mappings that they print."""

import re
from pathlib import Path

from tests.support.processes import run

SOURCES = Path(__file__).resolve().parents[1] / "programs"

USES_OPENSSL = "caller.c module.c -lssl -lcrypto"
MODULE = "module.c -shared -fPIC -lssl -lcrypto"


def build(output: Path, arguments: str, *more: str | Path) -> Path:
    """`arguments` are the compiler's, with sources relative to `tests/programs`."""
    output.parent.mkdir(parents=True, exist_ok=True)
    run("cc", "-O2", *arguments.split(), *more, "-o", output, cwd=SOURCES)
    return output


def libraries_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.libs")


def bundled(output: Path) -> list[Path]:
    return sorted(libraries_of(output).glob("*.so*"))


def loaded_copies(maps: str) -> list[Path]:
    """Each loaded copy of libssl, libcrypto, libcrypt and the runtime, from /proc/PID/maps."""
    first_pages = r"^\S+ \S+ 0+ \S+ \d+ +(.*/lib(?:ssl|crypto?|harden-rt)\.so[.\d]*)$"
    return sorted(map(Path, re.findall(first_pages, maps, re.MULTILINE)))
