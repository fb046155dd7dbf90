"""Looks into a running process of the test's own: its memory, and the registers of a thread."""

import contextlib
import ctypes
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import SetupError, proc_file

PTRACE_CONT, PTRACE_DETACH = 7, 17
PTRACE_GETREGSET, PTRACE_SEIZE, PTRACE_INTERRUPT = 0x4204, 0x4206, 0x4207
NT_PRSTATUS, NT_X86_XSTATE = 1, 0x202
RIP_OFFSET = 16 * 8
XSAVE_HEADER, XSAVE_PKRU_BIT = 512, 1 << 9

_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Mapping:
    start: int
    end: int
    writable: bool
    name: str
    resident: int
    key: int
    closed: bool
    shared: bool
    # Each resident page is divided among all that map it.
    proportional: int


def mappings(pid: int) -> list[Mapping]:
    entry = r"^(\w+)-(\w+) (...)(.) \S+ \S+ \d+ *([^\n]*)$.*?^Rss: +(\d+).*?^Pss: +(\d+).*?"
    # A machine without keys leaves out their line.
    entry += r"^(?:ProtectionKey: +(\d+)|VmFlags)"
    found = re.findall(entry, proc_file(pid, "smaps"), re.M | re.S)
    return [
        Mapping(
            int(start, 16),
            int(end, 16),
            "w" in access,
            Path(name).name,
            int(rss) << 10,
            int(key or 0),
            access == "---",
            sharing == "s",
            int(pss) << 10,
        )
        for start, end, access, sharing, name, rss, pss, key in found
    ]


def find(pid: int, needle: bytes) -> list[tuple[int, int]]:
    """The address and the protection key of each copy."""
    found = []
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        for part in mappings(pid):
            with contextlib.suppress(OSError, OverflowError):
                size = part.end - part.start if part.resident else 0
                contents = os.pread(memory.fileno(), size, part.start)
                starts = re.finditer(re.escape(needle), contents)
                found += [(part.start + match.start(), part.key) for match in starts]
    return found


def _ptrace(request: int, pid: int, address: int = 0, data: int = 0) -> None:
    if _libc.ptrace(request, pid, ctypes.c_void_p(address), ctypes.c_void_p(data)):
        raise SetupError(f"ptrace: {os.strerror(ctypes.get_errno())}")


def _registers(pid: int, kind: int) -> bytes:
    buffer = ctypes.create_string_buffer(1 << 14)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), len(buffer))
    _ptrace(PTRACE_GETREGSET, pid, kind, ctypes.addressof(vector))
    return buffer.raw[: vector[1]]


def _stop(pid: int) -> None:
    _ptrace(PTRACE_INTERRUPT, pid)
    # Anything but the interruption itself is a signal to pass on.
    while not (status := os.waitpid(pid, 0)[1]) >> 16:
        _ptrace(PTRACE_CONT, pid, data=os.WSTOPSIG(status))


def sample(pid: int, pkru_offset: int) -> Iterator[tuple[int, int]]:
    """The instruction pointer and PKRU, each time that the caller asks."""
    _ptrace(PTRACE_SEIZE, pid)
    try:
        while True:
            _stop(pid)
            state = _registers(pid, NT_X86_XSTATE)
            is_saved = struct.unpack_from("Q", state, XSAVE_HEADER)[0] & XSAVE_PKRU_BIT
            pkru = struct.unpack_from("I", state, pkru_offset)[0] if is_saved else 0
            rip = struct.unpack_from("Q", _registers(pid, NT_PRSTATUS), RIP_OFFSET)[0]
            _ptrace(PTRACE_CONT, pid)
            yield rip, pkru
    finally:
        _stop(pid)
        _ptrace(PTRACE_DETACH, pid)
