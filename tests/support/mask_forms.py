"""Makes seeded cases of instruction forms for `testbins/forms`, and reads their dumps.

A case is a leaf. Its caller loads every register before, then overwrites some, so that they are
dead in the case, and dumps them all.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from tests.support.instruction_forms import STATUS, Form

NAMES = ["ax", "cx", "dx", "bx", "sp", "bp", "si", "di"]
RAX, RBX, RSP, RBP, RSI, RDI = 0, 3, 4, 5, 6, 7
GENERAL = [number for number in range(16) if number != RSP]
CALLEE_SAVED = [RBX, RBP, 12, 13, 14, 15]
SIZES = {
    1: "byte",
    2: "word",
    4: "dword",
    8: "qword",
    10: "tbyte",
    16: "xmmword",
    32: "ymmword",
    64: "zmmword",
}

# As in `struct machine` and `struct form_case`.
WINDOW = 256
AT_WINDOW = 32 * 64
AT_GENERAL = AT_WINDOW + WINDOW
AT_OPMASKS = AT_GENERAL + 16 * 8
AT_FLAGS = AT_OPMASKS + 8 * 8
AT_IS_ALIAS = AT_FLAGS + 8
DUMP_SIZE = AT_FLAGS + 64
MEMORIES = ["stack", "heap", "global", "ordinary"]
NO_REGISTER, IN_FRAME, IN_GLOBAL = -1, -1, -2

POINTER_SHAPES = ["base", "base+index", "data as index", "data as base"]
FIXED_SHAPES = ["rsp", "rbp", "realigned", "slot", "rip"]


def general(number: int, size: int = 8) -> str:
    if number >= 8:
        return f"r{number}" + {1: "b", 2: "w", 4: "d"}.get(size, "")
    name = NAMES[number]
    return {1: name.removesuffix("x") + "l", 2: name, 4: f"e{name}"}.get(size, f"r{name}")


def vector(number: int, width: int) -> str:
    return {16: "xmm", 32: "ymm", 64: "zmm"}[width] + str(number)


@dataclass(frozen=True)
class Case:
    form: Form
    shape: str
    body: list[str]
    overwrites: list[str]
    # The numbers of a `struct form_case`.
    description: tuple[int, ...]

    @property
    def memories(self) -> list[str]:
        return {IN_FRAME: ["stack"], IN_GLOBAL: ["global"]}.get(self.description[0], MEMORIES)

    def __str__(self) -> str:
        return f"{self.form.template} ({self.form.size} bytes, {self.shape})"


class Builder:
    def __init__(self, form: Form, shape: str, chance: random.Random) -> None:
        self.form, self.shape, self.chance = form, shape, chance
        self.has_high_byte = "{h}" in form.template
        free = [*GENERAL[7:], RBP] if form.is_fixed else list(GENERAL)
        if form.calls:
            free = list(CALLEE_SAVED)
        if shape in ("rbp", "realigned"):
            free.remove(RBP)
        chance.shuffle(free)
        if self.has_high_byte:
            # No instruction that names one can have a REX prefix.
            free.sort(key=lambda number: number not in (RSI, RDI))
        self.pointer, self.number, *self.data = free[:5]
        count = 32 if form.needs.startswith("avx512") else 16
        self.vectors = chance.sample(range(count), 3)
        self.carrier = chance.choice([n for n in range(1, 16) if n not in self.vectors])
        self.alignment = form.size if form.is_aligned else 1
        self.offset = 64 + (chance.randrange(64) & -max(self.alignment, chance.choice([1, 8])))

    def instructions(self, address: str) -> list[str]:
        form, chance, (r, s, t) = self.form, self.chance, self.data
        x, y, z = self.vectors
        fields = {
            "m": f"{SIZES[form.size]} ptr [{address}]", "a": f"[{address}]",
            "r": general(r, form.size), "s": general(s, form.size), "A": general(RAX, form.size),
            "R": general(r), "S": general(s), "T": general(t),
            "b": general(r, 1), "w": general(r, 2), "e": general(r, 4),
            "x": vector(x, form.width), "y": vector(y, form.width), "z": vector(z, form.width),
            "X": vector(x, 16), "Y": vector(y, 16),
            "i": chance.randrange(128), "n": chance.randrange(1, 8), "d": chance.randrange(-8, 9),
            "h": chance.choice("abcd") + "h", "spare": AT_OPMASKS,
        }  # fmt: skip
        return self.neighbours(address) + form.template.format(**fields).split("; ")

    def neighbours(self, address: str) -> list[str]:
        """Accesses that overlap the operand, and leave the translator with things in mind."""
        lines = []
        for _ in range(0 if self.shape == "slot" else self.chance.choice([0, 0, 1, 2])):
            size = self.chance.choice([1, 2, 4, 8])
            near = f"[{address}{self.chance.randrange(-8, 9):+}]"
            other = general(self.data[2], size)
            choices = [f"mov {near},{other}", f"add {other},{near}", f"sub {near},{other}"]
            lines.append(self.chance.choice([*choices, f"movups {near},xmm{self.carrier}"]))
        return lines

    def through_pointer(self) -> tuple[list[str], tuple[int, ...]]:
        pointer, number, scale = self.pointer, self.number, self.chance.choice([1, 2, 4, 8])
        displacement = self.chance.choice([0, 0, 8, -3, 0x1238])
        if self.shape.startswith("data"):
            number = self.data[0]
        address = f"{general(pointer)}+{general(number)}*{scale}"
        if self.shape == "base":
            address, number = general(pointer), NO_REGISTER
        elif self.shape == "data as base":
            address, scale = f"{general(number)}+{general(pointer)}*1", 1
        body = self.instructions(f"{address}{displacement:+}")
        return body, (pointer, number, scale, displacement)

    def in_frame(self) -> tuple[list[str], tuple[int, ...]]:
        start = "rbp-256" if self.shape == "rbp" else "rsp"
        enter = [
            "push rbp",
            ".cfi_def_cfa_offset 16",
            ".cfi_offset rbp,-16",
            "mov rbp,rsp",
            ".cfi_def_cfa_register rbp",
        ]
        leave = ["leave", ".cfi_def_cfa rsp,8"]
        if self.shape == "rbp":
            enter.append("lea rsp,[rsp-256]")
        elif self.shape == "realigned":
            enter += ["sub rsp,256", "and rsp,-64", f"cmp {general(self.data[0])},0"]
        else:
            enter = ["lea rsp,[rsp-264]", ".cfi_def_cfa_offset 272"]
            leave = ["lea rsp,[rsp+264]", ".cfi_def_cfa_offset 8"]
        move, carrier, offsets = "vmovdqu", f"ymm{self.carrier}", range(0, WINDOW, 32)
        if self.shape == "slot":
            size, offsets = self.form.size, range(self.offset, self.offset + 1)
            move, carrier = (
                ("movups", f"xmm{self.carrier}")
                if size == 16
                else ("mov", general(self.number, size))
            )
        for at in offsets:
            place = f"[{start}+{at}]"
            enter += [
                f"{move} {carrier},[rip+forms_before+{AT_WINDOW + at}]",
                f"{move} {place},{carrier}",
            ]
            leave[:0] = [
                f"{move} {carrier},{place}",
                f"{move} [rip+forms_after+{AT_WINDOW + at}],{carrier}",
            ]
        if self.chance.random() < 0.5:
            # Or else the carrier would always be free for the translator.
            leave.insert(0, f"vmovdqu [rip+forms_after+{AT_OPMASKS + 32}],ymm{self.carrier}")
        return enter + self.instructions(f"{start}+{self.offset}") + leave, (IN_FRAME, 0, 0, 0)

    def overwrites(self) -> list[str]:
        chance = self.chance
        share = chance.choice([0, 0, 0.1, 0.5, 0.9])
        dead = [n for n in GENERAL if chance.random() < (share / 4 if n in self.data else share)]
        share = chance.choice([0, 0, 0.1, 0.5, 1])
        dead_vectors = [n for n in range(16) if chance.random() < share and n != self.vectors[0]]
        others = chance.choice([[], [], ["stc"], ["cmp eax,eax"]])
        if self.form.width == 16 and chance.random() < 0.5:
            others = [*others, "vzeroupper"]
        if self.form.calls:
            dead += [n for n in GENERAL if n not in CALLEE_SAVED]
            others = ["cmp eax,eax", "vzeroall"]
        return (
            [f"mov {general(n, 4)},0" for n in dead]
            + [f"vpxor xmm{n},xmm{n},xmm{n}" for n in dead_vectors]
            + others
        )

    def build(self) -> Case:
        if self.shape in POINTER_SHAPES:
            body, address = self.through_pointer()
        elif self.shape == "rip":
            body, address = (
                self.instructions(f"rip+forms_global+{self.offset}"),
                (IN_GLOBAL, 0, 0, 0),
            )
        else:
            body, address = self.in_frame()
        if self.form.calls and self.shape not in ("rsp", "rbp", "realigned"):
            body = ["push rax", ".cfi_def_cfa_offset 16", *body, "pop rcx", ".cfi_def_cfa_offset 8"]
        description = (*address, self.alignment, STATUS & ~self.form.undefined)
        return Case(self.form, self.shape, body, self.overwrites(), description)


def fits(form: Form, shape: str) -> bool:
    if shape == "slot":
        return form.size in (1, 2, 4, 8, 16) and not form.strays and not form.calls
    if shape == "rip":
        # A jump through a variable is taken to leave its function.
        return "jmp" not in form.template
    if shape.startswith("data"):
        return ";" not in form.template and "{h}" not in form.template
    # These frames are aligned to 16 bytes.
    return shape not in ("rsp", "rbp") or not form.is_aligned or form.size <= 16


def cases_of(form: Form, seed: str) -> list[Case]:
    """One through a pointer, and one in a place that the code names."""
    chance = random.Random(f"{seed} {form}")
    shapes = ([s for s in group if fits(form, s)] for group in (POINTER_SHAPES, FIXED_SHAPES))
    return [Builder(form, chance.choice(group), chance).build() for group in shapes]


def function(name: str, lines: list[str]) -> list[str]:
    return [f"{name}:", ".cfi_startproc", *lines, "ret", ".cfi_endproc"]


def transfers(is_wide: bool) -> Iterator[tuple[str, str, int]]:
    """Each register, with how to move it and its place in a `struct machine`."""
    yield from (("mov", general(n), AT_GENERAL + 8 * n) for n in GENERAL)
    if is_wide:
        yield from (("vmovdqu64", f"zmm{n}", 64 * n) for n in range(32))
        yield from (("kmovq", f"k{n}", AT_OPMASKS + 8 * n) for n in range(1, 4))
    else:
        yield from (("vmovdqu", f"ymm{n}", 64 * n) for n in range(16))


def shared_functions() -> list[str]:
    lines = function("callee", ["mov eax,42"])
    for is_wide in (False, True):
        loads = [f"{op} {name},[rip+forms_before+{at}]" for op, name, at in transfers(is_wide)]
        stores = [f"{op} [rip+forms_after+{at}],{name}" for op, name, at in transfers(is_wide)]
        lines += function(
            f"load_{is_wide}", [f"push [rip+forms_before+{AT_FLAGS}]", "popfq", *loads]
        )
        lines += function(
            f"dump_{is_wide}",
            [*stores, "pushfq", f"pop [rip+forms_after+{AT_FLAGS}]", "vzeroupper"],
        )
    return lines


def assembly(cases: list[Case]) -> str:
    lines = [".intel_syntax noprefix", ".text", *shared_functions()]
    table = [
        ".section .data.rel.ro",
        ".balign 8",
        ".globl forms_cases",
        ".hidden forms_cases",
        "forms_cases:",
    ]
    saved = [general(number) for number in CALLEE_SAVED] + ["rax"]
    for number, case in enumerate(cases):
        is_wide = case.form.needs.startswith("avx512")
        run = [f"push {name}; .cfi_adjust_cfa_offset 8" for name in saved]
        run += [
            f"call load_{is_wide}",
            f"call case_{number}",
            *case.overwrites,
            f"call dump_{is_wide}",
        ]
        run += [f"pop {name}; .cfi_adjust_cfa_offset -8" for name in reversed(saved)]
        lines += function(f"case_{number}", case.body) + function(f"run_{number}", run)
        table += [f".quad run_{number}", ".long " + ",".join(map(str, case.description))]
    return "\n".join([*lines, *table, '.section .note.GNU-stack,"",@progbits', ""])


def differences(expected: bytes, found: bytes) -> Iterator[str]:
    """What differs between two dumps, in words."""
    fields = [(f"vector {n}", 64 * n, 64) for n in range(32)]
    fields += [(f"window+{at}", AT_WINDOW + at, 8) for at in range(0, WINDOW, 8)]
    fields += [(general(n), AT_GENERAL + 8 * n, 8) for n in GENERAL]
    fields += [("opmasks and spare words", AT_OPMASKS, 64), ("flags", AT_FLAGS, 8)]
    for name, at, size in fields:
        right, wrong = (
            int.from_bytes(dump[at : at + size], "little") for dump in (expected, found)
        )
        if right != wrong:
            yield f"{name} is {wrong:#x}, not {right:#x}"
