"""minizip and miniunzip with zlib in the sandbox, against stock.

The two sides run at the same time on one core, so the scheduler interleaves them.
"""

import filecmp
import os
import shlex
import subprocess
from pathlib import Path

from bench import footprint
from bench.cpu import Comparison
from bench.filters import cpu_nanoseconds
from bench.speed import side_by_side
from tests.support import product
from tests.support.keyless import FALLBACK, build_key_filter, launcher
from tests.support.processes import SetupError
from tests.support.zipping import MINIUNZIP, MINIZIP, sample, workloads

MEGABYTES = 100
LIMIT = 1.005


def _round_trips(folder: Path, sides: list[list[Path]], pairs: int) -> Comparison:
    core = str(min(os.sched_getaffinity(0)))

    def start(side: int) -> subprocess.Popen[bytes]:
        zipper, unzipper = (shlex.quote(str(program)) for program in sides[side])
        script = f"{zipper} -o {side}.zip data && exec {unzipper} -o {side}.zip -d {side}"
        (folder / str(side)).mkdir(exist_ok=True)
        command = ["taskset", "-c", core, "sh", "-c", script]
        return subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)

    comparison = side_by_side(start, cpu_nanoseconds, pairs)
    if not filecmp.cmp(folder / "data", folder / "1/data", shallow=False):
        raise SetupError("the sandboxed minizip did not give the file back")
    return comparison


def measure(folder: Path, pairs: int, *, same: bool) -> tuple[Comparison, Comparison]:
    """With keys, and with page permissions. With `same`, stock is compared with itself."""
    folder.mkdir()
    (folder / "data").write_bytes(sample(MEGABYTES * 1_000_000))
    stock = [MINIZIP, MINIUNZIP]
    keyed = stock if same else [folder / program.name for program in stock]
    for program, output in zip([] if same else stock, keyed, strict=False):
        options = workloads(folder / "workload")[program]
        footprint.run_harden(product.find_harden(), program, output, None, *options, *FALLBACK)
    keyless = stock if same else [launcher(one, build_key_filter(folder)) for one in keyed]
    return _round_trips(folder, [stock, keyed], pairs), _round_trips(
        folder, [stock, keyless], pairs
    )
