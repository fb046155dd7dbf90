"""The C library for page groups, and `harden sdk`."""

import functools
import json
import signal
import subprocess

import pytest

from tests.support.processes import TIMEOUT, run
from tests.support.product import ROOT
from tests.support.sdk import Sdk
from tests.support.testbins import SOURCES, build

GROUPS = SOURCES / "groups"
EVERYWHERE = ["errors", "nesting", "heap", "exit_and_fork", "all_threads"]
WITH_KEYS = [
    *EVERYWHERE,
    *["reuse", "eviction_rate", "metadata", "execute_only", "births", "busy_thread", "handler"],
]
PASSED = b"passed\n"


def attempt(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)


@pytest.fixture(scope="module")
def sdk(harden, tmp_path_factory):
    """It is moved after it is written."""
    folder = tmp_path_factory.mktemp("sdk")
    run(harden, "sdk", folder / "written")
    return Sdk((folder / "written").rename(folder / "moved"))


@pytest.fixture(scope="module")
def program(sdk, tmp_path_factory):
    @functools.cache
    def built(source, *more, linking="shared"):
        output = tmp_path_factory.mktemp("groups") / source.stem
        return sdk.build(output, source, *more, linking=linking)

    return built


@pytest.mark.parametrize("case", EVERYWHERE)
def test_with_page_permissions(program, case):
    assert run(program(GROUPS / "cases.c"), "pages", case) == PASSED


@pytest.mark.usefixtures("protection_keys")
@pytest.mark.parametrize("case", WITH_KEYS)
def test_with_keys(program, case):
    assert run(program(GROUPS / "cases.c"), "keys", case) == PASSED


@pytest.mark.parametrize("back_end", ["keys", "pages"])
def test_ten_thousand_groups_follow_a_model(request, program, back_end):
    if back_end == "keys":
        request.getfixturevalue("protection_keys")
    assert run(program(GROUPS / "model.c"), back_end, "1") == PASSED


@pytest.mark.usefixtures("protection_keys")
@pytest.mark.parametrize("linking", ["archive", "static"])
def test_static_linking(program, linking):
    cases = program(GROUPS / "cases.c", linking=linking)
    assert b"libharden" not in run("readelf", "--dynamic", cases).split(b"RUNPATH")[0]
    for case in "reuse", "births", "all_threads":
        assert run(cases, "keys", case) == PASSED


@pytest.mark.usefixtures("protection_keys")
@pytest.mark.parametrize("linking", ["shared", "archive"])
def test_in_a_hardened_program(program, hardened, linking):
    stock = program(GROUPS / "cases.c", "-Wl,--no-as-needed", "-lsodium", linking=linking)
    for case in "reuse", "execute_only", "births", "all_threads", "handler":
        assert run(hardened(stock), "keys", case) == PASSED


@pytest.mark.usefixtures("protection_keys")
def test_it_says_when_it_cannot_see_threads_start(sdk, tmp_path):
    loader = build(tmp_path / "loader", GROUPS / "loader.c", f"-I{sdk.prefix}/include")
    assert run(loader, sdk.prefix / "lib/libharden.so.1") == PASSED


def test_its_gates_pass_the_audit(sdk, audit):
    result = audit(sdk.prefix / "lib/libharden.so.1")
    assert result.status == 0
    assert {(each["kind"], each["safe"]) for each in result.findings} == {("wrpkru", True)}


@pytest.mark.usefixtures("protection_keys")
@pytest.mark.parametrize(
    ("name", "work"),
    [
        ("key_store", "round trips work\n"),
        ("jit", "(4 + 3) * 5 = 35\n"),
        ("cache", "1024 MB stored and fetched\n"),
    ],
)
def test_an_example_stops_its_planted_bug(program, name, work):
    example = program(ROOT / f"examples/{name}.c")
    protected, control = attempt(example), attempt(example, "unprotected")
    assert (protected.returncode, protected.stdout) == (-signal.SIGSEGV, work)
    assert (control.returncode, control.stdout) == (0, f"{work}the bug succeeded\n")


class TestCommand:
    def test_it_replaces_its_own_output(self, harden, tmp_path):
        prefix = tmp_path / "sdk"
        assert b"PKG_CONFIG_PATH" in run(harden, "sdk", prefix)
        (prefix / "include/harden.h").write_text("old")
        result = json.loads(run(harden, "sdk", prefix, "--format=json"))
        assert "harden_group_begin" in (prefix / "include/harden.h").read_text()
        written = {str(path.relative_to(prefix)) for path in prefix.rglob("*") if path.is_file()}
        assert written == set(result["files"]) and list(tmp_path.iterdir()) == [prefix]
        page = (ROOT / "docs/commands.md").read_text()
        assert [name for name in result if f"`{name}`" not in page] == []

    @pytest.mark.parametrize("name", [".", "lib/mine", "missing/sdk"])
    def test_it_refuses_and_changes_nothing(self, harden, tmp_path, name):
        (tmp_path / "lib").mkdir()
        (tmp_path / "lib/mine").write_text("mine")
        result = attempt(harden, "sdk", tmp_path / name)
        assert result.returncode == 2 and str(tmp_path / name) in result.stderr
        assert sorted(path.name for path in tmp_path.rglob("*")) == ["lib", "mine"]
