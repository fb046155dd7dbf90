"""Builds the small programs in `tests/programs`, and reads the mappings that they print."""

import re
import shutil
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


def copy_with_libraries(output: Path, folder: Path) -> Path:
    """A copy of a hardened file, which a test may change."""
    copy = folder / output.name
    shutil.copytree(libraries_of(output), libraries_of(copy))
    return Path(shutil.copy(output, copy))


def bundled(output: Path) -> list[Path]:
    return sorted(libraries_of(output).glob("*.so*"))


def loaded_copies(maps: str) -> list[Path]:
    """Each loaded copy of the runtime and of the libraries it protects, from /proc/PID/maps."""
    names = "harden-rt|ssl|crypto?|gnutls|nettle|hogweed|gmp|tasn1"
    first_pages = rf"^\S+ \S+ 0+ \S+ \d+ +(.*/lib(?:{names})\.so[.\d]*)$"
    return sorted(map(Path, re.findall(first_pages, maps, re.MULTILINE)))
