"""Fixtures for all end-to-end tests.

HARDEN names the command under test. HARDEN_TEST_CACHE names a folder that keeps traced profiles
from one run to the next; without it, each run starts with an empty cache.
"""

import functools
import os
import subprocess
from pathlib import Path

import pytest

from tests.support import product
from tests.support.audit import Auditor
from tests.support.keys import Authority

HARDENING_TIMEOUT = 900


@pytest.fixture(scope="session")
def harden(tmp_path_factory):
    """The path of the command, with its cache kept away from the user's."""
    cache = os.environ.get("HARDEN_TEST_CACHE") or tmp_path_factory.mktemp("cache")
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


@pytest.fixture(scope="session")
def protection_keys():
    if not product.has_protection_keys():
        pytest.skip("pkey_alloc fails: this processor or kernel has no protection keys")


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))
