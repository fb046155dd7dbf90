"""A kill, a full disk or a failing workload leaves a whole output, and no process."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import processes
from tests.support.processes import TIMEOUT, is_alive, run, wait_until
from tests.support.programs import USES_OPENSSL, build, libraries_of

# The first leaves the workload's session and loses its parent, as a daemon does.
SLEEPERS = "(setsid sleep 100 & echo $! > ../pids); sleep 100 & echo $! >> ../pids"
IGNORED_SIGNALS = "sed -n s/SigIgn://p /proc/self/status"
# As on NFS. Three renames then move the earlier folder aside, the new one in, and the file in.
NO_EXCHANGE = "renameat2:error=EINVAL"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """An earlier and a later version."""
    folder = tmp_path_factory.mktemp("programs")
    return [build(folder / name / "program", USES_OPENSSL, name) for name in ("-O1", "-O2")]


@pytest.fixture
def place(hardened, programs, tmp_path):
    """A folder with the output of the earlier version."""
    return Path(shutil.copytree(hardened(programs[0]).parent, tmp_path / "place"))


@pytest.fixture
def command(harden, programs):
    return [harden, programs[1], "-o", "program"]


def contents(folder):
    output = folder / "program"
    return {path.name: path.read_bytes() for path in [output, *libraries_of(output).iterdir()]}


def descendants(parent):
    return [pid for child in processes.children(parent) for pid in [child, *descendants(child)]]


def sleepers(place):
    return [int(pid) for pid in (place.parent / "pids").read_text().split()]


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["process", "group"])
def test_a_kill_during_a_workload(command, place, tmp_path, send):
    before = contents(place)
    workload = f"{SLEEPERS}; echo {{}} > ../launcher; touch ../ready; wait"
    command += ["--secret=random", "--run", workload, "--report=report.json"]
    with subprocess.Popen(command, cwd=place, start_new_session=True) as process:
        wait_until((tmp_path / "ready").exists, "the workload")
        started = descendants(process.pid)
        send(process.pid, signal.SIGKILL)
    assert set(sleepers(place)) < set(started)
    wait_until(lambda: not any(map(is_alive, started)), "the workload's processes to end")
    assert contents(place) == before and len(os.listdir(place)) == 2
    scratch = Path((tmp_path / "launcher").read_text()).parents[1]
    assert scratch.name.startswith(".harden-")
    shutil.rmtree(scratch)


def test_a_failing_workload(command, place):
    before = contents(place)
    command += [
        "--secret=random",
        "--run",
        f"{SLEEPERS}; {IGNORED_SIGNALS} > ../ignored; false {{}}",
    ]
    result = subprocess.run(command, cwd=place, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 2 and "the workload failed" in result.stderr
    assert not int((place.parent / "ignored").read_text(), 16) >> (signal.SIGXFSZ - 1) & 1
    assert [is_alive(pid) for pid in sleepers(place)] == [False, False]
    assert contents(place) == before and len(os.listdir(place)) == 2


def with_faults(command, place, *faults):
    strace = ["strace", "--trace=fsync,rename,renameat2", *(f"--inject={each}" for each in faults)]
    # The pipes close only when the last of harden's processes has ended.
    return subprocess.run(
        [*strace, *command], cwd=place, capture_output=True, text=True, timeout=TIMEOUT
    )


FAULTS = {
    "kill-while-writing": (0, "fsync:signal=KILL:when=3"),
    "kill-between-folder-and-file": (1, "rename:signal=KILL"),
    "error-between-folder-and-file": (1, "rename:error=ENOSPC"),
    "no-exchange-kill-between-folders": (1, NO_EXCHANGE, "rename:signal=KILL:when=2"),
    "no-exchange-kill-before-file": (2, NO_EXCHANGE, "rename:signal=KILL:when=3"),
    "no-exchange-error-before-file": (4, NO_EXCHANGE, "rename:error=ENOSPC:when=3"),
}


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_while_the_output_is_replaced(command, place, case):
    before = contents(place)
    fewest_renames, *faults = FAULTS[case]
    result = with_faults(command, place, *faults)
    assert result.returncode == (-signal.SIGKILL if "kill" in case else 2), result.stderr
    assert len(re.findall(r"(?m)^rename.* = 0$", result.stderr)) >= fewest_renames
    assert contents(place) == before and len(os.listdir(place)) == 2


def test_libraries_that_cannot_be_put_back_are_kept(command, place):
    manifest = (place / "program.libs/harden.json").read_bytes()
    result = with_faults(command, place, NO_EXCHANGE, "rename:error=EIO:when=2+")
    (kept,) = place.glob(".harden-*/*.old/harden.json")
    assert result.returncode == 2 and f"{kept.parents[1].name}; harden again" in result.stderr
    assert kept.read_bytes() == manifest


def test_a_run_that_overtakes_a_slow_one(harden, command, programs, place):
    """The slow one is stopped while it writes, and must not hold the lock on the folder then."""
    strace = ["strace", "--trace=fsync", "--inject=fsync:signal=STOP:when=1"]
    with subprocess.Popen([*strace, *command], cwd=place, stderr=subprocess.PIPE) as slow:
        assert any(b"stopped by SIGSTOP" in line for line in slow.stderr)
        try:
            run("flock", "--nonblock", place, "true")
            run(harden, programs[0], "-o", "program", cwd=place)
        finally:
            os.kill(*processes.children(slow.pid), signal.SIGCONT)
        slow.communicate(timeout=TIMEOUT)
    assert slow.returncode == 0 and len(os.listdir(place)) == 2
    assert str(programs[1]).encode() in contents(place)["harden.json"]
    run(harden, "verify", "program", cwd=place)


@pytest.mark.parametrize("options", [[], ["--report=small/report.json"]], ids=["output", "report"])
def test_a_full_disk(command, place, tmp_path, options):
    """The disk is a small tmpfs that only the test's own processes see."""
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private, "true"], capture_output=True).returncode != 0:
        pytest.skip("this machine allows no private mounts")
    size = sum(map(len, contents(place).values())) * (3 if options else 1.5)
    steps = f"""
        mkdir disk && mount -t tmpfs -o size={int(size)} none disk && cp -r place/. disk &&
        cd disk && mkdir small && mount -t tmpfs -o size=4096 none small || exit
        "$@" 2>&1; echo "status $?"; cp -r . ../after
    """
    said = run(*private, "sh", "-c", steps, "sh", *command, *options, cwd=tmp_path).decode()
    assert "check the free space" in said and said.endswith("status 2\n")
    assert contents(tmp_path / "after") == contents(place)
    assert not list((tmp_path / "after").rglob(".harden-*"))
