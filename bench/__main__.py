"""Measures hardened servers and the audit. Exits 1 if a target is missed, 2 on failure."""

import argparse
import os
import platform
import re
import sys
import tempfile
from itertools import starmap
from pathlib import Path

from bench import (
    audit,
    cpu,
    exposure,
    fallback,
    filters,
    footprint,
    groups,
    keyed,
    masking,
    memcached,
    sandbox,
    speed,
    table,
    tracing,
)
from bench.progress import progress
from bench.servers import ApacheTestbed, Testbed, with_own_libraries
from tests.support import product
from tests.support.apache import APACHE, WITH_SSL
from tests.support.keys import OPENSSL
from tests.support.mask_cases import CASES, Case, Programs
from tests.support.nginx import NGINX
from tests.support.processes import SetupError

SCENARIOS = [*cpu.SCENARIOS, "memory", "size", "hardening", "exposure", "speed", "audit"]
OF_NGINX = set(SCENARIOS) - {"speed", "audit"}
SCENARIOS += ["apache", "memcached", *filters.FILTERS, "tracing", "groups"]
SCENARIOS += ["masking", "masking-nginx", "fallback", "sandbox", "keyed-heap", "keyed-nginx"]
CURVES = {"X25519": "X25519", "P-256": "prime256v1"}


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
        usual = [name for name in SCENARIOS if name not in excluded and name in OF_NGINX]
        arguments.scenarios = arguments.scenarios or usual
    arguments.scenarios = arguments.scenarios or SCENARIOS
    return arguments


def harden(stock: Path, output: Path, *, timed: bool) -> list[table.Row]:
    command = product.find_harden()
    progress(f"hardening {stock}")
    if not timed:
        footprint.run_harden(command, stock, output, cache=None)
        return []
    cache = output.with_name("cache")
    first, cached = (footprint.run_harden(command, stock, output, cache) for _ in range(2))
    return [
        *table.hardening_rows("first hardening", first, table.MAX_FIRST_SECONDS),
        *table.hardening_rows("cached hardening", cached, table.MAX_CACHED_SECONDS),
    ]


def measure_nginx(arguments: argparse.Namespace, folder: Path) -> list[table.Row]:
    stock, chosen = arguments.nginx, arguments.scenarios
    served = with_own_libraries(stock, folder / "stock")
    hardened = with_own_libraries(stock, folder / "again") if arguments.aa else arguments.hardened
    hardening_rows = []
    if hardened is None:
        hardened = folder / "nginx"
        hardening_rows = harden(stock, hardened, timed="hardening" in chosen)
    if "exposure" in chosen:
        progress("measuring: exposure")
        hardening_rows += table.exposure_rows(exposure.measure(hardened, folder / "exposure"))
    testbed = Testbed(folder, CURVES[arguments.curve], arguments.tls)
    testbed.pin_client()
    size = arguments.pairs, arguments.rounds
    results = cpu.compare_each("", testbed, served, hardened, *size, chosen)
    rows = [*starmap(table.cpu_row, results)]
    if "memory" in chosen:
        progress("measuring: memory")
        memory = (footprint.worker_memory(testbed, binary) for binary in (served, hardened))
        rows.append(table.memory_row(*memory))
    if "size" in chosen:
        rows += map(table.size_row, footprint.file_sizes(stock, hardened))
    return rows + hardening_rows


def measure_apache(arguments: argparse.Namespace, folder: Path) -> list[table.Row]:
    folder.mkdir()
    module = WITH_SSL[1]
    stock, hardened = with_own_libraries(APACHE, folder / "stock", module), folder / "apache2"
    if arguments.aa:
        hardened = with_own_libraries(APACHE, folder / "again", module)
    else:
        progress(f"hardening {APACHE}")
        footprint.run_harden(product.find_harden(), APACHE, hardened, None, *WITH_SSL)
    testbed = ApacheTestbed(folder, CURVES[arguments.curve], arguments.tls)
    testbed.pin_client()
    size = arguments.pairs, arguments.rounds
    return [*starmap(table.cpu_row, cpu.compare_each("Apache, ", testbed, stock, hardened, *size))]


def measure_speed(arguments: argparse.Namespace, folder: Path) -> list[table.Row]:
    hardened = OPENSSL if arguments.aa else folder / "openssl"
    if not arguments.aa:
        harden(OPENSSL, hardened, timed=False)
    rows = []
    for scenario in speed.SCENARIOS:
        progress(f"measuring: {scenario.title}")
        result = speed.compare(OPENSSL, hardened, scenario, arguments.pairs)
        rows.append(table.cpu_row(f"openssl speed, {scenario.title}", result, scenario.limit))
    return rows


