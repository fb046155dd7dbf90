"""`harden audit` on files, folders and processes."""

import contextlib
import mmap
import os
import random
import re
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from tests.support import installed
from tests.support.audit import WRPKRU, assemble, function, with_sequence
from tests.support.processes import run
from tests.support.programs import build

PAGE = 4096
SEQUENCE = ".byte 0x0f, 0x01, 0xef"
XRSTOR_OPERANDS = bytes(modrm for modrm in range(0xC0) if modrm >> 3 & 7 == 5)
PATTERN = re.compile(rb"\x0f(?:\x01\xef|\xae[" + re.escape(XRSTOR_OPERANDS) + rb"])")

IN_CODE = [
    ("instruction", "wrpkru"),
    ("instruction", "xrstor64 [rsp + 64]"),
    ("spans-instructions", "rol r15d, 15; add edi, ebp"),
    ("immediate", "mov eax, 0xef010f"),
    ("immediate", "movabs rax, 0x1129ae0f22334455"),
    ("displacement", "mov dword ptr [rbx + 0xef010f], 7"),
    ("displacement", "lea rax, [rip + 0xef010f]"),
    ("displacement", ".byte 0xe8; .long 0xef010f"),
    ("modrm-sib", "mov eax, [rdi + rcx + 0xef01]"),
]


