"""Runs the benchmarks. Exits 1 if a target is missed, 2 on failure."""

import argparse
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

from bench import masking, table
from bench.scenarios import CURVES, OF_NGINX, SCENARIOS, measure
from tests.support.mask_cases import CASES, Case
from tests.support.nginx import NGINX
from tests.support.processes import SetupError


def at_least_two(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError("must be 2 or more")
    return int(text)


def named_cases(name: str) -> list[Case]:
    if cases := [case for case in CASES if name in (str(case), *case)]:
        return cases
    raise argparse.ArgumentTypeError(f"choose from {', '.join(map(str, CASES))}, or half of one")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(SCENARIOS)} (default: all)")
    add("--pairs", type=at_least_two, default=16, help="fresh pairs of servers (default: 16)")
    add("--rounds", type=at_least_two, default=24, help="rounds for each pair (default: 24)")
    add("--curve", choices=CURVES, default="X25519", help="key exchange (default: X25519)")
    add("--tls", choices=["1.2", "1.3"], default="1.3", help="protocol version (default: 1.3)")
    add("--nginx", type=Path, default=NGINX, metavar="PATH", help=f"stock (default: {NGINX})")
    add("--case", type=named_cases, action="extend", help="for masking, such as mbedtls or aes")
    add("--generator", choices=masking.VARIANTS, action="append", help="for masking (default: all)")
    other = parser.add_mutually_exclusive_group().add_argument
    other("--hardened", type=Path, metavar="PATH", help="measure this output; do not harden")
    other("--aa", action="store_true", help="compare stock with itself, to show the noise")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"no scenario {min(unknown)!r}; choose from {', '.join(SCENARIOS)}")
    excluded = {"hardening", "masking-nginx", "fallback", "keyed-nginx"}
    excluded |= {"size", "exposure"} if arguments.aa else set()
    if arguments.aa or arguments.hardened:
        if conflict := excluded.intersection(arguments.scenarios):
            parser.error(f"{min(conflict)!r} needs a fresh output; leave out --aa and --hardened")
        usual = [name for name in OF_NGINX if name not in excluded]
        arguments.scenarios = arguments.scenarios or usual
    arguments.scenarios = arguments.scenarios or [*SCENARIOS]
    return arguments


def describe(arguments: argparse.Namespace) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"Linux {platform.release()}, load average {os.getloadavg()[0]:.1f}\n"
        f"TLS {arguments.tls}, {arguments.curve}, {arguments.pairs} pairs of {arguments.rounds} "
        f"rounds{', stock against itself' if arguments.aa else ''}\n"
    )


def main() -> int:
    arguments = parse_arguments()
    heading = describe(arguments)
    try:
        with tempfile.TemporaryDirectory(prefix="harden-bench-") as folder:
            rows = [*measure(arguments, Path(folder))]
    except (SetupError, OSError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 2
    print(heading, table.render(rows), sep="\n")
    return int(any(row.verdict.startswith(table.MISSED) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
