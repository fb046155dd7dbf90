"""What processes hold during a soak, and whether that stays flat."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median_low

from bench.footprint import rollup_bytes
from tests.support import memory, processes
from tests.support.processes import SetupError

FIFTHS = 5
# What each measure may gain, and how much more for each thread, whose allocator's arena and caches
# reach their peak only slowly.
SLACK = {
    "memory, kB": (192, 32),
    "keyed memory, kB": (64, 8),
    "mappings": (2, 1),
    "keyed mappings": (2, 0),
    "descriptors": (0, 0),
    "threads": (0, 0),
}


def usage(pid: int) -> Counter[str]:
    """Pages of files are left out: the kernel loads and drops those as it likes."""
    parts = memory.mappings(pid)
    if not parts:
        raise SetupError(f"process {pid} has ended")
    keyed = [part for part in parts if part.key]
    # The keyed heap maps each of its pages many times.
    keyed_bytes = sum(part.proportional if part.shared else part.resident for part in keyed)
    own_bytes = sum(rollup_bytes(pid, name) for name in ("Anonymous", "Pss_Shmem", "Swap"))
    figures = (
        own_bytes >> 10,
        keyed_bytes >> 10,
        len(parts),
        len(keyed),
        len(list(Path(f"/proc/{pid}/fd").iterdir())),
        len(processes.threads(pid)),
    )
    return Counter(dict(zip(SLACK, figures, strict=True)))


@dataclass
class History:
    """Samples of the same processes, each with the work that they had done by then."""

    unit: str
    samples: list[tuple[int, Counter[str]]] = field(default_factory=list)

    def add(self, work: int, pids: list[int]) -> None:
        self.samples.append((work, sum(map(usage, pids), Counter())))

    def fifths(self, measure: str) -> list[int]:
        """The median of each, so that a sample at a busy moment does not count."""
        values = [figures[measure] for _, figures in self.samples]
        bounds = (len(values) * index // FIFTHS for index in range(FIFTHS + 1))
        return [median_low(values[start:end]) for start, end in pairwise(bounds)]

    def leaks(self) -> Iterator[str]:
        """The first fifth is left out: caches and pools are still filling."""
        threads = self.fifths("threads")[0]
        for measure, (fixed, for_each) in SLACK.items():
            _, early, *_, late = self.fifths(measure)
            if late - early > (slack := fixed + for_each * threads):
                yield f"{measure} grew by {late - early:,}, and may by {slack:,}"

    def work(self) -> int:
        return self.samples[-1][0] - self.samples[0][0]
