"""Runs each fuzz target in turn, and stops at the first panic, hang or runaway memory.

An input that fails is kept in target/fuzz/TARGET; give it to target/release/fuzz-TARGET to see the
failure again. The corpus is kept there too, so a run goes on from the last one.
"""

import argparse
import re
import resource
import subprocess
import sys

from fuzz import seeds
from fuzz.build import FOLDER, build
from tests.support.product import ROOT

LONGEST_INPUT = {
    "elf": 512 << 10,
    "archive": 64 << 10,
    "profile": 128 << 10,
    "model": 32 << 10,
    "baseline": 16 << 10,
}
SECONDS_FOR_ONE_INPUT = 10
MOST_MEGABYTES = 1024


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def fuzz(target: str, seconds: int) -> bool:
    folder = FOLDER / target
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    seeds.write(target, folder / "seeds")
    options = {
        "max_total_time": seconds,
        "max_len": LONGEST_INPUT[target],
        "timeout": SECONDS_FOR_ONE_INPUT,
        "rss_limit_mb": MOST_MEGABYTES,
        "dict": ROOT / f"fuzz/dictionaries/{target}.dict",
        "entropic_scale_per_exec_time": 1,
        "print_funcs": 0,
        "print_final_stats": 1,
    }
    flags = [f"-{name}={value}" for name, value in options.items()]
    command = [f"{ROOT}/target/release/fuzz-{target}", *flags, "corpus", "seeds"]
    before = processor_seconds()
    with (folder / "log").open("w") as log:
        status = subprocess.run(command, cwd=folder, stderr=log).returncode
    text = (folder / "log").read_text(errors="replace")
    if status != 0:
        print(*text.splitlines()[-30:], f"{target}: failed; see {folder}", sep="\n")
        return False
    runs, edges = re.findall(r"#(\d+)\s+DONE\s+cov: (\d+)", text)[-1]
    (peak,) = re.findall(r"peak_rss_mb: +(\d+)", text)
    effort = f"{int(runs):,} runs in {processor_seconds() - before:.0f} s of processor time"
    print(f"{target}: {effort}, {int(edges):,} edges, at most {peak} MB", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--target", action="append", choices=LONGEST_INPUT, help="repeatable")
    arguments = parser.parse_args()
    targets = arguments.target or list(LONGEST_INPUT)
    build(targets)
    return 0 if all(fuzz(target, arguments.seconds) for target in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
