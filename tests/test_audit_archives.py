"""`harden audit` on packages, archives and container images."""

import gzip
import random
import tarfile

import pytest

from tests.support.archives import COMPRESSIONS, build_deb, build_rpm, tar, zstd
from tests.support.audit import assemble, function, with_sequence
from tests.support.processes import run

MEGABYTE = 1 << 20


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return with_sequence(tmp_path_factory.mktemp("archived") / "program")


@pytest.fixture
def audit_bytes(audit, tmp_path):
    def call(data, *options, name="archive"):
        (tmp_path / name).write_bytes(data)
        return audit(name, *options)

    return call


@pytest.mark.parametrize(
    ("build", "compression"),
    [(build_deb, name) for name in ("none", "gzip", "xz", "zstd")]
    + [(build_rpm, f"w{name}dio") for name in (".uf", "9.gz", "9.bz", "2.xz", "2.lz", "3.zst")],
)
def test_a_package_reads_as_its_files_do(audit, audit_bytes, program, tmp_path, build, compression):
    package = build(program, tmp_path, compression)
    result = audit(package.name)
    assert (result.status, result.statuses) == (1, {f"{package.name}!/usr/bin/program": "ok"})
    assert result.files[0]["package"] == package.name
    run("install", "-D", program, tmp_path / "unpacked/usr/bin/program")
    assert result.findings == audit("unpacked").findings
    assert audit_bytes(package.read_bytes()[:-150]).status == 2


