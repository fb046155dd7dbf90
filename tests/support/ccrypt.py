"""Hardens Debian's ccrypt as the guide does."""

from pathlib import Path

from tests.support.processes import run

CCRYPT = Path("/usr/bin/ccrypt")


def protect(harden: Path, folder: Path) -> Path:
    (folder / "key").write_text("a throw-away password\n")
    (folder / "plain").write_text("Some text to encrypt.\n" * 200)
    workloads = ["--run={} -e -k key < plain > sealed", "--run={} -d -k key < sealed"]
    run(harden, CCRYPT, "-o", "ccrypt", "--secret=file:key", *workloads, cwd=folder)
    return folder / "ccrypt"
