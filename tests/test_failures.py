"""A kill, a full disk or a failing workload leaves a whole output, and no process."""

import os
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
    command += ["--secret=random", "--run", workload]
    with subprocess.Popen(command, cwd=place, start_new_session=True) as process:
        wait_until((tmp_path / "ready").exists, "the workload")
        started = descendants(process.pid)
        send(process.pid, signal.SIGKILL)
    assert set(sleepers(place)) < set(started)
    wait_until(lambda: not any(map(is_alive, started)), "the workload's processes to end")
    assert contents(place) == before
    scratch = Path((tmp_path / "launcher").read_text()).parents[1]
    assert scratch.name.startswith(".harden-")
    shutil.rmtree(scratch)


def test_a_failing_workload(command, place):
    before = contents(place)
    command += ["--secret=random", "--run", f"{SLEEPERS}; false {{}}"]
    result = subprocess.run(command, cwd=place, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 2 and "the workload failed" in result.stderr
    assert [is_alive(pid) for pid in sleepers(place)] == [False, False]
    assert contents(place) == before and len(os.listdir(place)) == 2


@pytest.mark.parametrize(
    "fault",
    ["fsync:signal=KILL:when=3", "rename:signal=KILL", "rename:error=ENOSPC"],
    ids=["kill-while-writing", "kill-between-folder-and-file", "error-between-folder-and-file"],
)
def test_a_fault_while_the_output_is_replaced(command, place, fault):
    before = contents(place)
    strace = ["strace", "--trace=fsync,rename,renameat2", f"--inject={fault}"]
    # The pipes close only when the last of harden's processes has ended.
    result = subprocess.run([*strace, *command], cwd=place, capture_output=True, timeout=TIMEOUT)
    assert result.returncode == (-signal.SIGKILL if "KILL" in fault else 2), result.stderr
    assert (b"RENAME_EXCHANGE) = 0" in result.stderr) == fault.startswith("rename")
    assert contents(place) == before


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
