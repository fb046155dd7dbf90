"""The programs and libraries of this machine."""

import os
from collections.abc import Iterator
from pathlib import Path

FOLDERS = [Path("/usr", name) for name in ("bin", "sbin", "lib", "lib64", "libexec")]


def elf_files() -> Iterator[Path]:
    for top in FOLDERS:
        for folder, _, names in os.walk(top):
            for path in (Path(folder, name) for name in sorted(names)):
                if not path.is_symlink() and path.is_file() and os.access(path, os.R_OK):
                    with path.open("rb", buffering=0) as file:
                        if file.read(4) == b"\x7fELF":
                            yield path
