"""No key, and no value derived from one, is in nginx's ordinary memory or registers.

Each check also runs on stock nginx, which must fail it: that shows that the scan would see a leak.
"""

import os
import socket

import pytest

from tests.support import clients, product
from tests.support.keys import openssl
from tests.support.nginx import NGINX, Nginx
from tests.support.processes import wait_until, wait_until_asleep
from tests.support.residue import KEY_FORMS, SESSION_FORMS, Build, s_client_options

MIN_SAMPLES = 20
MAX_SAMPLES = 200

every_key = pytest.mark.parametrize("algorithm", KEY_FORMS)
every_version = pytest.mark.parametrize("version", SESSION_FORMS)


@pytest.fixture(params=["stock", "hardened"])
def build(request, harden, hardened):
    if request.param == "stock":
        return Build(harden, NGINX, is_hardened=False)
    request.getfixturevalue("protection_keys")
    return Build(harden, hardened(NGINX), is_hardened=True)


def site(identity, extra=""):
    return f"server {{ listen @front ssl; {identity.directives()} {extra} }}"


@every_key
def test_at_rest(build, authority, tmp_path, algorithm):
    identity = authority.identity(algorithm)
    with Nginx(build.binary, tmp_path, site(identity)) as nginx:
        for pid in [nginx.master, *nginx.workers]:
            build.check_waiting(pid, [identity.key], KEY_FORMS[algorithm])


@every_key
@every_version
def test_during_and_after_connections(build, authority, tmp_path, algorithm, version):
    identity, ca = authority.identity(algorithm), authority.certificate
    key_log = tmp_path / "keys.log"
    secrets = [identity.key, key_log]
    options = s_client_options(version, key_log)
    with Nginx(build.binary, tmp_path, site(identity)) as nginx:
        [worker] = nginx.workers
        with clients.open_s_client(nginx.port, ca, *options):
            forms = KEY_FORMS[algorithm], SESSION_FORMS[version], "AES round keys", "GHASH"
            build.check_waiting(worker, secrets, *forms)
        session = tmp_path / "session"
        assert "\nNew, " in clients.s_client(nginx.port, ca, *options, "-sess_out", session)
        assert "\nReused, " in clients.s_client(nginx.port, ca, *options, "-sess_in", session)
        assert clients.curl(nginx.port, ca, "--tls-max", version) == b"hello\n"
        for pid in [worker, nginx.master]:
            build.check_waiting(pid, secrets, KEY_FORMS[algorithm])


@pytest.mark.parametrize(
    ("version", "option", "suite", "form"),
    [
        ("1.3", "-ciphersuites", "TLS_AES_128_GCM_SHA256", "GHASH"),
        ("1.3", "-ciphersuites", "TLS_CHACHA20_POLY1305_SHA256", "TLS 1.3 write key"),
        ("1.2", "-cipher", "ECDHE-RSA-AES128-GCM-SHA256", "GHASH"),
        ("1.2", "-cipher", "ECDHE-RSA-CHACHA20-POLY1305", "TLS 1.2 key block"),
        ("1.2", "-cipher", "ECDHE-RSA-AES256-SHA384", "AES decryption round keys"),
        ("1.2", "-cipher", "AES128-SHA", "AES decryption round keys"),
    ],
)
def test_other_cipher_suites(build, authority, tmp_path, version, option, suite, form):
    identity, key_log = authority.identity("rsa"), tmp_path / "keys.log"
    options = *s_client_options(version, key_log), option, suite
    with (
        Nginx(build.binary, tmp_path, site(identity)) as nginx,
        clients.open_s_client(nginx.port, authority.certificate, *options),
    ):
        build.check_waiting(nginx.workers[0], [identity.key, key_log], form)


@every_key
@every_version
def test_sampled_under_load(build, authority, tmp_path, algorithm, version):
    """Secrets on the stack or in registers show only while the worker is busy."""
    identity, key_log = authority.identity(algorithm), tmp_path / "keys.log"
    tls = clients.context(authority.certificate, version, key_log)
    with Nginx(build.binary, tmp_path, site(identity)) as nginx:
        (nginx.html / "file").write_bytes(os.urandom(50_000))
        [worker] = nginx.workers
        samples = []

        def enough():
            if not any(build.holds(found, SESSION_FORMS[version]) for found in samples):
                return False
            if not build.is_hardened:
                return True
            # A sample from inside the domain shows that the worker was caught at work.
            return len(samples) >= MIN_SAMPLES and any(found.open_keys for found in samples)

        with clients.load(nginx.port, tls, "/file"):
            wait_until(lambda: key_log.read_text().count("\n") > 2, "the first connection")
            while not enough():
                assert len(samples) < MAX_SAMPLES, "no sample caught the worker at work"
                samples.append(build.scan(worker, identity.key, key_log))
        for pid in [worker, nginx.master]:
            build.check_waiting(pid, [identity.key, key_log], KEY_FORMS[algorithm])


def test_after_reload(build, authority, tmp_path):
    old, new = authority.identity("rsa"), authority.identity("ecdsa")
    with Nginx(build.binary, tmp_path, site(old), workers=2) as nginx:
        nginx.reload(site(new))
        for pid in [nginx.master, *nginx.workers]:
            build.check_waiting(pid, [old.key, new.key], KEY_FORMS["ecdsa"])


def test_encrypted_key(build, authority, tmp_path):
    identity = authority.identity("rsa")
    key, password = tmp_path / "encrypted.key", tmp_path / "password"
    password.write_text(os.urandom(12).hex() + "\n")
    openssl("pkey", "-in", identity.key, "-aes256", "-passout", f"file:{password}", "-out", key)
    http = f"""server {{ listen @front ssl; ssl_password_file {password};
                         ssl_certificate {identity.certificate}; ssl_certificate_key {key}; }}"""
    with Nginx(build.binary, tmp_path, http) as nginx:
        assert clients.curl(nginx.port, authority.certificate) == b"hello\n"
        for pid in [nginx.master, *nginx.workers]:
            build.check_waiting(pid, [key], "RSA", options=(f"--passphrase=file:{password}",))


@pytest.mark.parametrize("version", [None, *SESSION_FORMS], ids=["first-record", *SESSION_FORMS])
def test_half_received_record_is_in_ordinary_memory(build, authority, tmp_path, version):
    """A peer's bytes stay away from the keys, so an over-read of its buffer reaches none."""
    payload = tmp_path / "payload"
    payload.write_bytes(os.urandom(500))
    with Nginx(build.binary, tmp_path, site(authority.identity("ecdsa"))) as nginx:
        [worker] = nginx.workers
        if version:
            tls = clients.connect(nginx.port, clients.context(authority.certificate, version))
            assert clients.get(tls) == b"hello\n"
            connection, header = socket.socket(fileno=tls.detach()), b"\x17\x03\x03"
        else:
            connection = socket.create_connection(("127.0.0.1", nginx.port))
            header = b"\x16\x03\x01"

        def look():
            wait_until_asleep(worker)
            return product.scan(build.harden, worker, payload)

        with connection:
            assert look().rows == []
            connection.sendall(header + (1000).to_bytes(2, "big") + payload.read_bytes())
            wait_until(lambda: look().rows, "nginx to read the record")
            found = look()
    assert found.exposed > 0
    assert found.protected == 0
