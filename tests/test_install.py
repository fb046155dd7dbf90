"""`pip install` gives a command that works away from the checkout."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import clients, clone, keyless, processes, programs
from tests.support.nginx import NGINX, Nginx
from tests.support.product import ROOT
from tests.support.sdk import Sdk

BUILD_TIMEOUT = 1500
NOTICES = "THIRD-PARTY-NOTICES.txt"


def succeed(*command, **options):
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=BUILD_TIMEOUT, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def building(tmp_path):
    """An environment in which Cargo starts from a copy of what is built."""
    target = tmp_path / "target"
    built = ROOT / "target/release"

    def test_programs(folder, names):
        return [name for name in names if Path(folder).name == "deps" and "." not in name]

    for name in (".fingerprint", "build", "deps", "dynamorio"):
        if (built / name).exists():
            copy = target / "release" / name
            shutil.copytree(built / name, copy, symlinks=True, ignore=test_programs)
    yield {**os.environ, "CARGO_TARGET_DIR": str(target)}
    shutil.rmtree(target, ignore_errors=True)


def install(source, folder, environment=None):
    succeed(sys.executable, "-m", "venv", folder)
    succeed(folder / "bin/pip", "install", "--no-cache-dir", source, env=environment)
    return folder / "bin/harden"


def check_works_alone(command, folder, authority):
    assert os.fsencode(ROOT / "target") not in (content := command.read_bytes())
    assert not any(os.fsencode(crate.parent) in content for crate in ROOT.glob("*/Cargo.toml"))
    # With no PATH there is no compiler. Profiles are shared if the embedded tools are the same.
    bare = {"PATH": "", "XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"]}
    succeed(command, NGINX, "-o", "nginx.protected", cwd=folder, env=bare)
    succeed(command, NGINX, "-o", "nginx.fallback", *keyless.FALLBACK, cwd=folder, env=bare)
    succeed(command, "sdk", "sdk", cwd=folder, env=bare)
    shutil.rmtree(command.parents[1])

    output = folder / "nginx.protected"
    server = f"server {{ listen @front ssl; {authority.identity('ecdsa').directives()} }}"
    with Nginx(output, folder / "prefix", server) as nginx:
        assert clients.curl(nginx.port, authority.certificate) == b"hello\n"
        maps = processes.proc_file(nginx.workers[0], "maps")
    assert programs.loaded_copies(maps) == programs.bundled(output)
    assert str(ROOT / "target") not in maps

    without_keys = keyless.launcher(folder / "nginx.fallback", keyless.build_key_filter(folder))
    with Nginx(without_keys, folder / "prefix", server) as nginx:
        assert clients.curl(nginx.port, authority.certificate) == b"hello\n"

    example = Sdk(folder / "sdk").build(folder / "key_store", ROOT / "examples/key_store.c")
    result = subprocess.run(example, cwd=folder, capture_output=True, timeout=processes.TIMEOUT)
    # Its planted bug is stopped.
    assert (result.returncode, result.stdout) == (-signal.SIGSEGV, b"round trips work\n")


@pytest.mark.usefixtures("harden", "protection_keys")
def test_a_wheel(tmp_path, building, authority):
    maturin = Path(sys.executable).with_name("maturin")
    succeed(maturin, "build", "--release", "--out", tmp_path, cwd=ROOT, env=building)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"LICENSE", NOTICES} <= {Path(name).name for name in archive.namelist()}
    check_works_alone(install(wheel, tmp_path / "venv"), tmp_path, authority)


@pytest.mark.usefixtures("harden", "protection_keys")
def test_a_git_url(tmp_path, building, authority):
    building["GIT_TEMPLATE_DIR"] = str(clone.git_template(tmp_path / "template", ROOT))
    command = install(f"git+{ROOT.as_uri()}", tmp_path / "venv", building)
    (origin,) = tmp_path.glob("venv/lib/*/site-packages/harden-*/direct_url.json")
    assert json.loads(origin.read_text())["vcs_info"]["vcs"] == "git"
    check_works_alone(command, tmp_path, authority)


def test_the_notices_cover_what_is_linked_in(tmp_path):
    succeed(sys.executable, ROOT / "build-support/notices.py", tmp_path / NOTICES)
    assert (ROOT / NOTICES).read_text() == (tmp_path / NOTICES).read_text(), "run `make notices`"
