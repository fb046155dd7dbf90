"""`--sandbox` on the distribution's programs, with work that their workloads did not do."""

import http.client
import json
import random
import shlex
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import clients, product
from tests.support.gzip_workload import GZIP, fetch
from tests.support.keyless import FALLBACK, build_key_filter
from tests.support.nginx import NGINX, Nginx
from tests.support.processes import TIMEOUT, run, wait_until_asleep
from tests.support.product import ROOT
from tests.support.zipping import MINIUNZIP, MINIZIP, sample, workloads

DPKG_DEB, XZ = Path("/usr/bin/dpkg-deb"), Path("/usr/bin/xz")
CONTROL = "Package: sample\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n"


def loads_its_copy(output, soname):
    return f"{output}.libs/{soname}" in run("ldd", output).decode()


@pytest.mark.parametrize("keys", ["with keys", "without"])
def test_minizip_round_trips(hardened, tmp_path, tmp_path_factory, keys):
    options = workloads(tmp_path_factory.getbasetemp() / "zipping")
    zipper, unzipper = (hardened(p, *options[p], *FALLBACK) for p in (MINIZIP, MINIUNZIP))
    through = [build_key_filter(tmp_path)] if keys == "without" else []
    assert loads_its_copy(zipper, "libz.so.1")
    data = sample(3_000_000)
    (tmp_path / "data").write_bytes(data)
    (tmp_path / "out").mkdir()
    for level in ("-9", "-0"):
        run(*through, zipper, "-o", level, "a.zip", "data", cwd=tmp_path)
        assert zipfile.ZipFile(tmp_path / "a.zip").read("data") == data
        run(*through, unzipper, "-o", "a.zip", "-d", "out", cwd=tmp_path)
        assert (tmp_path / "out/data").read_bytes() == data


def package(folder, size):
    (folder / "DEBIAN").mkdir(parents=True)
    (folder / "DEBIAN/control").write_text(CONTROL)
    (folder / "data").write_bytes(sample(size))
    return folder


def test_dpkg_deb_on_libzstd(protection_keys, hardened, tmp_path):
    small, large = package(tmp_path / "small", 9000), package(tmp_path / "large", 9_000_000)
    workload = (
        f"cd {shlex.quote(str(tmp_path))} && {{}} -Zzstd -b {small.name} && {{}} -c small.deb"
    )
    output = hardened(DPKG_DEB, "--sandbox", "libzstd.so.1", "--run", workload)
    assert loads_its_copy(output, "libzstd.so.1")
    run(output, "-Zzstd", "-z5", "--threads-max=3", "-b", large, tmp_path / "large.deb")
    for number, program in enumerate((DPKG_DEB, output)):
        run(program, "-x", tmp_path / "large.deb", tmp_path / str(number))
        assert (tmp_path / f"{number}/data").read_bytes() == (large / "data").read_bytes()


def test_xz_with_the_librarys_threads(protection_keys, hardened):
    output = hardened(XZ, "--sandbox", "liblzma.so.5", "--run", "seq 999 | {} -T2 -1 | {} -T2 -d")
    data = sample(4_000_000)
    packed = run(output, "-T3", "-0", stdin=data)
    assert packed == run(XZ, "-T3", "-0", stdin=data)
    assert run(output, "-T3", "-d", stdin=packed) == data


def test_nginx_compresses_with_its_keys_protected(
    protection_keys, harden, hardened, authority, tmp_path
):
    module = [sys.executable, "-m", "tests.support.gzip_workload"]
    folder = shlex.quote(str(tmp_path / "workload"))
    workload = f"cd {shlex.quote(str(ROOT))} && {shlex.join(module)} {{}} {folder}"
    output = hardened(NGINX, "--sandbox", "libz.so.1", "--run", workload)
    report = json.loads(run(harden, "show", output, "--format=json"))
    assert 0 < len(report["sandbox"]["loans"]) < report["sandbox"]["withheld_sites"]

    identity, tls = authority.identity("rsa"), clients.context(authority.certificate)
    settings = f"""{GZIP} gzip_comp_level 4; gzip_proxied any;
        server {{ listen @back; gzip off; }}
        server {{
            listen @front ssl; {identity.directives()}
            location /proxied/ {{ proxy_pass http://@back/; }}
            location /streamed/ {{ proxy_pass http://@back/; proxy_buffering off; }}
            location /included/ {{ alias html/; ssi on; ssi_types *; }}
            location /fixed {{ return 200 "{"text " * 50}$remote_addr"; }}
        }}"""
    generator = random.Random(1)
    pages = {f"page{size}": sample(size) for size in (30, 900, 5000, 70_000, 3_000_000)}
    exposed = {}
    for binary in (NGINX, output):
        with Nginx(binary, tmp_path / str(len(exposed)), settings, workers=2) as nginx:
            for name, page in pages.items():
                (nginx.html / name).write_bytes(page)
            for _ in range(2):
                address = ("localhost", nginx.port)
                connection = http.client.HTTPSConnection(*address, context=tls, timeout=TIMEOUT)
                for name, page in generator.sample(list(pages.items()), len(pages)):
                    for place in ("", "proxied/", "streamed/", "included/"):
                        assert fetch(connection, f"/{place}{name}") == page
                assert fetch(connection, "/fixed").endswith(b"text 127.0.0.1")
                connection.close()
                nginx.reload(settings)
            exposed[binary] = []
            for pid in [nginx.master, *nginx.workers]:
                wait_until_asleep(pid)
                exposed[binary] += product.scan(harden, pid, identity.key).exposures()
    assert exposed[NGINX]
    assert not exposed[output]
