"""`harden verify --run` finds the writes that repeat a block, and none of them in masked code."""

import functools
import json
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import TIMEOUT, run
from tests.support.product import ROOT
from tests.support.testbins import SOURCES, build

OPENSSL = Path("/usr/bin/openssl")
KEYS = {name: random.Random(name).randbytes(16) for name in ("traced", "key")}
PLACES = ["stack", "heap", "global"]
CURVES = ["prime256v1", "secp384r1"]
CHOICES = {
    "by_table": "global",
    "by_setcc": "heap",
    "by_cmov": "heap",
    "by_borrow": "heap",
    "by_vector_mask": "heap",
    "by_branch": "global",
    "by_spill": "stack",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("leaks")
    for name, key in KEYS.items():
        (folder / name).write_bytes(key)
    for curve in CURVES:
        run(OPENSSL, "ecparam", "-genkey", "-noout", "-name", curve, "-out", folder / curve)
    build(folder / "ladder", SOURCES / "masking/ladder.c")
    build(folder / "choices", SOURCES / "leaks/choices.c")
    build(folder / "signer", SOURCES / "leaks/signer.c", "-lcrypto")
    return folder


@pytest.fixture(scope="module")
def call(harden, folder):
    def call(*arguments):
        return subprocess.run(
            [harden, "-q", *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=10 * TIMEOUT,
        )

    return call


@pytest.fixture(scope="module")
def check(call):
    """The `leaks` of a program under some arguments, each a workload of its own."""

    def check(program, *workloads, options=("--secret=file:key",)):
        runs = (f"--run={{}} {workload}" for workload in workloads)
        result = call("verify", program, "--format=json", *options, *runs)
        assert result.returncode in (0, 1), result.stderr
        report = json.loads(result.stdout)
        assert report["clean"] == (result.returncode == 0) == (not report["leaks"]["writes"])
        return report["leaks"]

    return check


@pytest.fixture(scope="module")
def protect(call, folder):
    """Traces the small programs with another key than they are checked with."""
    workloads = {"ladder": PLACES, "choices": [""]}

    @functools.cache
    def protect(program, *options):
        runs = [f"--run={{}} traced {rest}" for rest in workloads.get(program, [])]
        secrets = ["--secret=file:traced"] if runs else []
        output = folder / f"{Path(program).name}.hardened{''.join(options)}"
        result = call(program, "-o", output, *options, *secrets, *runs)
        assert result.returncode == 0, result.stderr
        return output

    return protect


@pytest.fixture(scope="module")
def profile(call, folder):
    result = call("trace", "choices", "-o", "profile", "--secret=file:key", "--run={} key")
    assert result.returncode == 0, result.stderr
    return folder / "profile"


def repeats(leaks, function, memory):
    return sum(
        writes["repeats"]
        for writes in leaks["writes"]
        if (writes["near"] or "").split("+")[0] == function and writes["memory"] == memory
    )


def signing(curve):
    return f"dgst -sha256 -sign {curve} traced"


class TestStock:
    @pytest.mark.parametrize("place", PLACES)
    def test_a_swap_and_a_stored_key_bit_leak(self, check, place):
        leaks = check("ladder", f"key {place}")
        zero_bits = 32 - int.from_bytes(KEYS["key"][:4]).bit_count()
        assert repeats(leaks, "swap", place) >= 4 * zero_bits
        assert repeats(leaks, "climb", place) >= 30

    def test_chosen_values_leak(self, check):
        leaks = check("choices", "key")
        found = {name: repeats(leaks, name, memory) for name, memory in CHOICES.items()}
        assert min(found.values()) >= 120, found

    def test_fresh_values_wipes_and_output_do_not(self, check):
        leaks = check("choices", "key harmless")
        assert leaks["writes"] == [] and leaks["secret_writes"] >= 200

    def test_a_public_variable_does_not(self, check):
        leaks = check("choices", "key", options=["--secret=file:key", "--public=symbol:picked"])
        assert repeats(leaks, "by_table", "global") == 0 < repeats(leaks, "by_branch", "global")

    @pytest.mark.parametrize("curve", CURVES)
    def test_ecdsa_leaks_with_no_option(self, check, curve):
        for leaks in (
            check("signer", curve, options=[]),
            check(OPENSSL, signing(curve), options=[]),
        ):
            assert {"key files", "random"} <= set(leaks["secrets"])
            in_library = (w["repeats"] for w in leaks["writes"] if "libcrypto" in w["file"])
            assert sum(in_library) > 100

    def test_the_text_names_the_function_and_the_manual_each_field(self, call, check):
        result = call("verify", "choices", "--secret=file:key", "--run={} key")
        assert result.returncode == 1
        assert "by_cmov" in result.stdout and "Leaks: " in result.stdout
        leaks, page = check("choices", "key"), (ROOT / "docs/leaks.md").read_text()
        assert [name for name in [*leaks, *leaks["writes"][0]] if f"`{name}`" not in page] == []

    @pytest.mark.parametrize(
        ("options", "cause"),
        [
            (["--run={} key"], "nothing was checked"),
            (["--run={} key", "--secret=file:traced"], "was never read"),
            (["--run={} absent", "--secret=file:key"], "the workload failed"),
            (["--secret=file:key"], "add --run"),
        ],
    )
    def test_no_secret_is_no_clean_result(self, call, options, cause):
        result = call("verify", "choices", *options)
        assert (result.returncode, result.stdout) == (2, "") and cause in result.stderr


@pytest.mark.usefixtures("protection_keys")
class TestHardened:
    def test_keys_alone_stop_no_leak(self, check, protect):
        leaks = check(protect("ladder"), "key heap")
        swaps = [writes for writes in leaks["writes"] if writes["near"].startswith("swap")]
        assert swaps and {writes["share"] for writes in swaps} == {"keyed"}

    def test_the_ladder_is_clean_when_masked(self, check, protect):
        leaks = check(protect("ladder", "--mask"), *(f"key {place}" for place in PLACES))
        assert leaks["writes"] == [] and leaks["secret_writes"] > 3 * 32 * 8

    @pytest.mark.parametrize("how", ["", "threaded"])
    def test_chosen_values_are_clean_when_masked(self, check, protect, how):
        leaks = check(protect("choices", "--mask"), f"key {how}")
        assert leaks["writes"] == [] and leaks["secret_writes"] > 5 * 128

    def test_masked_code_leaks_in_memory_that_no_trace_saw(self, call, check):
        options = ["--mask", "--secret=file:traced", "--run={} traced harmless"]
        assert call("choices", "-o", "partly", *options).returncode == 0
        leaks = check("partly", "key")
        assert repeats(leaks, "by_table", "global") >= 120
        in_table = [writes for writes in leaks["writes"] if writes["near"].startswith("by_table")]
        assert all(writes["original"] not in (None, writes["vaddr"]) for writes in in_table)

    def test_ecdsa_in_a_program_is_clean_when_masked(self, check, protect):
        leaks = check(protect("signer", "--mask"), *CURVES, options=[])
        assert leaks["writes"] == [] and leaks["secret_writes"] > 100_000

    def test_ecdsa_in_openssl_is_clean_when_masked(self, check, protect):
        leaks = check(protect(OPENSSL, "--mask"), *map(signing, CURVES), options=[])
        assert leaks["writes"] == [] and leaks["secret_writes"] > 100_000

    @pytest.mark.parametrize("options", [[], ["--mask"]])
    def test_a_variable_is_found_where_it_moved(self, check, protect, options):
        program = protect("ladder", *options)
        leaks = check(program, "key global", options=["--secret=symbol:global_key"])
        assert leaks["secret_writes"] > 32 * 8 and bool(leaks["writes"]) != bool(options)

    def test_an_output_needs_its_source(self, call, folder):
        shutil.copy(folder / "choices", folder / "lost")
        assert call("lost", "-o", "orphan", "--secret=file:key", "--run={} key").returncode == 0
        (folder / "lost").unlink()
        result = call("verify", "orphan", "--secret=file:key", "--run={} key")
        assert result.returncode == 2 and "is gone or has changed" in result.stderr


class TestPlan:
    @staticmethod
    def plan(call, *options):
        result = call("show", "choices", "--format=json", *options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def test_only_masking_protects_chosen_values(self, call, profile):
        def kinds(*options):
            secrets = self.plan(call, "--profile", profile, *options)["program"]["secrets"]
            return [secret["memory"] for secret in secrets if secret["protected"]]

        assert kinds() == ["heap"]
        masked = kinds("--mask")
        assert masked.count("heap") == 5 and {"frame", "global"} <= set(masked)

    def test_functions_that_only_masking_opens_get_a_warning(self, call):
        def warns(*options):
            workload = ["--secret=file:key", "--run={} key heap"]
            result = call("show", "ladder", "--format=json", *workload, *options)
            warnings = json.loads(result.stdout)["warnings"]
            return any("more functions run" in warning["text"] for warning in warnings)

        assert warns("--mask") and not warns()

    def test_output_stays_ordinary(self, call, folder):
        build(folder / "holders", SOURCES / "own/holders.c")
        (folder / "text").write_text("0123456789abcdefghijklmnopqrstuv")
        (folder / "requests").write_text("mac one\nmac two\n")

        def objects(*options):
            workload = ["--secret=file:text", "--run={} heap text < requests"]
            result = call("show", "holders", "--format=json", *workload, *options)
            secrets = json.loads(result.stdout)["program"]["secrets"]
            return [secret["places"] for secret in secrets if secret["memory"] == "heap"]

        assert objects("--mask") == objects() != []

    def test_an_earlier_profile_loads_and_gets_a_warning(self, call, profile, folder):
        earlier = json.loads(profile.read_text())
        del earlier["handlers"]
        for _, held in earlier["holders"]:
            del held["dependent"], held["dependent_sent"], held["dependent_kept"]
        (folder / "earlier").write_text(json.dumps(earlier))

        def warns(*options):
            return any("trace again" in w["text"] for w in self.plan(call, *options)["warnings"])

        assert warns("--profile=earlier", "--mask")
        assert not warns("--profile=earlier") and not warns("--profile=profile", "--mask")
