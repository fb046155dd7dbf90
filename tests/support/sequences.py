"""Finds WRPKRU and XRSTOR sequences with no help from the product."""

import re
import struct
from pathlib import Path

from tests.support.processes import run

PAGE = 4096
PT_LOAD = PF_X = 1
PROGRAM_HEADER = struct.Struct("<IIQQQQQQ")

SEQUENCE = re.compile(rb"\x0f(?:\x01\xef|\xae[\x28-\x2f\x68-\x6f\xa8-\xaf])")
GATE = re.compile(rb"\x0f\x01\xef\x23\x05....\x3b\x05....\x74\x02\x0f\x0b", re.DOTALL)
GUARDED_XRSTOR = bytes.fromhex("0fae29 a900020000 7402 0f0b")


def system_library(soname: str) -> Path:
    return Path(run("cc", f"-print-file-name={soname}").decode().strip()).resolve()


def sequences(path: Path) -> list[tuple[int, str]]:
    """(file offset, kind) for each sequence in the pages that ld.so maps executable."""
    content = path.read_bytes()
    table, count = struct.unpack_from("<32xQ16xH", content)
    headers = content[table : table + count * PROGRAM_HEADER.size]
    memory, end = bytearray(), None
    offsets: list[int] = []
    for type_, flags, offset, address, _, stored, _, _ in PROGRAM_HEADER.iter_unpack(headers):
        if type_ != PT_LOAD or not flags & PF_X:
            continue
        lead = address % PAGE
        first, size = offset - lead, -(-(lead + stored) // PAGE) * PAGE
        if address - lead != end:
            memory += bytes(PAGE)
            offsets.append(0)
        memory += content[first : first + size].ljust(size, b"\0")
        offsets += range(first, first + size, PAGE)
        end = address - lead + size

    def kind(at: int) -> str:
        if GATE.match(memory, at):
            return "gate"
        return "guarded" if memory.startswith(GUARDED_XRSTOR, at) else "unsafe"

    starts = (match.start() for match in SEQUENCE.finditer(memory))
    return [(offsets[at // PAGE] + at % PAGE, kind(at)) for at in starts]
