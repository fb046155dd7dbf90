"""The runtime reads and writes masked memory for masked code, for other code and for the kernel."""

import re
import signal
from pathlib import Path

import pytest

from tests.support.processes import run
from tests.support.product import ROOT
from tests.support.testbins import SOURCES, Toy, build

HELPERS = ("helpers.S", "runs.S", "copies.S", "strings.S", "locks.c", "stand_ins.c")
HELPERS += ("../kernel_call.S",)
EMULATION = ("foreign.c", "decode.c", "sizes.c", "step.c", "plain.c")
EMULATION += ("emulate_general.c", "emulate_vector.c", "emulate_string.c")

pytestmark = pytest.mark.skipif(
    not {"avx2", "bmi2", "aes"} <= set(Path("/proc/cpuinfo").read_text().split()),
    reason="masking needs AVX2, BMI2 and AES-NI",
)
each_caller = pytest.mark.parametrize("caller", ["library", "callback"])


def build_bare(folder, name, parts):
    """A program with some files of the runtime in it, and nothing hardened."""
    sources = [SOURCES / "mask" / name, SOURCES / "mask/bare.c"]
    sources += [ROOT / "runtime/mask" / part for part in parts]
    return build(folder / "bare", "-DMASKED", *sources)


@pytest.fixture(scope="module")
def helpers(tmp_path_factory):
    return build_bare(tmp_path_factory.mktemp("helpers"), "helpers.c", HELPERS)


@pytest.mark.parametrize("mode", [("aes", "alone"), ("other", "shared")], ids="-".join)
@pytest.mark.parametrize("case", ["values", "repeats", "strings"])
def test_helpers_match_a_plain_model_and_renew_each_word(helpers, case, mode):
    run(helpers, case, *mode)


def test_helpers_are_atomic_among_threads_and_across_forks(helpers):
    run(helpers, "threads", "aes", "shared")


def test_every_opcode_of_other_code_gets_the_right_bytes_or_is_refused(tmp_path):
    lines = run(build_bare(tmp_path, "sweep.c", HELPERS + EMULATION)).decode().splitlines()
    assert [line for line in lines if line.startswith("wrong")] == []
    counts = dict(line.split() for line in lines[-2:])
    assert int(counts["emulated"]) > 5000
    assert int(counts["stepped"]) > 5000


@pytest.fixture(scope="module")
def uses(hardened, protection_keys, tmp_path_factory):
    source = SOURCES / "mask/uses.c"
    folder = tmp_path_factory.mktemp("uses")
    toy = Toy(folder, lambda *words: hardened(*words, "--mask"), "-DIN_LIBRARY", str(source))
    return toy.pair("../mask/uses_main.c", str(source))


def compare(uses, caller, **environment):
    stock, hardened = uses.facts(caller, **environment)
    assert (stock.pop("masked"), hardened.pop("masked")) == (0, 1)
    return stock, hardened


@each_caller
@pytest.mark.parametrize("use", ["kernel", "streams", "library", "instructions"])
def test_the_c_library_and_the_kernel_get_the_right_bytes(uses, caller, use):
    stock, hardened = compare(uses, caller, USE=use)
    assert stock
    assert hardened == stock


@each_caller
def test_threads_share_words_and_locks(uses, caller):
    stock, hardened = compare(uses, caller, USE="threads")
    assert hardened == stock == {"atomic": 8000, "guarded": 8000, "bits": 0}


@each_caller
def test_no_block_recurs_after_narrow_stores(uses, caller):
    stock, hardened = compare(uses, caller, USE="blocks")
    assert stock["repeats"] > 0
    assert hardened["repeats"] == 0


@pytest.mark.parametrize(
    ("use", "cause"),
    [("product", "no register serves only for its address"), ("state", "does not know its form")],
)
def test_an_access_that_cannot_be_carried_out_is_named(uses, use, cause):
    assert uses.stock.facts("callback", USE=use) == {"masked": 0}
    outcome = uses.hardened.run("callback", USE=use)
    assert outcome.status == -signal.SIGABRT
    assert re.search(rf"the instruction at uses_main\+0x[0-9a-f]+ .*{cause}", outcome.errors)


def test_masked_memory_is_closed_outside_the_domain(uses):
    assert uses.stock.facts("outside", USE="closed")["refused"] == 0
    outcome = uses.hardened.run("outside", USE="closed")
    assert (outcome.status, outcome.facts) == (-signal.SIGABRT, {"masked": 1, "refused": 1})
    assert re.search(
        r"violation: the instruction at uses_main\+0x\w+ read .* stack", outcome.errors
    )
