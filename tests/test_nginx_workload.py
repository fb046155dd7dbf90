"""A workload protects the secrets in nginx's own memory too: cached sessions and ticket keys."""

import random
import shlex
import sys

import pytest

from tests.support import clients, product
from tests.support.nginx import NGINX, Nginx
from tests.support.nginx_workload import resume
from tests.support.processes import wait_until_asleep
from tests.support.product import ROOT

pytestmark = pytest.mark.usefixtures("protection_keys")


def ticket_key(folder, seed, size=80):
    path = folder / f"ticket-{seed}"
    path.write_bytes(random.Random(seed).randbytes(size))
    # The first 16 bytes are the key's name, which every ticket carries.
    path.with_suffix(".secret").write_bytes(path.read_bytes()[16:])
    return path


@pytest.fixture(scope="module")
def protected(hardened, authority, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workload")
    identity, ticket = authority.identity("ecdsa"), ticket_key(folder, 0)
    files = folder, authority.certificate, identity.certificate, identity.key, ticket
    module = shlex.join([sys.executable, "-m", "tests.support.nginx_workload"])
    workload = f"cd {shlex.quote(str(ROOT))} && {module} {{}} {shlex.join(map(str, files))}"
    return hardened(NGINX, "--run", workload, "--secret", f"file:{ticket}")


@pytest.mark.parametrize("sizes", [[80], [48, 80], [80, 80, 48, 80]])
def test_cached_master_secrets_and_ticket_keys(
    harden, hardened, protected, authority, tmp_path, sizes
):
    identity, ca = authority.identity("rsa"), authority.certificate
    tickets = [ticket_key(tmp_path, seed, size) for seed, size in enumerate(sizes, 1)]
    keys = "".join(f"ssl_session_ticket_key {ticket};" for ticket in tickets)
    http = f"""ssl_session_cache shared:other:2m; {keys}
               server {{ listen @front ssl; {identity.directives()} }}"""
    exposed = {}
    for name, binary in [("no workload", hardened(NGINX)), ("workload", protected)]:
        key_log, session = tmp_path / f"{name}.log", tmp_path / "session"
        with Nginx(binary, tmp_path / name, http, workers=2) as nginx:
            for options in (["-tls1_2", "-no_ticket"], ["-tls1_2"], ["-tls1_3"]):
                resume(nginx.port, ca, session, *options, "-keylogfile", key_log)
            nginx.reload(http)
            resume(nginx.port, ca, session, "-tls1_2", "-no_ticket", "-keylogfile", key_log)
            secrets = [identity.key, key_log, *(t.with_suffix(".secret") for t in tickets)]
            exposed[name] = []
            for pid in [nginx.master, *nginx.workers]:
                wait_until_asleep(pid)
                found = product.scan(harden, pid, *secrets)
                exposed[name] += found.exposures()
                assert found.open_keys == set()
    assert any("master secret" in line for line in exposed["no workload"])
    assert any("master secret" not in line for line in exposed["no workload"])
    assert exposed["workload"] == []


def test_other_users_of_shared_memory_work_as_before(protected, authority, tmp_path):
    identity, ca = authority.identity("ed25519"), authority.certificate
    http = f"""
        limit_req_zone $binary_remote_addr zone=requests:1m rate=10000r/s;
        limit_conn_zone $binary_remote_addr zone=connections:1m;
        proxy_cache_path cache keys_zone=cached:1m;
        upstream back {{ zone peers 64k; server @back; }}
        ssl_session_cache builtin:10 shared:small:32k;
        ssl_session_timeout 1s;
        ssl_session_tickets off;
        server {{ listen @back; }}
        server {{
            listen @front ssl; {identity.directives()}
            limit_req zone=requests burst=1000 nodelay; limit_conn connections 100; gzip on;
            location / {{ proxy_pass http://back; proxy_cache cached; proxy_cache_valid 1m; }}
        }}"""
    with Nginx(protected, tmp_path, http, workers=2) as nginx:
        for version in ["1.2", "1.3"] * 60:
            with clients.connect(nginx.port, clients.context(ca, version)) as connection:
                assert clients.get(connection) == b"hello\n"
        nginx.reload(http)
        resume(nginx.port, ca, tmp_path / "session", "-tls1_3")
