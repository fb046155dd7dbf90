"""Writes the licences of what is linked into `harden` to the file that the argument names."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RULE = "=" * 79

INTRODUCTION = """\
Third-party software in harden

The harden program contains the software below. The files that it writes gain none of it.
`make notices` generates this file.
"""

DYNAMORIO = """\
DynamoRIO (https://dynamorio.org), the core library only

Its extensions, tools and bundled third-party libraries are not linked in. Files of the core also
carry copyrights of Determina Corp., Massachusetts Institute of Technology, Hewlett-Packard
Company, Derek Bruening, Arm Limited, Rivos, Inc. and the Foundation of Research and Technology,
Hellas, under the same terms."""

APACHE = "Used under the Apache License 2.0, whose text is in the file LICENSE"
NO_LICENCE_FILE = "The crate ships no licence file. Other sections quote the MIT License's terms."


def cargo(arguments: str) -> str:
    command = ["cargo", *arguments.split(), "--locked"]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def linked_crates() -> set[tuple[str, str]]:
    """Names and versions. Macros and build scripts leave none of their code in the program."""
    tree = cargo(
        "tree -p harden --edges normal,no-proc-macro --prefix none"
        " --target x86_64-unknown-linux-gnu"
    )
    return set(re.findall(r"^(\S+) v(\S+)", tree, re.MULTILINE))


def texts(folder: Path, pattern: str) -> list[str]:
    paths = (path for path in folder.iterdir() if re.match(pattern, path.name, re.IGNORECASE))
    return [path.read_text(encoding="utf-8").strip() for path in sorted(paths)]


def copyright_line(folder: Path) -> str | None:
    found = re.search(r"Copyright .*", (folder / "src/lib.rs").read_text(encoding="utf-8"))
    return found[0] if found else None


def dynamorio_sections(folder: Path) -> list[str]:
    licence = (folder / "License.txt").read_text(encoding="utf-8")
    primary = re.split(r"^=+\n", licence, flags=re.MULTILINE)[1]
    # The core includes these headers to recognise Valgrind's annotations.
    headers = [folder / "third_party/valgrind" / name for name in ("valgrind.h", "memcheck.h")]
    return [f"{DYNAMORIO}\n\n{primary.strip()}"] + [
        f"Valgrind's {header.name}, which DynamoRIO's core includes\n\n"
        + header.read_text(encoding="utf-8").partition("*/")[0].partition("\n")[2].strip("\n")
        for header in headers
    ]


def notices() -> str:
    linked = linked_crates()
    sections: list[str] = []
    apache = {"The Rust standard library (MIT OR Apache-2.0)"}
    users: dict[str, set[str]] = defaultdict(set)
    for crate in json.loads(cargo("metadata --format-version=1"))["packages"]:
        name, folder = crate["name"], Path(crate["manifest_path"]).parent
        if name == "dynamorio-sys":
            sections += dynamorio_sections(folder / "dynamorio")
        if crate["source"] is None or (name, crate["version"]) not in linked:
            continue
        title = f"{name} ({crate['license']})"
        quoted = texts(folder, "notice")
        if "Apache-2.0" in crate["license"].split(" OR ") and " AND " not in crate["license"]:
            apache.add(title)
        elif licences := texts(folder, "licen[cs]e|copying"):
            quoted += licences
        elif crate["license"] == "MIT" and (holder := copyright_line(folder)):
            quoted.append(f"{holder}\n\n{NO_LICENCE_FILE}")
        else:
            sys.exit(f"{folder}: has no licence file; use a crate that ships one")
        for text in quoted:
            users[text].add(title)
    sections.append("\n".join([APACHE, "", *sorted(apache)]))
    sections += sorted("\n".join([*sorted(names), "", text]) for text, names in users.items())
    return INTRODUCTION + "".join(f"\n{RULE}\n{section}\n" for section in sections)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(notices(), encoding="utf-8")
