"""Runs programs as on a machine that has no protection keys."""

import shlex
from pathlib import Path

from tests.support.testbins import SOURCES, build

FALLBACK = ("--fallback", "mprotect")


def build_key_filter(folder: Path) -> Path:
    """It runs its arguments as a command for which `pkey_alloc` fails."""
    return build(folder / "no_keys", SOURCES / "runtime/no_keys.c")


def launcher(program: Path, *through: str | Path) -> Path:
    """A script beside the program, which runs it through another command."""
    script = program.with_name(f"{program.name}.{Path(through[0]).name}")
    command = shlex.join(map(str, [*through, program]))
    script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    script.chmod(0o755)
    return script
