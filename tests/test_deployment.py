"""Installing and updating outputs, with the scripts of docs/deployment.md."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.processes import TIMEOUT, run
from tests.support.product import ROOT
from tests.support.programs import MODULE, build, bundled, libraries_of, loaded_copies

TRACE_TIMEOUT = 900
NOBODY = 65534
OTHER = 65533
UNPRIVILEGED = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "env"]
PRIVILEGED = "privileged.c module.c -lssl -lcrypto"
LIBCRYPTO = Path("/usr/lib/x86_64-linux-gnu/libcrypto.so.3")

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@pytest.fixture
def folder():
    """Other users may enter it, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def call(harden, folder):
    """Runs a command in the test's folder, with harden on the path."""
    (folder / "tools").mkdir()
    (folder / "tools/harden").symlink_to(harden)

    def attempt(*command, status=0, **variables):
        variables["PATH"] = f"{folder}/tools:{os.environ['PATH']}:/usr/sbin"
        result = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=TRACE_TIMEOUT,
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return attempt


@pytest.fixture
def program(folder):
    return build(folder / "stock/program", PRIVILEGED)


def script(name):
    page = (ROOT / "docs/deployment.md").read_text()
    return "sh", "-c", re.search(rf"```sh\n(# {name} .*?)```", page, re.DOTALL)[1], name


def record(output):
    return json.loads((libraries_of(output) / "harden.json").read_text())


def update(path):
    with path.open("ab") as file:
        file.write(b"a new version")


@as_root
@pytest.mark.usefixtures("protection_keys")
class TestOtherUsers:
    @pytest.mark.parametrize("privilege", ["setuid", "setgid", "capabilities"])
    def test_a_privileged_program(self, call, folder, program, privilege):
        if os.statvfs(folder).f_flag & os.ST_NOSUID:
            pytest.skip("the temporary folder is mounted nosuid")
        os.chown(program, OTHER, OTHER)
        program.chmod({"setuid": 0o4755, "setgid": 0o2755}.get(privilege, 0o755))
        if privilege == "capabilities":
            call("setcap", "cap_net_bind_service=p", program)
        said = call("harden", program, "-o", "program", status=2).stderr
        assert privilege in said and "$ORIGIN" in said and "--libs-path" in said

        for name in "bin", "lib":
            (folder / name).mkdir(mode=0o755)
        assert "warning" not in call(*script("install.sh"), program, folder).stderr
        shutil.rmtree(folder / "program.libs")
        installed = folder / "bin/program"
        assert installed.stat().st_mode == program.stat().st_mode
        stock, printed = (call(*UNPRIVILEGED, path).stdout for path in (program, installed))
        assert printed.startswith("secure 1,")
        assert printed.splitlines()[0] == stock.splitlines()[0]
        assert loaded_copies(printed) == bundled(folder / "lib/program")

    def test_an_unprivileged_run_that_may_lock_no_memory(self, call, folder, program):
        call("sh", "-c", 'umask 077; harden "$0" -o out', program)
        (folder / "stock/link").symlink_to("../out")
        printed = call("prlimit", "--memlock=0", *UNPRIVILEGED, "stock/link").stdout
        assert printed.startswith(f"secure 0, user {NOBODY}")
        assert loaded_copies(printed) == bundled(folder / "out")


class TestLibsPath:
    @pytest.mark.parametrize("path", ["relative", "/", "/opt/$LIB"])
    def test_a_bad_one_is_refused(self, call, program, path):
        said = call("harden", program, "-o", "out", "--libs-path", path, status=2).stderr
        assert f"{path}: " in said and "absolute" in said

    def test_an_output_is_checked_before_and_after_it_is_installed(self, call, folder, program):
        call("harden", program, "-o", "out", "--libs-path", f"{folder}/installed/")
        assert "is not yet at" in call("harden", "verify", "out").stderr
        call("harden", "verify", "out.libs/libssl.so.3")
        shutil.copytree(folder / "out.libs", folder / "installed")
        assert f"Options: --libs-path={folder}" in call("harden", "show", "out").stdout
        (folder / "installed/libssl.so.3").unlink()
        assert "is missing" in call("harden", "verify", "out", status=1).stdout

    def test_a_place_that_others_can_fill_gets_no_privileges(self, call, folder, program):
        program.chmod(0o4700)
        (folder / "open").mkdir()
        (folder / "open").chmod(0o1777)
        said = call("harden", program, "-o", "out", "--libs-path", folder / "open/libs").stderr
        assert f"another user could put libraries in {folder}/open" in said
        assert (folder / "out").stat().st_mode & 0o7777 == 0o700

    def test_a_privileged_program_gains_no_search_path(self, call, folder):
        program = build(folder / "stock/program", f"{PRIVILEGED} -Wl,-rpath,$ORIGIN")
        program.chmod(0o4700)
        call("harden", program, "-o", "out", "--libs-path", folder / "libs")
        assert "path: [$ORIGIN]" in run("readelf", "-d", folder / "out").decode()


