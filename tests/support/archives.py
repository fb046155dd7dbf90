"""Builds archives and packages in each format that `harden audit` reads."""

import bz2
import gzip
import io
import lzma
import tarfile
from collections.abc import Callable
from pathlib import Path

from tests.support.processes import run

Compress = Callable[[bytes], bytes]


def zstd(data: bytes) -> bytes:
    return run("zstd", "-c", stdin=data)


def in_halves(compress: Compress, between: bytes = b"") -> Compress:
    return lambda data: compress(data[:5000]) + between + compress(data[5000:])


COMPRESSIONS: dict[str, Compress] = {
    "none": bytes,
    "gzip": in_halves(gzip.compress),
    "gzip with padding": lambda data: gzip.compress(data) + bytes(700),
    "bzip2": in_halves(bz2.compress),
    "xz": in_halves(lzma.compress),
    "xz for x86": lambda data: run("xz", "--x86", "--lzma2", "--check=sha256", stdin=data),
    "lzma": lambda data: lzma.compress(data, lzma.FORMAT_ALONE),
    "lzip": lambda data: run("lzip", stdin=data),
    "zstd": in_halves(zstd, between=b"\x50\x2a\x4d\x18\x02\0\0\0ab"),
}

RPM_SPEC = """\
Name: demo
Version: 1
Release: 1
Summary: A program with a sequence
License: MIT
%description
%install
install -D {program} %buildroot/usr/bin/program
ln -s program %buildroot/usr/bin/link
%files
/usr/bin/*
"""


def tar(members: dict[str, bytes], form: int = tarfile.PAX_FORMAT) -> bytes:
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=form) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return stream.getvalue()


def build_deb(program: Path, folder: Path, compression: str) -> Path:
    root = folder / "root"
    run("install", "-D", program, root / "usr/bin/program")
    run("install", "-d", root / "DEBIAN")
    fields = "Package: demo\nVersion: 1\nArchitecture: amd64\nMaintainer: a\nDescription: b\n"
    (root / "DEBIAN/control").write_text(fields)
    run("dpkg-deb", f"-Z{compression}", "--build", root, folder / "demo.deb")
    return folder / "demo.deb"


def build_rpm(program: Path, folder: Path, compression: str) -> Path:
    (folder / "demo.spec").write_text(RPM_SPEC.format(program=program))
    macros: dict[str, Path | str] = dict.fromkeys(
        ["_topdir", "_rpmdir", "_dbpath", "_tmppath"], folder
    )
    macros |= {"_rpmfilename": "demo.rpm", "_binary_payload": compression}
    macros |= {"__os_install_post": "%{nil}", "_build_id_links": "none"}
    definitions = [f"--define={name} {value}" for name, value in macros.items()]
    run("rpmbuild", "-bb", *definitions, folder / "demo.spec")
    return folder / "demo.rpm"
