"""What repeats in a ladder's memory between its steps. The tracer has no part in judging that."""

import os
import re
from dataclasses import dataclass

import pytest

from tests.support.exposure import running
from tests.support.mask_cases import GENERATORS
from tests.support.processes import run, wait_until_asleep
from tests.support.product import ROOT
from tests.support.snapshots import PAGE, History, Observer, pattern, recurs
from tests.support.testbins import SOURCES, build

pytestmark = pytest.mark.usefixtures("protection_keys")

LAYOUT = (ROOT / "runtime/mask/layout.h").read_text()
MASK_DISTANCE = int(re.search(r"#define MASK_DISTANCE (\w+)", LAYOUT)[1], 0)
PLACES = ["stack", "heap", "global"]
STEPS = 32
TRACED_KEY, KEY, OTHER_KEY = 0x3C96_A517, 0xB1E4_729D, 0x4D2B_E868
BITS = [KEY >> step & 1 for step in range(STEPS)]


@dataclass(frozen=True)
class Watched:
    blocks: dict[int, History]
    keyed_pages: set[int]
    result: bytes

    def patterns(self):
        return set(map(pattern, self.blocks.values()))


def watch(program, place, key, folder):
    (folder / "key").write_bytes(key.to_bytes(STEPS // 8, "little"))
    # The kernel writes the number of a thread's core to its memory.
    core = str(min(os.sched_getaffinity(0)))
    with running("taskset", "-c", core, program, folder / "key", place) as process:
        observer = Observer(process.pid)
        for _ in range(2 * STEPS):
            assert process.stdout.read(1) == b"."
            wait_until_asleep(process.pid, interval=0)
            observer.look()
            process.stdin.write(b".")
        return Watched(observer.changing_blocks(), observer.keyed_pages, process.stdout.read())


def tells_the_key_by_swapping(history):
    return [
        before != after for before, after in zip(history[::2], history[1::2], strict=True)
    ] == BITS


def tells_the_key_by_repeating(history):
    return [block == history[1] for block in history[1::2]] == [bit == BITS[0] for bit in BITS]


@pytest.fixture(scope="module", params=["-O0", "-O2"])
def ladder(request, harden, tmp_path_factory):
    """The stock program and its profile."""
    folder = tmp_path_factory.mktemp("ladder")
    stock = build(folder / "ladder", SOURCES / "masking/ladder.c", request.param)
    (folder / "traced").write_bytes(TRACED_KEY.to_bytes(STEPS // 8))
    workloads = (f"--run={{}} traced {place} < /dev/null" for place in PLACES)
    run(harden, "trace", stock, "-o", "profile", "--secret=file:traced", *workloads, cwd=folder)
    return stock, folder / "profile"


@pytest.fixture(params=PLACES)
def place(request):
    return request.param


@pytest.fixture
def control(ladder, place, tmp_path):
    return watch(ladder[0], place, KEY, tmp_path)


def test_stock_memory_gives_the_key_away(ladder, place, control, tmp_path):
    assert any(map(tells_the_key_by_swapping, control.blocks.values()))
    assert any(map(tells_the_key_by_repeating, control.blocks.values()))
    assert watch(ladder[0], place, KEY, tmp_path).patterns() == control.patterns()
    assert watch(ladder[0], place, OTHER_KEY, tmp_path).patterns() != control.patterns()


def exclusive_or(data, masks):
    pairs = zip(data, masks, strict=True)
    return tuple((int.from_bytes(a) ^ int.from_bytes(b)).to_bytes(len(a)) for a, b in pairs)


@pytest.mark.parametrize("generator", GENERATORS)
def test_masked_memory_tells_nothing(hardened, ladder, place, control, tmp_path, generator):
    stock, profile = ladder
    program = hardened(stock, f"--profile={profile}", "--mask", f"--mask-generator={generator}")
    masked, other = (watch(program, place, key, tmp_path) for key in (KEY, OTHER_KEY))
    assert masked.result == control.result != other.result
    assert masked.patterns() == other.patterns()

    # Return addresses and the C library's frames are plain, so of the data shares only those that
    # hold what gave the key away are judged.
    telling = {
        tells: {history for history in control.blocks.values() if tells(history)}
        for tells in (tells_the_key_by_swapping, tells_the_key_by_repeating)
    }
    found = set()
    for address, masks in masked.blocks.items():
        share = address - MASK_DISTANCE
        if {address & -PAGE, share & -PAGE} <= masked.keyed_pages:
            assert not recurs(masks), hex(address)
            data = masked.blocks.get(share)
            for tells, histories in telling.items():
                if data and exclusive_or(data, masks) in histories:
                    assert not recurs(data), hex(share)
                    found.add(tells)
    assert found == set(telling)
