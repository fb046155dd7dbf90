"""Lets Cargo reuse the checkout's build for a clone. As a script, it is the clone's Git hook."""

import filecmp
import os
import shlex
import sys
from pathlib import Path


def git_template(folder: Path, built: Path) -> Path:
    """A value for GIT_TEMPLATE_DIR."""
    hook = folder / "hooks/post-checkout"
    hook.parent.mkdir(parents=True)
    command = shlex.join([sys.executable, "-I", __file__, str(built)])
    hook.write_text(f"#!/bin/sh\nexec {command}\n")
    hook.chmod(0o755)
    return folder


def copy_times(built: Path, clone: Path) -> None:
    """Cargo goes by times, so whatever differs from the checkout stays new and is built again."""
    for path in clone.rglob("*"):
        original = built / path.relative_to(clone)
        if path.is_dir() and original.is_dir():
            is_same = set(os.listdir(path)) == set(os.listdir(original))
        else:
            is_same = original.is_file() and filecmp.cmp(path, original, shallow=False)
        if is_same:
            times = original.stat()
            os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


if __name__ == "__main__":
    copy_times(Path(sys.argv[1]), Path.cwd())
