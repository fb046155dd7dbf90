"""ELF files that no linker would write."""

import struct
from collections.abc import Sequence
from enum import IntEnum

LOAD, DYNAMIC, NOTE, STACK = 1, 2, 4, 0x6474E551
SYMBOL_TABLE, STRING_TABLE = 2, 3
# Where the body lies, in the file and in memory. The program headers come before it.
BASE = 4 << 20


class Tag(IntEnum):
    NEEDED = 1
    HASH = 4
    STRTAB = 5
    SYMTAB = 6
    STRSZ = 10
    RPATH = 15
    DEBUG = 21
    RELRSZ = 35
    RELR = 36
    VERNEED = 0x6FFFFFFE


def elf(
    body: bytes = b"\xc3",
    *,
    segments: Sequence[tuple[int, int, int, int]] = (),
    dynamic: Sequence[tuple[int, int]] = (),
    sections: int = 0,
    zeroes: int = 0,
    entry: int = BASE,
) -> bytes:
    """A library whose first segment is executable, and maps `body` at BASE and then `zeroes`.

    Each further segment is a type, an offset, an address and a size. Each section is a string table
    that holds `body`.
    """
    table = b"".join(struct.pack("<QQ", *pair) for pair in [*dynamic, (0, 0)])
    padded = body + bytes(-len(body) % 8)
    at, end = BASE + len(padded), BASE + len(padded) + len(table)
    listed = [(LOAD, 0, 0, end), (DYNAMIC, at, at, len(table)), (STACK, 0, 0, 0), *segments]
    headers = bytearray()
    for number, (kind, offset, address, size) in enumerate(listed):
        flags, memory = 5 if kind == LOAD else 4, size + (0 if number else zeroes)
        headers += struct.pack("<IIQQQQQQ", kind, flags, offset, address, 0, size, memory, 4096)
    # The null section holds the count, which may be too large for the header.
    section = struct.pack("<4xI16xQQ24x", STRING_TABLE, BASE, len(body))
    described = struct.pack("<32xQ24x", sections) + section * (sections - 1) if sections else b""
    places = entry, 64, end if sections else 0
    counts = 64, 56, len(listed), 64, 0, min(sections, 1)
    header = struct.pack("<16sHHIQQQ4x6H", b"\x7fELF\2\1\1", 3, 62, 1, *places, *counts)
    return (header + headers).ljust(BASE, b"\0") + padded + table + described


def with_strings(strings: bytes, dynamic: Sequence[tuple[int, int]], rest: bytes = b"") -> bytes:
    """The same, with a dynamic string table at the start of the body."""
    return elf(strings + rest, dynamic=[(Tag.STRTAB, BASE), (Tag.STRSZ, len(strings)), *dynamic])
