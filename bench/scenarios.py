"""What each scenario measures, as rows of the table."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from functools import partial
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
    moved,
    sandbox,
    scaling,
    speed,
    table,
    tracing,
)
from bench.progress import progress
from bench.servers import ApacheTestbed, Testbed, with_own_libraries
from tests.support import product
from tests.support.apache import APACHE, WITH_SSL
from tests.support.keys import OPENSSL
from tests.support.mask_cases import CASES, Programs

CURVES = {"X25519": "X25519", "P-256": "prime256v1"}
# These share one hardened nginx.
OF_NGINX = [*cpu.SCENARIOS, "memory", "size", "hardening", "exposure"]


def _testbed(arguments: Namespace, folder: Path, kind: type[Testbed] = Testbed) -> Testbed:
    return kind(folder, CURVES[arguments.curve], arguments.tls)


def _harden(stock: Path, output: Path, *, timed: bool) -> list[table.Row]:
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


def _nginx(arguments: Namespace, folder: Path) -> list[table.Row]:
    stock, chosen = arguments.nginx, arguments.scenarios
    served = with_own_libraries(stock, folder / "stock")
    hardened = with_own_libraries(stock, folder / "again") if arguments.aa else arguments.hardened
    hardening_rows = []
    if hardened is None:
        hardened = folder / "nginx"
        hardening_rows = _harden(stock, hardened, timed="hardening" in chosen)
    if "exposure" in chosen:
        progress("measuring: exposure")
        hardening_rows += table.exposure_rows(exposure.measure(hardened, folder / "exposure"))
    testbed = _testbed(arguments, folder)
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


def _apache(arguments: Namespace, folder: Path) -> list[table.Row]:
    module = WITH_SSL[1]
    stock, hardened = with_own_libraries(APACHE, folder / "stock", module), folder / "apache2"
    if arguments.aa:
        hardened = with_own_libraries(APACHE, folder / "again", module)
    else:
        progress(f"hardening {APACHE}")
        footprint.run_harden(product.find_harden(), APACHE, hardened, None, *WITH_SSL)
    testbed = _testbed(arguments, folder, ApacheTestbed)
    testbed.pin_client()
    size = arguments.pairs, arguments.rounds
    return [*starmap(table.cpu_row, cpu.compare_each("Apache, ", testbed, stock, hardened, *size))]


def _speed(arguments: Namespace, folder: Path) -> list[table.Row]:
    hardened = OPENSSL if arguments.aa else folder / "openssl"
    if not arguments.aa:
        _harden(OPENSSL, hardened, timed=False)
    rows = []
    for scenario in speed.SCENARIOS:
        progress(f"measuring: {scenario.title}")
        result = speed.compare(OPENSSL, hardened, scenario, arguments.pairs)
        rows.append(table.cpu_row(f"openssl speed, {scenario.title}", result, scenario.limit))
    return rows


def _masking(arguments: Namespace, folder: Path) -> list[table.Row]:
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


def _masked_nginx(arguments: Namespace, folder: Path) -> list[table.Row]:
    stock, gated, masked = arguments.nginx, folder / "gated", folder / "masked"
    _harden(stock, gated, timed=False)
    footprint.run_harden(product.find_harden(), stock, masked, None, "--mask")
    served = with_own_libraries(stock, folder / "stock")
    testbed = _testbed(arguments, folder)
    testbed.pin_client()
    size = arguments.pairs, arguments.rounds
    results = cpu.compare_each("masking: nginx, ", testbed, served, masked, *size)
    rows = [*starmap(table.ratio_row, results)]
    sizes = (
        [footprint.in_busy_worker(testbed, each, footprint.keyed_bytes)] for each in (gated, masked)
    )
    return [*rows, *table.masked_memory_rows("nginx", *sizes)]


def _fallback(arguments: Namespace, folder: Path) -> list[table.Row]:
    progress("measuring: without keys")
    testbed = _testbed(arguments, folder)
    size = arguments.pairs, arguments.rounds
    return [
        fallback.gate_row(folder, arguments.pairs),
        *fallback.nginx_rows(arguments.nginx, testbed, folder, *size),
    ]


def _keyed_nginx(arguments: Namespace, folder: Path) -> list[table.Row]:
    testbed = _testbed(arguments, folder)
    return [*keyed.nginx_rows(arguments.nginx, testbed, folder, arguments.pairs, arguments.rounds)]


def _audit(_: Namespace, folder: Path) -> list[table.Row]:
    progress("measuring: audit")
    return table.audit_rows(audit.measure(product.find_harden(), folder))


def _memcached(arguments: Namespace, folder: Path) -> Iterable[table.Row]:
    size = arguments.pairs, arguments.rounds
    return starmap(table.cpu_row, memcached.measure(folder / "server", *size, same=arguments.aa))


def _filter(name: str, arguments: Namespace, folder: Path) -> Iterator[table.Row]:
    progress(f"measuring: {name}")
    program = filters.FILTERS[name]
    results = filters.measure(program, folder / name, arguments.pairs, same=arguments.aa)
    for title, each in results.items():
        yield table.cpu_row(f"{name}, {title}", each, program.limit)


def _groups(arguments: Namespace, folder: Path) -> Iterator[table.Row]:
    progress("measuring: page groups")
    for use, cost in groups.measure(product.find_harden(), folder / "groups", arguments.pairs):
        yield table.cpu_row(f"groups, {use.title}", cost, use.limit)


def _tracing(_: Namespace, folder: Path) -> Iterator[table.Row]:
    for scenario in tracing.SCENARIOS:
        progress(f"measuring: tracing {scenario.title}")
        yield from table.tracing_rows(tracing.measure(product.find_harden(), scenario, folder))


def _sandbox(arguments: Namespace, folder: Path) -> Iterator[table.Row]:
    progress("measuring: sandbox")
    with_keys, keyless = sandbox.measure(folder / "minizip", arguments.pairs, same=arguments.aa)
    title = f"sandbox, minizip round trip of {sandbox.MEGABYTES} MB"
    yield table.cpu_row(title, with_keys, sandbox.LIMIT)
    yield table.ratio_row(f"without keys: {title}", keyless)


def _keyed_heap(arguments: Namespace, folder: Path) -> list[table.Row]:
    return keyed.program_rows(folder / "programs", arguments.pairs, same=arguments.aa)


def _moved(arguments: Namespace, folder: Path) -> Iterator[table.Row]:
    testbed = _testbed(arguments, folder)
    return moved.rows(arguments.nginx, testbed, folder, arguments.pairs, arguments.rounds)


# In the order of running. The audit goes first, because others pin the process to one core.
SCENARIOS: dict[str, Callable[[Namespace, Path], Iterable[table.Row]]] = {
    "audit": _audit,
    **dict.fromkeys(OF_NGINX, _nginx),
    "apache": _apache,
    "memcached": _memcached,
    **{name: partial(_filter, name) for name in filters.FILTERS},
    "groups": _groups,
    "speed": _speed,
    "tracing": _tracing,
    "masking": _masking,
    "masking-nginx": _masked_nginx,
    "fallback": _fallback,
    "sandbox": _sandbox,
    "keyed-heap": _keyed_heap,
    "keyed-nginx": _keyed_nginx,
    "moved": _moved,
    "scaling": lambda _, folder: scaling.rows(folder),
}


def measure(arguments: Namespace, folder: Path) -> Iterator[table.Row]:
    chosen = {job: name for name, job in SCENARIOS.items() if name in arguments.scenarios}
    for job, name in chosen.items():
        (folder / name).mkdir()
        yield from job(arguments, folder / name)
