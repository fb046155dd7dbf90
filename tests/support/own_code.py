"""Hardens a test program whose own code holds a key."""

import random
import string
from pathlib import Path

from tests.support.processes import run


def key_text(seed: int) -> str:
    return "".join(random.Random(seed).sample(string.ascii_letters + string.digits, 32))


TRACED_KEY, KEY = key_text(1), key_text(2)


def protect(harden: Path, stock: Path, *options: str | Path) -> Path:
    """Traces in the program's folder, where `traced` is the key."""
    (stock.parent / "traced").write_text(TRACED_KEY)
    output = stock.with_suffix(".protected")
    command: list[str | Path] = [harden, stock, "-o", output, "--secret", "file:traced", *options]
    run("env", f"HOLDER_KEY={TRACED_KEY}", *command, cwd=stock.parent)
    return output
