"""Builds programs on the C library, as its users do."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import run
from tests.support.testbins import build

LINKINGS = {
    "shared": ((), ()),
    "archive": (("-Wl,-Bstatic",), ("-Wl,-Bdynamic",)),
    "static": (("-static",), ()),
}


@dataclass(frozen=True)
class Sdk:
    prefix: Path

    def build(self, output: Path, *sources: str | Path, linking: str = "shared") -> Path:
        query = ["--cflags", "--libs", *([] if linking == "shared" else ["--static"]), "harden"]
        flags = run("env", f"PKG_CONFIG_PATH={self.prefix}/lib/pkgconfig", "pkg-config", *query)
        before, after = LINKINGS[linking]
        library = *before, *shlex.split(flags.decode()), *after
        return build(output, *sources, *library, f"-Wl,-rpath,{self.prefix}/lib")
