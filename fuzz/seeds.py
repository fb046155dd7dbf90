"""Makes the first inputs of each target from real files, with the release build of harden."""

import gzip
import itertools
import os
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from tests.support import archives
from tests.support.audit import assemble, function
from tests.support.processes import run
from tests.support.product import ROOT, cached_profile, find_harden, has_protection_keys
from tests.support.testbins import SOURCES, Toy, build, build_library

# As in src/lib.rs.
SEPARATOR = b"\n--next file--\n"
STRAY = ROOT / "tests/programs/stray.c"
LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
LOG_MODE = "--on-violation=log"


def joined(*paths: Path) -> bytes:
    return SEPARATOR.join(path.read_bytes() for path in paths)


def hardened(stock: Path, *options: str | Path) -> Path:
    output = Path(tempfile.mkdtemp(dir=stock.parent)) / stock.name
    run(find_harden(), stock, "-o", output, *options, cwd=stock.parent)
    return output


def tiny_program(folder: Path) -> Path:
    return assemble(folder / "tiny", function("_ZN4keys4openEv", "wrpkru"), "-n")


def elf(folder: Path) -> Iterator[bytes]:
    yield joined(tiny_program(folder))
    for name in ("libdl.so.2", "libutil.so.1", "libBrokenLocale.so.1", "gconv/UTF-16.so"):
        yield joined(LIBRARIES / name)
    for flags in (
        "-DGATE -fcf-protection -Wl,-z,pack-relative-relocs,-rpath,$ORIGIN/lib",
        "-DREAL -mpku -mxsave -no-pie -Wl,--hash-style=sysv",
        "-DDATA -s -fno-plt -Wl,-z,noseparate-code",
    ):
        stock = build(folder / "stray", STRAY, *flags.split())
        yield joined(stock)
        if "REAL" not in flags:
            run(find_harden(), "degadget", stock, "-o", folder / "clean")
            yield joined(folder / "clean", stock)
        # Without section headers.
        whole = stock.read_bytes()
        yield whole[:40] + bytes(8) + whole[48:60] + bytes(4) + whole[64:]
    throws = build(folder / "throws.o", "-c", "-fPIC", SOURCES / "sandbox/throws.cc")
    yield joined(build_library(folder / "libthrows.so", throws))
    yield joined(build(folder / "holders", SOURCES / "traced/holders.c"))

    toy = Toy(folder, hardened)
    stock = build(folder / "user", SOURCES / "toy/driver.c", toy.library, f"-Wl,-rpath,{folder}")
    for options in ([], ["--mask"], ["--keyed-heap"]):
        output = hardened(stock, "--model", toy.model, *options)
        bundle = output.with_name("user.libs")
        yield joined(output, stock)
        yield joined(bundle / toy.library.name, toy.library, *bundle.glob("libharden*"))
    own = build(folder / "globals", SOURCES / "own/globals.c")
    for options in ([], ["--mask"]):
        yield joined(hardened(own, "--secret=file:key", "--run={} key", *options), own)


def archive(folder: Path) -> Iterator[bytes]:
    program = tiny_program(folder)
    members = {"./bin/program": program.read_bytes(), "folder/" * 20 + "a.skip": b"hi"}
    for form in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        yield archives.tar(members, form).rstrip(b"\0") + bytes(1024)
    plain = archives.tar(members)
    for compress in archives.COMPRESSIONS.values():
        yield compress(plain)
    # A decoder has given out its bytes before it meets the checksum, and these have none.
    yield run("zstd", "-19", "--no-check", stdin=plain)
    yield run("xz", "--check=none", "--delta", "--lzma2", stdin=plain)
    yield archives.tar({"blobs/layer": gzip.compress(plain, 0), "app.jar": b"PK\x03\x04"})
    for name in ("none", "gzip", "xz", "zstd"):
        yield joined(archives.build_deb(program, folder, name))
    for name in ("w9.gzdio", "w3.zstdio", "w.ufdio"):
        yield joined(package := archives.build_rpm(program, folder, name))
    cpio = run("rpm2cpio", package)
    yield cpio + bytes(100) + cpio + archives.zstd(cpio)
    os.truncate(program, 1 << 20)
    for style in ("gnu", "pax", "v7"):
        options = ["--sparse", program.name] if style != "v7" else ["demo.spec"]
        yield run("tar", "-cb1", f"--format={style}", *options, cwd=folder)


def profile(folder: Path) -> Iterator[bytes]:
    def trace(program: Path, *options: str) -> Path:
        output = Path(tempfile.mkdtemp(dir=folder)) / "profile"
        run(find_harden(), "trace", program, "-o", output, *options, cwd=folder)
        return output

    toy = Toy(folder, hardened, options=(LOG_MODE,))
    staged = toy.pair("missed.c").hardened
    library = cached_profile(toy.library)
    yield joined(library)
    yield joined(library, library)
    plain = Toy(Path(tempfile.mkdtemp(dir=folder)), hardened, "-O0")
    plain.pair("missed.c")
    yield joined(library, cached_profile(plain.library))

    (folder / "other").write_text("nothing that anybody would want to hide\n")
    holders = build(folder / "holders", SOURCES / "traced/holders.c")
    cases = ("heap", "frame", "global", "thread", "mapping", "stream", "sent")
    traces = [trace(holders, "--secret=file:key", f"--run={{}} {case}") for case in cases]
    pools = build(folder / "pools", SOURCES / "traced/pools.c")
    traces.append(trace(pools, "--secret=file:key", "--run={} bump"))
    guest = build_library(folder / "libguest.so", SOURCES / "sandbox/guest.c")
    host = build(folder / "host", SOURCES / "sandbox/host.c", guest, f"-Wl,-rpath,{folder}")
    sandbox = ("--sandbox", guest.name, "--run={} 100 heap stack")
    traces.append(trace(host, *sandbox))
    yield from (joined(*pair) for pair in itertools.pairwise(traces))

    if has_protection_keys():
        staged.run("use")
        confined = hardened(host, *sandbox, LOG_MODE)
        run(confined, "100", "shapes", "retained", "threads")
        yield from (joined(log, log) for log in folder.rglob("*.violations"))


def model(_: Path) -> Iterator[bytes]:
    for path in [*ROOT.glob("analysis/models/*.toml"), *SOURCES.glob("*/*.toml")]:
        yield joined(path)


def baseline(folder: Path) -> Iterator[bytes]:
    hazards = assemble(folder / "hazards", function("é", "wrpkru"), "-N", "-z", "execstack")
    for audited in (tiny_program(folder), hazards, LIBRARIES / "ld-linux-x86-64.so.2"):
        run(find_harden(), "audit", audited, "--write-baseline", folder / "baseline")
        yield joined(folder / "baseline")


MAKERS: dict[str, Callable[[Path], Iterator[bytes]]] = {
    maker.__name__: maker for maker in (elf, archive, profile, model, baseline)
}


def write(target: str, destination: Path) -> None:
    shutil.rmtree(destination, ignore_errors=True)
    destination.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        for number, seed in enumerate(MAKERS[target](Path(folder))):
            (destination / str(number)).write_bytes(seed)
