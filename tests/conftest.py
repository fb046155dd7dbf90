"""Fixtures for all end-to-end tests.

HARDEN names the command under test. HARDEN_TEST_CACHE names a folder that keeps traced profiles
from one run to the next; without it, each run starts with an empty cache.

`make test` runs several files at once, so a test may use no fixed port or path.
"""

import contextlib
import fcntl
import functools
import os
import subprocess
from pathlib import Path

import pytest

from tests.support import product
from tests.support.audit import Auditor
from tests.support.holder import Holder
from tests.support.keys import Authority
from tests.support.nginx import NGINX
from tests.support.testbins import Toy

HARDENING_TIMEOUT = 900


@pytest.fixture(scope="session")
def tmp_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiles", numbered=False)
    (folder / "harden").mkdir(mode=0o700)
    return folder


@pytest.fixture(scope="session")
def harden(tmp_cache):
    """The path of the command, with its cache kept away from the user's."""
    cache = os.environ.get("HARDEN_TEST_CACHE") or tmp_cache
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(Path(cache).absolute()))
        yield product.find_harden()


@pytest.fixture(scope="session")
def hardened(harden, tmp_path_factory):
    """`hardened(path, *options)` gives the hardened file. It is shared: change only a copy."""

    @functools.cache
    def attempt(path, *options):
        output = tmp_path_factory.mktemp("hardened") / path.name
        command = [harden, path, "-o", output, *options]
        result = subprocess.run(command, capture_output=True, text=True, timeout=HARDENING_TIMEOUT)
        return output, result

    def output_of(path, *options):
        output, result = attempt(Path(path), *options)
        if result.returncode != 0:
            pytest.fail(f"hardening {path} exited with {result.returncode}:\n{result.stderr}")
        return output

    return output_of


@pytest.fixture
def audit(harden, tmp_path):
    """`audit(*arguments)` runs `harden audit` in the test's folder, and gives its JSON report."""
    return Auditor(harden, tmp_path)


@pytest.fixture(scope="module")
def toy(hardened, tmp_path_factory):
    """The toy library as it is. A file that needs another build has a `toy` of its own."""
    return Toy(tmp_path_factory.mktemp("toy"), hardened)


@pytest.fixture(scope="module")
def holder(tmp_path_factory):
    return Holder(tmp_path_factory.mktemp("holder"))


@pytest.fixture(scope="session")
def protection_keys():
    if not product.has_protection_keys():
        pytest.skip("pkey_alloc fails: this processor or kernel has no protection keys")


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="session")
def adopt_profiles(harden, tmp_cache):
    """For a worker of pytest-xdist: a function that takes the profiles that the others traced.

    Workers share no cache, since one could then replace a profile that another's outputs came from.
    """
    common = tmp_cache.parents[1]

    def adopt():
        for profile in common.glob(f"*/{tmp_cache.name}/harden/*.json"):
            with contextlib.suppress(FileExistsError):
                os.link(profile, tmp_cache / "harden" / profile.name)

    # Every worker soon needs OpenSSL's, whose trace is the longest and keeps all cores busy.
    with (common / "tracing.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        adopt()
        subprocess.run([harden, "show", NGINX], capture_output=True, timeout=HARDENING_TIMEOUT)
    return adopt


@pytest.fixture(scope="module", autouse=True)
def profiles_of_other_workers(request):
    if "PYTEST_XDIST_WORKER" in os.environ:
        request.getfixturevalue("adopt_profiles")()