class TestUpdates:
    def test_the_options_are_recorded(self, call, folder, program):
        options = "--exclude", "libz*", "--fallback=mprotect", "--exclude=libm*", "--format=text"
        call("harden", program, "-qo", "out", *options, "--report", "report.json")
        expected = ["--fallback=mprotect", "--exclude=libz*", "--exclude=libm*"]
        assert record(folder / "out")["options"] == expected

    def test_the_service_restarts_only_after_an_upgrade(self, call, program):
        refresh = *script("refresh.sh"), program, "out", "echo", "restarted"
        assert "restarted" in call(*refresh).stdout
        assert "restarted" not in call(*refresh).stdout
        update(program)
        assert "has been updated" in call("harden", "verify", "out").stderr
        assert "restarted" in call(*refresh).stdout
        assert call("harden", "verify", "out").stderr == ""

    def test_a_package_is_hardened_without_installing_it(self, call, folder):
        tree, libraries = folder / "tree", LIBCRYPTO.parent.relative_to("/")
        build(tree / libraries / "libwork.so", MODULE)
        build(tree / "usr/bin/program", "caller.c -lwork -L", tree / libraries)
        for name in LIBCRYPTO.name, "libssl.so.3":
            shutil.copy(LIBCRYPTO.with_name(name), tree / libraries)
        (tree / "DEBIAN").mkdir(mode=0o755)
        fields = "Package: program", "Version: 1", "Architecture: amd64", "Description: a test"
        (tree / "DEBIAN/control").write_text("\n".join(fields) + "\n")
        call("dpkg-deb", "-Znone", "--build", tree, "program.deb")

        call(*script("package.sh"), "/usr/bin/program", "out", "program.deb")
        update(folder / "root" / libraries / LIBCRYPTO.name)
        assert "has been updated" in call("harden", "verify", "out", status=1).stdout
        shutil.rmtree(folder / "root")
        call("harden", "verify", "out")


class TestCache:
    def traces(self, harden, program, cache):
        """Whether a run starts to trace, and what it said until then."""
        environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        said = ""
        with subprocess.Popen([harden, "show", program], env=environment, **pipes) as process:
            while "Tracing" not in said and (line := process.stderr.readline()):
                said += line.decode()
            process.terminate()
            process.wait(TIMEOUT)
        return "Tracing" in said, said

    @pytest.fixture
    def cache(self, call, folder, program):
        """A private copy of the profiles that the program needs."""
        call("harden", "show", program)
        cache = folder / "cache/harden"
        cache.mkdir(mode=0o700, parents=True)
        for profile in Path(os.environ["XDG_CACHE_HOME"]).glob("harden/*.json"):
            with profile.open("rb") as file:
                if LIBCRYPTO.name.encode() in file.read(1000):
                    shutil.copy(profile, cache)
        return cache

    def test_what_others_could_write_is_not_trusted(self, harden, program, cache):
        cache.chmod(0o777)
        assert self.traces(harden, program, cache.parent) == (False, "")
        assert cache.stat().st_mode & 0o777 == 0o700
        for profile in cache.iterdir():
            profile.chmod(0o666)
        assert self.traces(harden, program, cache.parent)[0]

    def test_old_leftovers_of_killed_runs_are_removed(self, harden, program, cache):
        (cache / ".harden-killed/traces").mkdir(parents=True)
        (cache / ".harden-stored").touch()
        profiles = set(cache.glob("*.json"))
        for path in cache.iterdir():
            os.utime(path, (0, 0))
        (cache / ".harden-active").mkdir()
        assert self.traces(harden, program, cache.parent) == (False, "")
        assert set(cache.iterdir()) == {*profiles, cache / ".harden-active"}

    def test_it_is_found_without_home(self, call, folder, program, cache):
        """As under systemd. Only the test's own processes see its list of users."""
        private = ["unshare", "--map-root-user", "--mount"]
        if subprocess.run([*private, "true"], capture_output=True).returncode != 0:
            pytest.skip("this machine allows no private mounts")
        cache.parent.rename(folder / ".cache")
        (folder / "passwd").write_text(f"root:x:0:0::{folder}:/bin/sh\n")
        steps = 'mount --bind passwd /etc/passwd && env -u HOME -u XDG_CACHE_HOME harden show "$0"'
        assert call(*private, "sh", "-c", steps, program).stderr == ""

    @as_root
    def test_that_of_another_user_is_not_used(self, harden, program, cache):
        os.chown(cache, OTHER, OTHER)
        traces, said = self.traces(harden, program, cache.parent)
        assert traces and "belongs to another user" in said
