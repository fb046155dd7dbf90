"""Debian's ccrypt, whose cipher lies inside the stripped program, protected by one command."""

import os
import random
import subprocess
from pathlib import Path

import pytest

from tests.support import product, rijndael
from tests.support.ccrypt import CCRYPT, protect
from tests.support.processes import TIMEOUT, run, wait_until_asleep

PASSWORD = b"quite another password, and longer than one block of 32"
SECOND = b"the-second-Passw0rd-7f3a"
PLAIN = random.Random(3).randbytes(300_001)

pytestmark = pytest.mark.usefixtures("protection_keys")


@pytest.fixture(scope="module")
def ccrypt(harden, tmp_path_factory):
    return protect(harden, tmp_path_factory.mktemp("ccrypt"))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "key").write_bytes(PASSWORD + b"\n")
    (tmp_path / "both").write_bytes(PASSWORD + b"\n" + SECOND + b"\n")
    (tmp_path / "second").write_bytes(SECOND + b"\n")
    return tmp_path


def stock(folder, *arguments, stdin):
    return run(CCRYPT, *arguments, stdin=stdin, cwd=folder)


def secrets_of(folder, password):
    derived = rijndael.ccrypt_key(password)
    values = {"password": password, "derived": derived, "rounds": rijndael.round_keys(derived)[32:]}
    files = {folder / f"{name}-{len(password)}": value for name, value in values.items()}
    for path, value in files.items():
        path.write_bytes(value)
    return list(files)


def scan_midway(harden, program, folder, arguments, data, secrets):
    pipe = subprocess.PIPE
    with (
        (folder / "output").open("wb") as output,
        subprocess.Popen([program, *arguments], cwd=folder, stdin=pipe, stdout=output) as process,
    ):
        process.stdin.write(data[:200_000])
        process.stdin.flush()
        wait_until_asleep(process.pid)
        found = product.scan(harden, process.pid, *secrets)
        process.communicate(data[200_000:], timeout=TIMEOUT)
    assert process.returncode == 0
    return found


@pytest.mark.parametrize(
    ("arguments", "passwords"),
    [
        (["-e", "-k", "key"], [PASSWORD]),
        (["-d", "-k", "key"], [PASSWORD]),
        (["-x", "-k", "both"], [PASSWORD, SECOND]),
    ],
)
def test_password_derived_key_and_round_keys(harden, ccrypt, folder, arguments, passwords):
    data = PLAIN if "-e" in arguments else stock(folder, "-e", "-k", "key", stdin=PLAIN)
    secrets = [path for password in passwords for path in secrets_of(folder, password)]
    before, after = (
        scan_midway(harden, program, folder, arguments, data, secrets)
        for program in (CCRYPT, ccrypt)
    )
    names = {path.name for path in secrets}
    assert {Path(row["secret"]).name for row in before.rows if not row["protected"]} == names
    assert after.exposures() == []
    assert {Path(row["secret"]).name for row in after.rows} == names
    assert after.open_keys == set()


@pytest.mark.parametrize("size", [0, 1, 31, 32, 33, 1025, len(PLAIN)])
def test_each_reads_what_the_other_wrote(ccrypt, folder, size):
    for writer, reader in [(ccrypt, CCRYPT), (CCRYPT, ccrypt)]:
        sealed = run(writer, "-e", "-k", "key", stdin=PLAIN[:size], cwd=folder)
        assert run(reader, "-d", "-k", "key", stdin=sealed, cwd=folder) == PLAIN[:size]


def test_files_in_place_and_a_change_of_key(ccrypt, folder):
    files = [folder / "tree/a", folder / "tree/deep/b"]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(PLAIN)
    run(ccrypt, "-e", "-r", "-v", "-k", "key", "tree", cwd=folder)
    run(ccrypt, "-x", "-r", "-T", "-k", "both", "tree", cwd=folder)
    assert run(CCRYPT, "-c", "-k", "second", "tree/a.cpt", cwd=folder) == PLAIN
    assert (
        run(ccrypt, "-c", "-k", "second", "tree/a.cpt", "tree/deep/b.cpt", cwd=folder) == 2 * PLAIN
    )
    run(ccrypt, "-e", "-k", "second", "-y", "tree/a.cpt", "-S", ".x", "key", cwd=folder)
    run(ccrypt, "-d", "-r", "-k", "second", "tree", cwd=folder)
    assert [file.read_bytes() for file in files] == [PLAIN, PLAIN]
    assert run(CCRYPT, "-c", "-k", "second", "key.x", cwd=folder) == PASSWORD + b"\n"


@pytest.mark.parametrize(
    "arguments",
    [
        ["-d", "-k", "second"],
        ["-d", "-m", "-k", "second"],
        ["-u", "-k", "key"],
        ["-d", "-K", PASSWORD],
        ["-d", "-E", "PASSWORD"],
        ["-d", "-k", "long"],
        ["-d", "-k", "/dev/null"],
        ["-d", "-k", "missing"],
        ["-x", "-k", "key"],
        ["--help"],
    ],
)
def test_other_options_and_failures_are_as_before(ccrypt, folder, arguments):
    sealed = stock(folder, "-e", "-k", "key", stdin=PLAIN)
    (folder / "long").write_text("0123456789" * 500)
    environment = os.environb | {b"PASSWORD": PASSWORD}
    before, after = (
        subprocess.run(
            ["ccrypt", *arguments],
            executable=program,
            input=sealed,
            cwd=folder,
            env=environment,
            capture_output=True,
            start_new_session=True,
            timeout=TIMEOUT,
        )
        for program in (CCRYPT, ccrypt)
    )
    assert (after.returncode, after.stderr) == (before.returncode, before.stderr)
    assert after.stdout == before.stdout


def test_the_password_on_standard_input(ccrypt, folder):
    sealed = run(ccrypt, "-e", "-k", "-", stdin=PASSWORD + b"\n" + PLAIN, cwd=folder)
    assert stock(folder, "-d", "-k", "key", stdin=sealed) == PLAIN
