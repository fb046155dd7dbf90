"""The cases in `testbins/masking/`, with `--mask` against stock.

The two run at the same time on one core, for equally long, so the scheduler interleaves them. Each
reports the CPU time of one operation, without its start and the loading of its key.
"""

import statistics
import subprocess
from pathlib import Path

from bench import footprint
from bench.cpu import Comparison
from bench.servers import CORES
from bench.speed import side_by_side
from tests.support import exposure
from tests.support.mask_cases import GENERATORS, TRACED_SEED, Case, Programs, write_requests
from tests.support.mask_requests import usual_request
from tests.support.processes import TIMEOUT, SetupError

DEFAULT = GENERATORS[0]
# The default generator in a process that has a second, idle thread.
THREADED = "threaded"
VARIANTS = [*GENERATORS, THREADED]
RUN_NANOSECONDS = 50_000_000
TRIAL_ROUNDS = 5


def _arguments(programs: Programs, case: Case) -> list[str | Path]:
    request = usual_request(case.algorithm, TRACED_SEED + 1)
    return [case.algorithm, *write_requests(programs.folder / "timed", [request])]


def _nanoseconds(process: subprocess.Popen[str]) -> float:
    errors = process.communicate(timeout=TIMEOUT)[1]
    if process.returncode:
        raise SetupError(f"{process.args!r} exited with {process.returncode}:\n{errors}")
    return float(errors.split()[-1])


def compare(programs: Programs, case: Case, variant: str, pairs: int, *, same: bool) -> Comparison:
    """With `same`, stock is compared with itself."""
    generator, mode = (DEFAULT, [THREADED]) if variant == THREADED else (variant, [])
    stock = programs.stock(case.library)
    binaries = stock, stock if same else programs.hardened(case.library, generator)
    arguments = _arguments(programs, case)

    def start(side: int, rounds: int) -> subprocess.Popen[str]:
        command = ["taskset", "-c", str(CORES[-1]), binaries[side], *arguments, str(rounds), *mode]
        return subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )

    rounds = [1 + int(RUN_NANOSECONDS / _nanoseconds(start(side, TRIAL_ROUNDS))) for side in (0, 1)]
    return side_by_side(lambda side: start(side, rounds[side]), _nanoseconds, pairs)


def geometric_mean(results: list[Comparison]) -> float:
    return statistics.geometric_mean(result.ratio for result in results)


def keyed_bytes(programs: Programs, case: Case, generator: str | None) -> footprint.Keyed:
    """In the middle of the operation."""
    binary = programs.hardened(case.library, generator)
    with exposure.running(binary, *_arguments(programs, case), str(1 << 40)) as process:
        exposure.wait_until_busy(process.pid)
        return footprint.keyed_bytes(process.pid)
