"""The targets, and the table that sets the measurements against them."""

from typing import NamedTuple

from bench import audit, tracing
from bench.cpu import Comparison
from bench.exposure import Exposure
from bench.footprint import CONNECTIONS, Cost, FileSize, Keyed

MAX_CPU_RATIO = 1.03
MAX_MEMORY_RATIO = 1.15
MAX_SIZE_RATIO = 1.10
MAX_FIRST_SECONDS = 120
MAX_CACHED_SECONDS = 3
MAX_HARDENING_MB = 2000
MAX_OPEN_SHARE = 0.05
MAX_AUDIT_RATIO = 1.5
# The peak varies with which large files the threads happen to hold at once.
MAX_AUDIT_MEMORY_RATIO = 1.5
MAX_TRACING_RATIO = 50
MAX_TRACING_GROWTH = 1.10
MAX_MASKING_RATIO = 2.4
MAX_MASKED_MEMORY_RATIO = 2

MISSED = "MISSED"


class Row(NamedTuple):
    measure: str
    stock: str = ""
    hardened: str = ""
    change: str = ""
    target: str = ""
    verdict: str = ""


def _change(ratio: float) -> str:
    return f"{ratio - 1:+.1%}"


def _verdict(value: float, limit: float) -> str:
    return "met" if value <= limit else MISSED


def cpu_row(title: str, result: Comparison, limit: float = MAX_CPU_RATIO) -> Row:
    low, high = result.interval
    verdict = _verdict(result.ratio, limit)
    return Row(
        f"CPU: {title}",
        f"{result.stock_ns / 1000:.4g} us",
        f"{result.hardened_ns / 1000:.4g} us",
        f"{_change(result.ratio)} [{_change(low)}, {_change(high)}]",
        _change(limit),
        f"{verdict} (within noise)" if low <= limit < high else verdict,
    )


def bytes_row(measure: str, stock: int, hardened: int, limit: float) -> Row:
    ratio = hardened / stock
    sizes = f"{stock / 1000:,.0f} kB", f"{hardened / 1000:,.0f} kB"
    return Row(measure, *sizes, _change(ratio), _change(limit), _verdict(ratio, limit))


def tracing_rows(result: tracing.Result) -> list[Row]:
    ratio = result.traced_seconds / result.native_seconds
    times = f"{result.native_seconds:.2f} s", f"{result.traced_seconds:.1f} s"
    target, verdict = f"{MAX_TRACING_RATIO} times", _verdict(ratio, MAX_TRACING_RATIO)
    memory = f"tracing: peak memory, a run and one {tracing.LONGER} times as long"
    return [
        Row(f"tracing: CPU, {result.title}", *times, f"{ratio:.0f} times", target, verdict),
        bytes_row(memory, result.short_peak, result.long_peak, MAX_TRACING_GROWTH),
    ]


def ratio_row(title: str, result: Comparison) -> Row:
    low, high = result.interval
    times = f"{result.stock_ns / 1000:,.1f} us", f"{result.hardened_ns / 1000:,.1f} us"
    return Row(title, *times, f"{result.ratio:.2f} times [{low:.2f}, {high:.2f}]")


def growth_row(title: str, small: float, large: float, unit: str, limit: float) -> Row:
    figures, growth = (f"{small:,.2f} {unit}", f"{large:,.2f} {unit}"), large / small
    change, target = f"{growth:.1f} times", f"{limit:.0f} times"
    return Row(title, *figures, change, target, _verdict(growth, limit))


def masking_row(title: str, result: Comparison) -> Row:
    return ratio_row(f"masking: {title}", result)


def mean_row(title: str, ratio: float, limit: float | None) -> Row:
    row = Row(title, change=f"{ratio:.2f} times")
    return row._replace(target=f"{limit} times", verdict=_verdict(ratio, limit)) if limit else row


def masking_mean_row(title: str, ratio: float, *, has_target: bool) -> Row:
    return mean_row(f"masking: {title}", ratio, MAX_MASKING_RATIO if has_target else None)


def masked_memory_rows(title: str, gated: list[Keyed], masked: list[Keyed]) -> list[Row]:
    protected, whole = sum(each.protected for each in masked), sum(map(sum, masked))
    measure = f"masking: protected memory without and with its masks, {title}"
    # Masked code also takes a deeper stack, and may protect more.
    growth = f"{whole / sum(map(sum, gated)):.2f} times"
    return [
        bytes_row(measure, protected, whole, MAX_MASKED_MEMORY_RATIO),
        Row(f"masking: keyed memory against a build without --mask, {title}", change=growth),
    ]


def memory_row(stock: int, hardened: int) -> Row:
    return bytes_row(f"worker RSS, {CONNECTIONS:,} connections", stock, hardened, MAX_MEMORY_RATIO)


def size_row(file: FileSize) -> Row:
    if file.stock is None:
        return Row(f"size: {file.name}", "", f"{file.hardened / 1000:,.0f} kB", "new file")
    return bytes_row(f"size: {file.name}", file.stock, file.hardened, MAX_SIZE_RATIO)


def hardening_rows(title: str, cost: Cost, max_seconds: int) -> list[Row]:
    figures = [
        ("time", cost.seconds, max_seconds, "s"),
        ("peak memory", cost.peak_bytes / 1e6, MAX_HARDENING_MB, "MB"),
    ]
    return [
        Row(
            f"{title}: {name}",
            hardened=f"{value:.1f} {unit}",
            target=f"{limit} {unit}",
            verdict=_verdict(value, limit),
        )
        for name, value, limit, unit in figures
    ]


def exposure_rows(result: Exposure) -> list[Row]:
    def row(measure: str, count: int) -> Row:
        return Row(measure, f"{result.total:,}", f"{count:,}", f"{count / result.total:.1%}")

    verdict = _verdict(result.ran_open / result.total, MAX_OPEN_SHARE)
    ran = row("memory instructions that ran with the long-term key", result.ran_open)
    return [
        ran._replace(target=f"{MAX_OPEN_SHARE:.1%}", verdict=verdict),
        row("those that direct calls could lead to", result.reachable),
    ]


def audit_rows(result: audit.Result) -> list[Row]:
    ratio = result.audit_seconds / result.cat_seconds
    return [
        Row(
            f"cat, then audit: {result.files:,} files, {result.total_bytes / 1e9:.1f} GB",
            f"{result.cat_seconds:.2f} s",
            f"{result.audit_seconds:.2f} s",
            _change(ratio),
            _change(MAX_AUDIT_RATIO),
            _verdict(ratio, MAX_AUDIT_RATIO),
        ),
        bytes_row(
            f"audit's peak memory: one tree, then {audit.COPIES}",
            result.peak_bytes,
            result.peak_bytes_of_copies,
            MAX_AUDIT_MEMORY_RATIO,
        ),
    ]


def render(rows: list[Row]) -> str:
    lines = [Row("measure", "stock", "hardened", "change [95% interval]", "at most"), *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    columns = list(zip("<>>>><", widths, strict=True))
    return "\n".join(
        "  ".join(
            f"{cell:{align}{width}}" for cell, (align, width) in zip(line, columns, strict=True)
        ).rstrip()
        for line in lines
    )
