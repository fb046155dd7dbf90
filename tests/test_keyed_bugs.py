"""`--keyed-heap=all` stops planted bugs that the stock programs miss."""

import functools
import re

import pytest

from tests.support.keyed import ALL, KEY_BITS, KEYED, build_pair, functions, violation
from tests.support.testbins import Program, build_library

WAYS = re.findall(r"^(?:WAY|LOOP)\((\w+),", (KEYED / "ways.c").read_text(), re.MULTILINE)
SMALL, LARGE = 48, 256 << 10
BUILDS = {
    "usual": (),
    "unoptimised": ("-O0", "-fno-pie", "-no-pie"),
    "vectorised": ("-O3", "-fno-plt"),
    "library": (),
}
KINDS = {
    "past-the-end": "overflow",
    "before-the-start": "underflow",
    "after-free": "use after free",
}

every_build = pytest.mark.parametrize(
    ("build", "size"),
    [
        ("usual", SMALL),
        ("usual", LARGE),
        ("unoptimised", 16),
        ("vectorised", 4096),
        ("library", SMALL),
    ],
)

TRIALS = 10_000
# One in 64 is 156 misses, give or take 12. Half as many keys would make it 312.
MOST_MISSES = 230


@pytest.fixture(scope="module")
def bugs(hardened, tmp_path_factory):
    """`bugs(build)` gives the programs, and the stock file that makes their accesses."""

    @functools.cache
    def make(build):
        folder = tmp_path_factory.mktemp(build)
        ways, flags = KEYED / "ways.c", ("-fno-builtin", *BUILDS[build])
        if build == "library":
            ways = build_library(folder / "libways.so", ways, *flags)
            flags += (f"-Wl,--no-as-needed,-rpath,{folder}",)
        pair = build_pair(folder, hardened, "bugs.c", "-rdynamic", *flags, ways)
        return pair, ways if build == "library" else pair.stock.path

    return make


def caught(pair, case, **settings):
    """The violation, and the address of the program's object."""
    assert pair.stock.facts(case, **settings)["survived"]
    outcome = pair.hardened.run(case, **settings)
    assert "survived" not in outcome.facts
    return violation(outcome), outcome.facts.get("object")


@every_build
def test_an_object_may_be_used_to_its_last_byte(bugs, subtests, build, size):
    pair, _ = bugs(build)
    for way in WAYS:
        with subtests.test(way):
            assert pair.hardened.facts("inside", WAY=way, SIZE=size)["survived"]


@every_build
@pytest.mark.parametrize("case", KINDS)
def test_each_way_of_access_is_stopped_and_named(bugs, subtests, case, build, size):
    pair, file = bugs(build)
    for way in WAYS:
        with subtests.test(way):
            found, start = caught(pair, case, WAY=way, SIZE=size)
            verb = "read" if way.startswith("reads") else "wrote to"
            assert (found.kind, found.verb) == (KINDS[case], verb)
            assert (found.file, functions(file).get(found.offset)) == (file.name, way)
            assert found.object == (start, size)
            assert start - 1 <= found.address <= start + size


@pytest.mark.parametrize("size", [1, 17, 100, 1000, 5000, 70_001, LARGE - 16, LARGE + 1, 1_000_001])
def test_objects_of_any_size_end_with_their_granule(bugs, size):
    pair, _ = bugs("usual")
    for case, kind in KINDS.items():
        assert caught(pair, case, WAY="writes_upward", SIZE=size)[0].kind == kind


@pytest.mark.parametrize("size", [SMALL, 4096, LARGE])
def test_resizing_changes_what_may_be_used(bugs, size):
    pair, _ = bugs("usual")
    assert caught(pair, "after-shrinking", WAY="reads_upward", SIZE=size)[0].kind == "overflow"
    assert caught(pair, "after-moving", WAY="reads_upward", SIZE=size)[0].kind == "use after free"


@pytest.mark.parametrize(
    ("case", "size", "kind", "function"),
    [
        ("free-twice", SMALL, "double free", "release"),
        ("free-the-successor", SMALL, "double free", "release"),
        ("free-the-successor", LARGE, "double free", "release"),
        ("resize-freed", SMALL, "double free", "resize"),
        ("free-the-middle", SMALL, "invalid free", "release"),
        ("free-the-middle", LARGE, "invalid free", "release"),
        ("free-a-global", 0, "invalid free", "release"),
        ("free-a-local", 0, "invalid free", "release"),
    ],
)
def test_bad_frees(bugs, case, size, kind, function):
    pair, file = bugs("usual")
    found, start = caught(pair, case, SIZE=size)
    assert (found.kind, found.verb) == (kind, "freed")
    assert (found.file, functions(file).get(found.offset)) == (file.name, function)
    if start:
        # A successor has the same place and another key.
        assert (found.object[0] & ~KEY_BITS, found.object[1]) == (start & ~KEY_BITS, size)


@pytest.mark.parametrize("way", ["reads_upward", "reads_with_memcpy"])
def test_log_mode_names_an_instruction_once_and_goes_on(bugs, hardened, way):
    stock = bugs("usual")[0].stock
    logging = Program(hardened(stock.path, ALL, "--on-violation", "log"), stock.folder)
    outcome = logging.run("after-free", WAY=way, SIZE=SMALL)
    assert (outcome.status, outcome.facts["survived"]) == (0, 1)
    assert re.fullmatch(r"harden: allowed and logged: .*use after free.*\n", outcome.errors)


@pytest.fixture(scope="module")
def rates(hardened, tmp_path_factory):
    return build_pair(tmp_path_factory.mktemp("rates"), hardened, "rates.c")


@pytest.mark.parametrize(
    ("case", "trials", "most_misses"),
    [
        ("distant", TRIALS, MOST_MISSES),
        ("reallocated-often", TRIALS, MOST_MISSES),
        ("reallocated-once", 1000, 0),
    ],
)
def test_rates(rates, case, trials, most_misses):
    assert rates.stock.facts(case, TRIALS=200) == {"caught": 0, "missed": 200}
    outcome = rates.hardened.run(case, TRIALS=trials)
    assert outcome.facts["caught"] + outcome.facts["missed"] == trials
    assert outcome.facts["caught"] == outcome.errors.count("harden: heap violation: ")
    assert outcome.facts["missed"] <= most_misses
