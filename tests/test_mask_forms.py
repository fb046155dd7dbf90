"""Runs each instruction form stock and masked, and compares registers, flags and memory.

HARDEN_TEST_SEED chooses other registers, addresses and neighbouring instructions.
"""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import instruction_forms
from tests.support.loop_forms import loop_forms
from tests.support.mask_forms import AT_IS_ALIAS, DUMP_SIZE, Case, assembly, cases_of, differences
from tests.support.processes import TIMEOUT, run
from tests.support.testbins import SOURCES, build, build_library

pytestmark = pytest.mark.usefixtures("protection_keys")

SEED = os.environ.get("HARDEN_TEST_SEED", "1")
TRIALS = 8
STOPPED = re.compile(r"status -6: harden: the instruction at libforms.so\+0x.* masked memory")
FEATURES = set(Path("/proc/cpuinfo").read_text().split())
FAMILIES = {
    "integer": list(instruction_forms.integer_forms()),
    "pointer": list(instruction_forms.pointer_forms()),
    "stack-and-branch": list(instruction_forms.stack_and_branch_forms()),
    "string": list(instruction_forms.string_forms()),
    "loop": list(loop_forms()),
    "x87-and-mmx": list(instruction_forms.legacy_forms()),
    "sse": list(instruction_forms.sse_forms()),
    "avx": list(instruction_forms.avx_forms()),
    "avx512": list(instruction_forms.avx512_forms()),
}


@dataclass(frozen=True)
class Suite:
    stock: Path
    cases: list[Case]

    def runnable(self, family):
        forms = {form for form in FAMILIES[family] if form.needs in FEATURES}
        return [number for number, case in enumerate(self.cases) if case.form in forms]

    def dumps(self, program, threads, numbers):
        """Each case's dumps, or what was said when it crashed."""
        numbers = list(numbers)
        while numbers:
            command = ["prlimit", "--core=0", program, *map(str, [threads, TRIALS, *numbers])]
            result = subprocess.run(
                command, cwd=self.stock.parent, capture_output=True, timeout=TIMEOUT
            )
            output = memoryview(result.stdout)
            while numbers:
                size = TRIALS * len(self.cases[numbers.pop(0)].memories) * DUMP_SIZE
                if len(output) < size:
                    yield f"status {result.returncode}: {result.stderr.decode()}"
                    break
                yield [output[at : at + DUMP_SIZE].tobytes() for at in range(0, size, DUMP_SIZE)]
                output = output[size:]


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    cases = [case for forms in FAMILIES.values() for form in forms for case in cases_of(form, SEED)]
    (folder / "cases.s").write_text(assembly(cases))
    library = build_library(folder / "libforms.so", SOURCES / "forms/forms.c", folder / "cases.s")
    stock = build(folder / "driver", SOURCES / "forms/driver.c", library, f"-Wl,-rpath,{folder}")
    shutil.copy(SOURCES / "forms/forms.toml", folder)
    run(stock, "prepare", cwd=folder)
    return Suite(stock, cases)


def fault_in(case, expected, found):
    assert not isinstance(expected, str), f"stock {case}: {expected}"
    if case.form.stops:
        return None if STOPPED.match(str(found)) else "it did not stop with a message"
    if isinstance(found, str):
        return found
    for memory, right, dump in zip(case.memories * TRIALS, expected, found, strict=True):
        assert (right[AT_IS_ALIAS], dump[AT_IS_ALIAS]) == (False, memory != "ordinary"), memory
        if right[:AT_IS_ALIAS] != dump[:AT_IS_ALIAS]:
            return f"in {memory} memory, " + "; ".join(differences(right, dump))
    return None


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("generator", "threads"), [("aes", 1), ("aes", 2), ("xorshift", 1), ("rdrand", 1)]
)
def test_masked_forms_do_what_stock_ones_do(hardened, suite, family, generator, threads):
    model = suite.stock.with_name("forms.toml")
    masked = hardened(suite.stock, "--model", model, "--mask", f"--mask-generator={generator}")
    numbers = suite.runnable(family)
    if not numbers:
        pytest.skip(f"this processor has no {family}")
    runs = (suite.dumps(program, threads, numbers) for program in (suite.stock, masked))
    faults = [
        f"case_{number}, {suite.cases[number]}: {fault}"
        for number, expected, found in zip(numbers, *runs, strict=True)
        if (fault := fault_in(suite.cases[number], expected, found))
    ]
    assert not faults, f"{len(faults)} of {len(numbers)} cases:\n" + "\n".join(faults)
