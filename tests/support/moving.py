"""Runs installed programs before and after `harden move`, with all their libraries moved too."""

import collections
import glob
import json
import os
import random
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.support.processes import TIMEOUT, SetupError, run
from tests.support.product import ROOT

PATH = "/usr/bin:/usr/sbin:/bin:/sbin"
MOVING_TIMEOUT = 600
ENVIRONMENT = {
    "PATH": PATH,
    "LC_ALL": "C.UTF-8",
    "TZ": "UTC",
    "SOURCE_DATE_EPOCH": "1",
    **{f"GIT_{who}_NAME": "test" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "test@localhost" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_DATE": "@1 +0000" for who in ("AUTHOR", "COMMITTER")},
}

FILES = {
    "program.c": """int puts(const char *);
        static int steps(long n) { return n < 2 ? 0 : 1 + steps(n % 2 ? 3 * n + 1 : n / 2); }
        int main(int n, char **words) { while (n--) puts(words[steps(n) % 2]); }""",
    "lexer.re": '/*!re2c [a-z]+ "@" [0-9]{2,5} { return 1; } * { return 0; } */',
    "package.spec": "Name: a\nVersion: 1\nRelease: 1\nSummary: a\nLicense: a\n%description\n%name",
    "package/DEBIAN/control": "Package: a1\nVersion: 1\nArchitecture: all\nMaintainer: a\n"
    "Description: a",
    "page": ".TS\nbox; l n.\na\t1.5\n.TE\n.EQ\nx sup 2 over 3\n.EN\n.PS\nbox; arrow\n.PE\nend",
    "pairs": "a b b c a d d c",
    "table": "a\tb\tc\n\td",
    "terminal": "new|a terminal, am, cols#80, cup=\\E[%i%p1%d;%p2%dH,",
    "zones": "Rule R 2000 max - Mar lastSun 1:00 1:00 S\nRule R 2000 max - Oct lastSun 1:00 0 -\n"
    "Zone Z 1:00 R CE%sT",
}
MAKE_THE_REST = """set -e
    mkdir -p tree/a tree/empty; head -n 9 text >small; cp small tree/b; cp text tree/a/a
    sort text >sorted; sed '3~7d; 5~11s/a/b/' sorted | sort >other
    seq 1 9973 9999999 >numbers; truncate -s 1M zeros minix swap
    gcc -O1 -g -fPIC -save-temps=obj program.c -o program; ar rc program.a program.o
    cp program package; dpkg-deb --root-owner-group -Znone -b package package.deb
    groff -Z -Tps page >page.ps-input; groff -Z -Tascii page >page.tty-input
    xz -k --format=lzma small; minizip text.zip text
    openssl genpkey -algorithm rsa -out key.pem; openssl pkey -in key.pem -pubout -out public.pem
    mke2fs -q -t ext4 -d tree disk 2M; mkfs.cramfs tree cram; mkfs.minix minix; mkswap swap
"""


class Work(NamedTuple):
    program: str
    rest: str

    def __str__(self) -> str:
        return Path(self.program).name

    def find(self) -> Path:
        found = shutil.which(self.program, path=PATH) or max(glob.glob(self.program), default="")
        if not found.startswith("/"):
            raise SetupError(f"{self.program}: not found; install it")
        return Path(found)


class Outcome(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes
    files: dict[str, bytes]


def listed_work(name: str) -> list[Work]:
    lines = (ROOT / "tests/programs" / name).read_text().splitlines()
    return [Work(*line.partition(" ")[::2]) for line in lines if line and line[0] != "#"]


def _make_files(folder: Path) -> None:
    chance = random.Random(1)
    words = ["".join(chance.choices("abcdefgh", k=chance.randint(1, 7))) for _ in range(500)]
    text = "\n".join(" ".join(chance.choices(words, k=chance.randint(1, 9))) for _ in range(1000))
    for name, content in (FILES | {"text": text}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content + "\n")
    run("env", f"PATH={PATH}", "sh", "-c", MAKE_THE_REST, cwd=folder)


class Mover:
    """Both sides run under the same paths, so that their outputs can be compared whole."""

    def __init__(self, harden: Path, folder: Path) -> None:
        self._harden, self._folder = harden, folder
        self.libraries = folder / "moved-libraries"
        self.files = self.functions = 0
        self.reasons: collections.Counter[str] = collections.Counter()
        self.libraries.mkdir(parents=True)
        _make_files(folder / "files")

    def move(self, stock: Path, output: Path) -> None:
        command = [str(self._harden), "move", str(stock), "-o", str(output), "--format=json"]
        result = subprocess.run(command, capture_output=True, timeout=MOVING_TIMEOUT)
        if result.returncode:
            raise SetupError(result.stderr.decode(errors="replace"))
        report = json.loads(result.stdout)
        self.files += 1
        self.functions += report["functions"]
        self.reasons.update(left["reason"] for left in report["left"])

    def move_libraries_of(self, stock: Path) -> None:
        listing = subprocess.run(["ldd", stock], capture_output=True, text=True).stdout
        for soname, path in re.findall(r"(?m)^\t([^/\s]+) => (/\S+)", listing):
            if not (self.libraries / soname).exists():
                self.move(Path(path), self.libraries / soname)

    def before_and_after(self, work: Work) -> tuple[Outcome, Outcome]:
        stock, program = work.find(), self._folder / str(work)
        libraries = self._folder / "libraries"
        shutil.copy(stock, program)
        before = self._run(program, work.rest, libraries)
        self.move(stock, program)
        self.move_libraries_of(stock)
        libraries.symlink_to(self.libraries)
        try:
            return before, self._run(program, work.rest, libraries)
        finally:
            libraries.unlink()
            program.unlink()

    def _run(self, program: Path, rest: str, libraries: Path) -> Outcome:
        here = self._folder / "here"
        shutil.rmtree(here, ignore_errors=True)
        run("cp", "-a", self._folder / "files", here)
        own = {"P": str(program), "HOME": str(here), "LD_LIBRARY_PATH": str(libraries)}
        result = subprocess.run(
            ["sh", "-c", f"$P {rest}"],
            cwd=here,
            env=ENVIRONMENT | own,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT,
        )
        paths = (Path(folder, name) for folder, _, names in os.walk(here) for name in names)
        files = {str(path): path.read_bytes() for path in paths if path.is_file()}
        return Outcome(result.returncode, result.stdout, result.stderr, files)
