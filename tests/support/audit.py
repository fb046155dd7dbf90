"""Calls `harden audit`, and builds small programs for it from assembly."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.processes import run

# A whole system, from a cold disk.
TIMEOUT = 600

WRPKRU = b"\x0f\x01\xef"


@dataclass(frozen=True)
class Audit:
    status: int
    files: list[dict[str, Any]]
    stderr: str

    @property
    def findings(self) -> list[dict[str, Any]]:
        return [finding for file in self.files for finding in file["findings"]]

    @property
    def statuses(self) -> dict[str, str]:
        return {file["path"]: file["status"] for file in self.files}


@dataclass(frozen=True)
class Auditor:
    harden: Path
    folder: Path

    def run(self, *arguments: str | Path, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        command = [self.harden, "audit", *arguments]
        return subprocess.run(
            command, cwd=self.folder, input=stdin, capture_output=True, timeout=TIMEOUT
        )

    def __call__(self, *arguments: str | Path, stdin: bytes = b"") -> Audit:
        result = self.run("--format=json", *arguments, stdin=stdin)
        report = json.loads(result.stdout)
        assert report["schema"] == 1
        return Audit(result.returncode, report["files"], result.stderr.decode())


def function(name: str, body: str) -> str:
    """Assembly for a function with a symbol and an unwind entry."""
    return (
        f'.text; .type "{name}", @function\n"{name}":\n'
        f'.cfi_startproc; {body}; ret; .cfi_endproc; .size "{name}", . - "{name}"\n'
    )


def assemble(output: Path, source: str, *options: str) -> Path:
    """A static program, unless `options` say otherwise."""
    output.parent.mkdir(parents=True, exist_ok=True)
    start = f".intel_syntax noprefix; .globl _start\n{function('_start', 'ud2')}"
    objects = output.with_name("assembled.o")
    run("as", "--noexecstack", "-o", objects, stdin=f"{start}{source}\n".encode())
    run("ld", objects, "--eh-frame-hdr", "-o", output, *options)
    objects.unlink()
    return output


def with_sequence(output: Path) -> Path:
    return assemble(output, function("open_keys", "wrpkru"))
