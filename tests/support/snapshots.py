"""Watches a process as the host of a confidential VM does: as 16-byte blocks that may repeat."""

import os
import re
from itertools import pairwise
from pathlib import Path

from tests.support import memory
from tests.support.processes import proc_file

BLOCK, PAGE = 16, 4096
ZEROS = bytes(PAGE)
# In the last byte of an entry of /proc/PID/pagemap: the page is present or swapped.
IN_USE = re.compile(rb"[\x40-\xff]")

History = tuple[bytes, ...]


class Observer:
    """Takes snapshots of writable and closed memory. An untouched page holds zeros."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._resident = ""
        self._pages: set[int] = set()
        self._snapshots: list[dict[int, bytes]] = []
        self.keyed_pages: set[int] = set()

    def look(self) -> None:
        resident = proc_file(self._pid, "smaps_rollup").splitlines()[1]
        if resident != self._resident:
            self._resident = resident
            self._find_pages()
        with Path(f"/proc/{self._pid}/mem").open("rb", buffering=0) as file:
            self._snapshots.append({at: os.pread(file.fileno(), PAGE, at) for at in self._pages})

    def _find_pages(self) -> None:
        with Path(f"/proc/{self._pid}/pagemap").open("rb", buffering=0) as file:
            for part in memory.mappings(self._pid):
                if (part.writable or part.closed) and part.resident:
                    first, end = part.start // PAGE, part.end // PAGE
                    flags = os.pread(file.fileno(), 8 * (end - first), 8 * first)[7::8]
                    pages = {part.start + PAGE * each.start() for each in IN_USE.finditer(flags)}
                    self._pages |= pages
                    if part.key:
                        self.keyed_pages |= pages

    def changing_blocks(self) -> dict[int, History]:
        """By address, the contents in each snapshot."""
        blocks = {}
        for page in self._pages:
            versions = [snapshot.get(page, ZEROS) for snapshot in self._snapshots]
            for offset in range(0, PAGE, BLOCK) if len(set(versions)) > 1 else ():
                history = tuple(version[offset : offset + BLOCK] for version in versions)
                if len(set(history)) > 1:
                    blocks[page + offset] = history
        return blocks


def pattern(history: History) -> tuple[int, ...]:
    """All that ciphertext shows: for each snapshot, the first in which the block was the same."""
    return tuple(map(history.index, history))


def recurs(history: History) -> bool:
    """Whether the block changes back to what it once was."""
    changes = sum(before != after for before, after in pairwise(history))
    return len(set(history)) <= changes
