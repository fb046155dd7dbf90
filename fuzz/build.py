"""Builds libFuzzer and the instrumented targets."""

import json
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from tests.support.product import ROOT

FOLDER = ROOT / "target/fuzz"


def libfuzzer() -> Path:
    """One object file, so that the linker takes its `main` and all of its hooks."""
    command = ["cargo", "metadata", "--format-version=1", "--locked"]
    packages = json.loads(subprocess.check_output(command, cwd=ROOT))["packages"]
    (crate,) = (package for package in packages if package["name"] == "libfuzzer-sys")
    output = FOLDER / f"libfuzzer-{crate['version']}.o"
    if not output.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        sources = sorted(Path(crate["manifest_path"]).parent.glob("libfuzzer/*.cpp"))
        # The interceptors are for programs that clang links with its own runtime.
        wanted = [path for path in sources if path.stem != "FuzzerInterceptors"]
        flags = ["-std=c++17", "-O2", "-fPIC", "-w", "-r"]
        subprocess.run(["c++", *flags, *wanted, "-o", output], check=True)
    return output


def build(targets: Iterable[str]) -> None:
    # With `harden` among the packages, each dependency has the features of the release build.
    command = ["cargo", "build", "--release", "--locked", "-p", "harden", "-p", "harden-fuzz"]
    command += ["--features=harden-fuzz/targets", *(f"--bin=fuzz-{name}" for name in targets)]
    wrapper = ROOT / "fuzz/instrument.sh"
    settings = {"RUSTC_WORKSPACE_WRAPPER": str(wrapper), "LIBFUZZER": str(libfuzzer())}
    subprocess.run(command, cwd=ROOT, env={**os.environ, **settings}, check=True)