def patch(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    return path


def drop_section_headers(path):
    return patch(patch(path, 0x28, bytes(8)), 0x3C, bytes(4))


def simple_scan(path):
    """Every match in the pages of an executable segment; None if this machine would not load it."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        kind, machine, table, count = struct.unpack_from("<16xHH12xQ16xH", data)
        if data[4] != 2 or machine != 62 or kind not in (2, 3):
            return None
        found = set()
        for index in range(count):
            segment, flags, offset, vaddr, size = struct.unpack_from(
                "<IIQQ8xQ", data, table + 56 * index
            )
            if segment == 1 and flags & 1 and size:
                start, end = offset // PAGE * PAGE, -(-(offset + size) // PAGE) * PAGE
                for match in PATTERN.finditer(data, start, end):
                    name = "wrpkru" if match[0] == WRPKRU else "xrstor"
                    found.add((match.start(), match.start() - offset + vaddr, name))
        return found


def test_agrees_with_a_simple_scanner_on_everything_installed(audit):
    paths = list(installed.elf_files())
    batches = (paths[start : start + 2000] for start in range(0, len(paths), 2000))
    files = [file for batch in batches for file in audit(*batch).files]
    assert [file["path"] for file in files] == list(map(str, paths))
    assert any(file["findings"] for file in files)
    for path, file in zip(paths, files, strict=True):
        if "debug information" in file.get("reason", ""):
            assert not re.search(rb"PROGBITS.* AX ", run("readelf", "-SW", path)), path
            continue
        found = {(f["offset"], f["vaddr"], f["kind"]) for f in file["findings"]}
        expected = simple_scan(path)
        assert file["status"] == ("skipped" if expected is None else "ok"), file
        assert found == (expected or set()), path


class TestClasses:
    @pytest.mark.parametrize("form", ["symbols", "stripped", "no sections", "no index", "long"])
    def test_in_code(self, audit, tmp_path, form):
        filler = ".rept 6000; add rax, 0x1234; .endr; " * (form == "long")
        source = "".join(function(f"f{n}", filler + body) for n, (_, body) in enumerate(IN_CODE))
        options = ["--no-eh-frame-hdr"] * (form == "no index")
        program = assemble(tmp_path / "program", source, *options)
        if form in ("stripped", "no index"):
            run("strip", program)
        if form == "no sections":
            drop_section_headers(program)
        result = audit(program)
        assert result.status == 1
        assert [f["class"] for f in result.findings] == [name for name, _ in IN_CODE]
        if form == "symbols":
            assert [f["function"] for f in result.findings] == [f"f{n}" for n in range(9)]

    def test_outside_code(self, audit, tmp_path):
        source = (
            f"{function('before', 'nop')}{SEQUENCE}; int3\n{function('after', 'nop')}"
            f".type inline, @object; inline: {SEQUENCE}; .size inline, 3\n"
            f"mystery: .byte 0x06; {SEQUENCE}\n"
            f".section .rodata; .type table, @object; table: {SEQUENCE}; .size table, 3"
        )
        program = assemble(tmp_path / "program", source, "-z", "noseparate-code")
        patch(program, PAGE - len(WRPKRU), WRPKRU)
        assert [(f["class"], f["function"], f["section"]) for f in audit(program).findings] == [
            ("padding", None, ".text"),
            ("data", "inline", ".text"),
            ("unknown", "mystery", ".text"),
            ("data", "table", ".rodata"),
            ("padding", None, None),
        ]

    def test_data_in_pages_of_its_own_is_clean(self, audit, tmp_path):
        result = audit(assemble(tmp_path / "program", f".section .rodata; {SEQUENCE}"))
        assert (result.status, result.findings) == (0, [])

    def test_the_listing_shows_the_bytes_among_their_neighbours(self, audit, tmp_path):
        body = "xor ecx, ecx; rol r15d, 15; add edi, ebp"
        program = assemble(tmp_path / "program", function("_ZN4hash5roundEi", body))
        (finding,) = audit(program).findings
        assert finding["function"] == "hash::round(int)"
        assert [(line["bytes"], line["text"]) for line in finding["listing"]] == [
            ("31c9", "xor ecx, ecx"),
            ("41c1c70f", "rol r15d, 0xf"),
            ("01ef", "add edi, ebp"),
            ("c3", "ret"),
        ]
        assert re.search(rb"c7\[0f\] +rol .*\n.*\[01 ef\] +add", audit.run(program).stdout)


def test_proven_gates_are_listed_and_pass(audit, tmp_path):
    gates = {
        "harden": "wrpkru; and eax, [rip + 64]; cmp eax, [rip + 64]; je 1f; ud2; 1:",
        "erim": "1: xor ecx, ecx; xor edx, edx; mov eax, 0x55555554; wrpkru;"
        " cmp eax, 0x55555554; jne 1b",
        "guarded-xrstor": "xrstor [rcx]; test eax, 0x200; jz 1f; ud2; 1:",
    }
    result = audit(assemble(tmp_path / "gates", "".join(map(function, gates, gates.values()))))
    assert [(f["safe"], f["gate"]) for f in result.findings] == [(True, name) for name in gates]
    assert result.status == 0


@pytest.mark.parametrize(
    ("hazard", "source", "options"),
    [
        ("executable-stack", "", "-z execstack"),
        ("writable-code", "", "-N"),
        ("text-relocations", "here: .quad here", "-shared -z notext"),
    ],
)
def test_a_hazard_fails_the_audit(audit, tmp_path, hazard, source, options):
    result = audit(assemble(tmp_path / "program", source, *options.split()))
    assert [found["kind"] for found in result.files[0]["hazards"]] == [hazard]
    assert (result.status, result.findings) == (1, [])
    assert audit("program", "--write-baseline=accepted").status == 0
    assert audit("program", "--baseline=accepted").status == 0


class TestFolders:
    def test_only_named_links_are_followed(self, audit, tmp_path):
        with_sequence(tmp_path / "outside/program")
        assemble(tmp_path / "tree/deep/clean", "")
        (tmp_path / "tree/notes").write_bytes(WRPKRU)
        os.mkfifo(tmp_path / "tree/pipe")
        for name, target in [("file", "../outside/program"), ("dir", "../outside"), ("loop", ".")]:
            (tmp_path / "tree" / name).symlink_to(target)
        result = audit("tree")
        assert (result.status, result.statuses) == (0, {"tree/deep/clean": "ok"})
        assert audit("tree/file", "tree/dir").statuses == {
            "tree/file": "ok",
            "tree/dir/program": "ok",
        }
        assert audit("tree/notes", "tree/pipe").statuses == {
            "tree/notes": "skipped",
            "tree/pipe": "error",
        }

    @pytest.mark.parametrize("glob", ["*.so", "vendor", "vendor/", "*/vendor/*", "tree/lib/v*"])
    def test_exclusion(self, audit, tmp_path, glob):
        with_sequence(tmp_path / "tree/lib/vendor/libx.so")
        assemble(tmp_path / "tree/lib/own", "")
        result = audit("tree", "--exclude", glob)
        assert (result.status, result.statuses) == (0, {"tree/lib/own": "ok"})

    def test_memory_does_not_grow_with_the_tree(self, harden, tmp_path):
        program = assemble(tmp_path / "program", "")
        peaks = []
        for folders in (range(10), range(10, 100)):
            for folder in (tmp_path / "tree" / str(number) for number in folders):
                folder.mkdir(parents=True)
                for number in range(300):
                    os.link(program, folder / f"{number:0200}")
            command = [harden, "audit", "--format=json", tmp_path / "tree"]
            run("time", "-f%M", "-o", tmp_path / "peak", *command)
            peaks.append(int((tmp_path / "peak").read_text()))
        # The added names alone would take 7,000 KB.
        assert peaks[1] - peaks[0] < 3000


class TestBadFiles:
    def test_each_is_one_error_and_the_rest_is_scanned(self, audit, tmp_path):
        whole = with_sequence(tmp_path / "tree/whole").read_bytes()
        for length in (4, 63, 100, PAGE + 1):
            (tmp_path / f"tree/cut-{length}").write_bytes(whole[:length])
        result = audit("tree", "missing")
        errors = [path for path, status in result.statuses.items() if status == "error"]
        assert (result.status, len(errors), len(result.files), len(result.findings)) == (2, 5, 6, 1)
        for path in errors:
            assert re.search(f"^harden: {path}: .+; .+", result.stderr, re.MULTILINE)

    def test_unreadable(self, harden, tmp_path):
        with_sequence(tmp_path / "file").chmod(0)
        (tmp_path / "folder").mkdir(mode=0)
        with_sequence(tmp_path / "readable")
        unprivileged = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
        command = [*unprivileged * (os.geteuid() == 0), harden, "audit", tmp_path]
        result = subprocess.run(command, capture_output=True, text=True)
        (tmp_path / "folder").rmdir()
        assert (result.returncode, result.stderr.count("Permission denied")) == (2, 2)
        assert result.stdout.endswith("1 file scanned: 1 unsafe sequence, 2 errors\n")

    def test_what_cannot_run_here_is_skipped(self, audit, tmp_path):
        program = with_sequence(tmp_path / "program")
        tree = tmp_path / "tree"
        patch(with_sequence(tree / "aarch64"), 18, b"\xb7")
        run("as", "-o", tree / "object", stdin=b"wrpkru\n")
        for width, machine in [("32", "elf_i386"), ("x32", "elf32_x86_64")]:
            run("as", f"--{width}", "-o", tmp_path / "narrow.o", stdin=b"wrpkru\n")
            run("ld", "-m", machine, tmp_path / "narrow.o", "-o", tree / machine)
        run("objcopy", "--only-keep-debug", program, tree / "by-objcopy")
        run("eu-strip", "-f", tree / "by-elfutils", program)
        result = audit(tree)
        assert (result.status, list(result.statuses.values())) == (0, ["skipped"] * 6)
        assert "nothing was scanned" in result.stderr

    def test_headers_that_the_loader_ignores_hide_nothing(self, audit, tmp_path):
        program = with_sequence(tmp_path / "program")
        table, count = struct.unpack_from("<40xQ12xH", program.read_bytes())
        for index in range(1, count):
            patch(program, table + 64 * index + 4, struct.pack("<I", 8))  # SHT_NOBITS
        assert len(audit(program).findings) == 1
        assert audit(patch(program, 4, b"\x01")).status == 2  # ELFCLASS32

    def test_random_damage_never_crashes(self, audit, tmp_path):
        source = "".join(function(f"_Z1f{n}v", body) for n, (_, body) in enumerate(IN_CODE))
        generator = random.Random(1)
        (tmp_path / "tree").mkdir()
        for strip in ([], ["-s"]):
            program = assemble(tmp_path / "lib", source, "-shared", "-znoseparate-code", *strip)
            original = program.read_bytes()
            used = [at for at in range(8, len(original) - 8, 4) if any(original[at : at + 8])]
            for number in range(1500):
                damaged = bytearray(original)
                for at in generator.sample(used, 4):
                    value = generator.choice([b"\xff" * 8, bytes(4), generator.randbytes(2)])
                    damaged[at : at + len(value)] = value
                (tmp_path / f"tree/{len(strip)}-{number}").write_bytes(damaged)
        result = audit("tree")
        assert (result.status, len(result.files)) == (2, 3000)


class TestBaseline:
    SOURCE = function("mix", "call _start; rol r15d, 15; add edi, ebp; lea rax, [rip + _start]")

    @pytest.mark.parametrize("options", [(), ("-s",)], ids=["symbols", "stripped"])
    def test_survives_a_rebuild_in_another_folder(self, audit, tmp_path, options):
        assemble(tmp_path / "old/lib/libx.so.1.0", self.SOURCE, *options)
        shifted = function("added", ".fill 5001, 1, 0x90") + self.SOURCE
        assemble(tmp_path / "new/root/lib/libx.so.1.1", shifted, *options)
        old = audit("old", "--write-baseline=accepted")
        new = audit(tmp_path / "new/root", "--baseline=accepted")
        assert (old.status, new.status, new.findings[0]["baselined"]) == (0, 0, True)
        assert old.findings[0]["offset"] != new.findings[0]["offset"]

    @pytest.mark.parametrize(
        ("name", "source", "accepted"),
        [
            ("x", function("mix", "rol r15d, 15; add edi, ebp; " * 2 + "nop"), [True, False]),
            ("x", function("early", "wrpkru") + SOURCE, [False, True]),
            ("x", SOURCE.replace("mix", "other"), [False]),
            ("x", SOURCE.replace("r15d", "r14d"), [False]),
            ("y", SOURCE, [False]),
        ],
        ids=["twin", "added", "other function", "other code", "other file"],
    )
    def test_does_not_hide_a_new_finding(self, audit, tmp_path, name, source, accepted):
        assemble(tmp_path / "old/x", self.SOURCE)
        assemble(tmp_path / "new" / name, source)
        audit("old", "--write-baseline=accepted")
        result = audit("new", "--baseline=accepted")
        assert (result.status, [f["baselined"] for f in result.findings]) == (1, accepted)

    @pytest.mark.parametrize(
        ("content", "cause"),
        [
            (None, "No such file"),
            ('{"schema": 1, "files": []}', "not a baseline"),
            ('{"schema": 2, "kind": "audit-baseline"}', "schema 2"),
            ('{"schema": 1, "kind": "audit-baseline", <<<<<<<', "damaged"),
        ],
    )
    def test_a_bad_one_is_refused(self, audit, tmp_path, content, cause):
        if content:
            (tmp_path / "accepted").write_text(content)
        result = audit.run(assemble(tmp_path / "clean", ""), "--baseline=accepted")
        assert (result.returncode, result.stdout) == (2, b"")
        assert re.search(f"accepted: .*{cause}.*--write-baseline", result.stderr.decode())

    def test_replaces_only_a_baseline_and_only_after_a_whole_audit(self, audit, tmp_path):
        program = with_sequence(tmp_path / "program")
        audit(program, "--write-baseline=accepted")
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        assert audit.run(program, "--write-baseline", program).returncode == 2
        assert audit.run("missing", "--write-baseline=accepted").returncode == 2
        assert audit.run(program, "--write-baseline=accepted").returncode == 0
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build(tmp_path_factory.mktemp("process") / "program", "code_in_memory.c")


class TestProcess:
    @staticmethod
    @contextlib.contextmanager
    def running(program, kind):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([program, kind], **pipes) as process:
            yield f"--pid={process.pid}", int(process.stdout.readline(), 16)

    @pytest.mark.parametrize("kind", ["execute-only", "straddling"])
    def test_anonymous_code(self, audit, program, kind):
        with self.running(program, kind) as (pid, address):
            result = audit(pid)
        files = {file["path"]: file for file in result.files}
        assert [f["vaddr"] for f in files["[anonymous]"]["findings"]] == [address]
        assert (result.status, files["[vdso]"]["status"]) == (1, "ok")
        assert "pkey_set" in [f["function"] for f in result.findings]

    def test_memory_is_read_and_not_the_file(self, audit, program):
        assert audit(program).findings == []
        with self.running(program, "patched") as (pid, address):
            (found,) = (f for f in audit(pid).findings if f["vaddr"] == address)
        assert (found["function"], found["class"]) == ("victim", "instruction")
        assert program.read_bytes()[found["offset"] :].startswith(b"\x90\x90\x90\xc3")

    def test_a_deleted_program(self, audit, program, tmp_path):
        copy = Path(shutil.copy(program, tmp_path))
        with self.running(copy, "patched") as (pid, address):
            copy.unlink()
            result = audit(pid)
        assert result.statuses[f"{copy} (deleted)"] == "ok"
        assert address in [f["vaddr"] for f in result.findings]

    @pytest.mark.parametrize("kind", ["writable", "aliased"])
    def test_writable_code(self, audit, program, kind):
        with self.running(program, kind) as (pid, address):
            hazards = [(h["kind"], h["vaddr"]) for f in audit(pid).files for h in f["hazards"]]
        assert hazards == [("writable-code", address)]

    def test_one_that_has_ended(self, audit):
        with subprocess.Popen(["true"]) as process:
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            result = audit(f"--pid={process.pid}")
        assert (result.status, result.statuses) == (2, {f"process {process.pid}": "error"})
