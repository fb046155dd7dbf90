"""minizip and miniunzip, and how their zlib is sandboxed."""

import random
import shlex
import zipfile
from pathlib import Path

MINIZIP, MINIUNZIP = Path("/usr/bin/minizip"), Path("/usr/bin/miniunzip")


def sample(size: int) -> bytes:
    """Text that compresses to about half."""
    generator = random.Random(size)
    words = [generator.randbytes(generator.randint(1, 5)).hex().encode() for _ in range(5000)]
    block = b" ".join(generator.choices(words, k=min(size, 1 << 20) // 3))
    return (block * (size // len(block) + 1))[:size]


def workloads(folder: Path) -> dict[Path, tuple[str, ...]]:
    """The options for each of the two."""
    folder.mkdir(exist_ok=True)
    (folder / "small").write_bytes(sample(40_000))
    with zipfile.ZipFile(folder / "given.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("taken", sample(40_000))
    commands = {MINIZIP: "{} -o made.zip small", MINIUNZIP: "{} -o given.zip"}
    return {
        program: ("--sandbox=libz.so.1", f"--run=cd {shlex.quote(str(folder))} && {command}")
        for program, command in commands.items()
    }