def measure_masking(arguments: argparse.Namespace, folder: Path) -> list[table.Row]:
    programs = Programs(product.find_harden(), folder)
    cases = [case for case in CASES if case in (arguments.case or CASES)]
    variants = arguments.generator or masking.VARIANTS
    rows = []
    for variant in variants:
        progress(f"measuring: masking, {variant}")
        results = []
        for case in cases:
            results += [
                masking.compare(programs, case, variant, arguments.pairs, same=arguments.aa)
            ]
            rows.append(table.masking_row(f"{variant}, {case}", results[-1]))
        title = f"{variant}, geometric mean of {len(cases)}"
        has_target = variant == masking.DEFAULT and cases == CASES
        rows += [
            table.masking_mean_row(title, masking.geometric_mean(results), has_target=has_target)
        ]
    if masking.DEFAULT in variants and not arguments.aa:
        gated, masked = (
            [masking.keyed_bytes(programs, case, generator) for case in cases]
            for generator in (None, masking.DEFAULT)
        )
        rows += table.masked_memory_rows(f"sum of {len(cases)}", gated, masked)
    return rows


def measure_masked_nginx(arguments: argparse.Namespace, folder: Path) -> list[table.Row]:
    folder.mkdir()
    stock, gated, masked = arguments.nginx, folder / "gated", folder / "masked"
    harden(stock, gated, timed=False)
    footprint.run_harden(product.find_harden(), stock, masked, None, "--mask")
    served = with_own_libraries(stock, folder / "stock")
    testbed = Testbed(folder, CURVES[arguments.curve], arguments.tls)
    testbed.pin_client()
    size = arguments.pairs, arguments.rounds
    results = cpu.compare_each("masking: nginx, ", testbed, served, masked, *size)
    rows = [*starmap(table.ratio_row, results)]
    sizes = (
        [footprint.in_busy_worker(testbed, each, footprint.keyed_bytes)] for each in (gated, masked)
    )
    return [*rows, *table.masked_memory_rows("nginx", *sizes)]


def measure_fallback(arguments: argparse.Namespace, folder: Path) -> list[table.Row]:
    folder.mkdir()
    progress("measuring: without keys")
    testbed = Testbed(folder, CURVES[arguments.curve], arguments.tls)
    size = arguments.pairs, arguments.rounds
    return [
        fallback.gate_row(folder, arguments.pairs),
        *fallback.nginx_rows(arguments.nginx, testbed, folder, *size),
    ]


def measure_keyed_nginx(arguments: argparse.Namespace, folder: Path) -> list[table.Row]:
    folder.mkdir()
    testbed = Testbed(folder, CURVES[arguments.curve], arguments.tls)
    return [*keyed.nginx_rows(arguments.nginx, testbed, folder, arguments.pairs, arguments.rounds)]


def measure(arguments: argparse.Namespace, folder: Path) -> list[table.Row]:
    audit_rows = []
    # This goes first, because the other scenarios pin the process to one core.
    if "audit" in arguments.scenarios:
        progress("measuring: audit")
        audit_rows = table.audit_rows(audit.measure(product.find_harden(), folder))
    rows = measure_nginx(arguments, folder) if OF_NGINX.intersection(arguments.scenarios) else []
    if "apache" in arguments.scenarios:
        rows += measure_apache(arguments, folder / "apache")
    if "memcached" in arguments.scenarios:
        size = arguments.pairs, arguments.rounds
        costs = memcached.measure(folder / "memcached", *size, same=arguments.aa)
        rows += starmap(table.cpu_row, costs)
    for name, program in filters.FILTERS.items():
        if name in arguments.scenarios:
            progress(f"measuring: {name}")
            results = filters.measure(program, folder / name, arguments.pairs, same=arguments.aa)
            for title, each in results.items():
                rows.append(table.cpu_row(f"{name}, {title}", each, program.limit))
    if "groups" in arguments.scenarios:
        progress("measuring: page groups")
        for use, cost in groups.measure(product.find_harden(), folder / "groups", arguments.pairs):
            rows.append(table.cpu_row(f"groups, {use.title}", cost, use.limit))
    if "speed" in arguments.scenarios:
        rows += measure_speed(arguments, folder)
    for scenario in tracing.SCENARIOS if "tracing" in arguments.scenarios else []:
        progress(f"measuring: tracing {scenario.title}")
        result = tracing.measure(product.find_harden(), scenario, folder / "tracing")
        rows += table.tracing_rows(result)
    if "masking" in arguments.scenarios:
        rows += measure_masking(arguments, folder / "masking")
    if "masking-nginx" in arguments.scenarios:
        rows += measure_masked_nginx(arguments, folder / "masking-nginx")
    if "fallback" in arguments.scenarios:
        rows += measure_fallback(arguments, folder / "fallback")
    if "sandbox" in arguments.scenarios:
        progress("measuring: sandbox")
        with_keys, keyless = sandbox.measure(folder / "sandbox", arguments.pairs, same=arguments.aa)
        title = f"sandbox, minizip round trip of {sandbox.MEGABYTES} MB"
        rows.append(table.cpu_row(title, with_keys, sandbox.LIMIT))
        rows.append(table.ratio_row(f"without keys: {title}", keyless))
    if "keyed-heap" in arguments.scenarios:
        rows += keyed.program_rows(folder / "keyed-heap", arguments.pairs, same=arguments.aa)
    if "keyed-nginx" in arguments.scenarios:
        rows += measure_keyed_nginx(arguments, folder / "keyed-nginx")
    return rows + audit_rows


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
            rows = measure(arguments, Path(folder))
    except (SetupError, OSError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 2
    print(heading, table.render(rows), sep="\n")
    return int(any(row.verdict.startswith(table.MISSED) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