@pytest.mark.parametrize("name", COMPRESSIONS)
def test_compressions(audit, audit_bytes, program, name):
    compressed = COMPRESSIONS[name](tar({"./bin/program": program.read_bytes(), "notes": b"hi"}))
    result = audit_bytes(compressed)
    assert (result.status, result.statuses) == (1, {"archive!/bin/program": "ok"})
    assert audit("-", stdin=compressed).findings == result.findings
    cut = audit_bytes(compressed[: len(compressed) // 4])
    assert (cut.status, cut.statuses) == (2, {"archive": "error"})


@pytest.mark.parametrize(("compress", "at"), [(gzip.compress, -8), (zstd, -1)])
def test_a_wrong_checksum_is_an_error(audit_bytes, compress, at):
    damaged = bytearray(compress(tar({"notes": b"hi"})))
    damaged[at] ^= 1
    assert audit_bytes(damaged).statuses == {"archive": "error"}


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_and_appended_archives(audit_bytes, program, form):
    name = "folder/" * 20 + "program"
    result = audit_bytes(tar({"first": b"1"}, form) + tar({name: program.read_bytes()}, form))
    assert result.statuses == {f"archive!/{name}": "ok"}


def test_a_container_image(audit_bytes, program):
    def image(layer):
        files = tar({"usr/bin/program": program.read_bytes(), "etc/.wh.old": b""})
        return tar({"index.json": b"{}", f"blobs/sha256/{layer}": gzip.compress(files)})

    result = audit_bytes(image("aa"), "--write-baseline=accepted", name="1.tar")
    assert result.statuses == {"1.tar!/blobs/sha256/aa!/usr/bin/program": "ok"}
    assert audit_bytes(image("bb"), name="2.tar").status == 1
    assert audit_bytes(image("bb"), "--baseline=accepted", name="2.tar").status == 0
    assert audit_bytes(image("bb"), "--exclude=/usr/bin").status == 0


def test_a_large_member(audit, audit_bytes, tmp_path):
    source = f".fill {20 * MEGABYTE}, 1, 0xcc\n{function('late', 'wrpkru')}"
    large = assemble(tmp_path / "large", source)
    result = audit_bytes(zstd(tar({"large": large.read_bytes()})))
    assert result.findings == audit(large).findings != []


@pytest.mark.parametrize(("form", "status"), [("gnu", 1), ("pax", 2)])
def test_a_sparse_member_is_never_passed_over(audit, program, tmp_path, form, status):
    run("cp", program, tmp_path)
    run("truncate", "--size=1M", tmp_path / "program")
    run("tar", "--sparse", f"--format={form}", "-cf", "archive", "program", cwd=tmp_path)
    assert audit("archive").status == status


def test_a_bad_member_is_one_error_and_the_rest_is_scanned(audit_bytes, program):
    whole = program.read_bytes()
    members = {"cut": whole[:100], "inner": tar({"x": whole})[:2000], "whole": whole}
    assert audit_bytes(gzip.compress(tar(members))).statuses == {
        "archive!/cut": "error",
        "archive!/inner": "error",
        "archive!/whole": "ok",
    }


def test_what_is_not_read_is_said(audit, audit_bytes, tmp_path):
    assert audit_bytes(b"PK\x03\x04", name="app.jar").statuses == {"app.jar": "error"}
    assert audit(".").statuses == {"./app.jar": "skipped"}
    assert audit_bytes(b"<html>Not found</html>", name="demo.deb").status == 2
    assert audit("-").status == 2


def test_zeroes_at_the_start_are_an_empty_archive_or_damage(audit_bytes, program):
    assert audit_bytes(tar({}), name="a.tar").statuses == {"a.tar": "skipped"}
    wiped = bytes(512) + tar({"program": program.read_bytes()}, tarfile.GNU_FORMAT)[512:]
    assert audit_bytes(wiped, name="a.tar").statuses == {"a.tar": "error"}
    assert audit_bytes(zstd(bytes(17 * MEGABYTE)), name="a.tar.zst").status == 2


def test_an_initial_ram_disk(audit_bytes, program, tmp_path):
    cpio = run("rpm2cpio", build_rpm(program, tmp_path, "w9.gzdio"))
    result = audit_bytes(cpio + bytes(100) + cpio + zstd(cpio))
    assert [file["path"] for file in result.files] == ["archive!/usr/bin/program"] * 3


def test_names_lead_nowhere(audit_bytes, program, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    large = program.read_bytes() + bytes(9 * MEGABYTE)
    result = audit_bytes(tar({"../escaped": large, str(tmp_path / "absolute"): large}))
    assert len(result.findings) == 2
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["archive", "temporary"]


def test_random_damage_never_crashes(audit, program, tmp_path):
    plain = tar({"program": program.read_bytes()})
    samples = [compress(plain) for compress in COMPRESSIONS.values()]
    samples += [build_deb(program, tmp_path, "none").read_bytes()]
    samples += [build_rpm(program, tmp_path, "w.ufdio").read_bytes()]
    generator = random.Random(1)
    (tmp_path / "tree").mkdir()
    for number, sample in enumerate(samples * 100):
        damaged = bytearray(sample)
        for at in generator.sample([at for at, byte in enumerate(sample) if byte], 3):
            damaged[at] = generator.randrange(256)
        (tmp_path / f"tree/{number}").write_bytes(damaged)
    assert audit("tree").status == 2


class TestLimits:
    def test_a_stated_size_is_refused_before_any_of_it_is_read(self, audit_bytes):
        member = tarfile.TarInfo("huge")
        member.size = (8 << 30) + 1
        result = audit_bytes(gzip.compress(member.tobuf()))
        assert (result.status, result.statuses) == (2, {"archive": "error"})
        assert "--max-unpacked" in result.stderr

    def test_small_members_add_up_across_levels(self, audit_bytes):
        inner = zstd(tar({"zeroes": bytes(MEGABYTE)}))
        outer = tar(dict.fromkeys("abcdef", inner))
        assert audit_bytes(outer, "--max-unpacked=4M").statuses == {"archive": "error"}
        assert audit_bytes(outer, "--max-unpacked=8M").status == 0

    def test_a_stream_that_states_no_size(self, audit_bytes, program):
        padded = gzip.compress(program.read_bytes() + bytes(2 * MEGABYTE))
        assert audit_bytes(padded).status == 1
        assert "--max-unpacked" in audit_bytes(padded, "--max-unpacked=1M").stderr

    def test_an_endless_name(self, audit_bytes):
        result = audit_bytes(zstd(tar({"n" * 17 * MEGABYTE: b""}, tarfile.GNU_FORMAT)))
        assert "header is too large" in result.stderr

    def test_nesting(self, audit_bytes, program):
        nested = program.read_bytes()
        for _ in range(5):
            nested = gzip.compress(tar({"inner": nested}))
        assert audit_bytes(nested).status == 1
        result = audit_bytes(tar({"inner": nested}))
        assert (result.status, len(result.files)) == (2, 1)
        assert "--max-depth" in result.stderr
        assert audit_bytes(tar({"inner": nested}), "--max-depth=11").status == 1
