"""Apache with mod_ssl and the event MPM works as before, and keeps no key in ordinary memory.

Each scan also runs on stock Apache, which must fail it: that shows that the scan would see a leak.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import apache_workload, clients, product
from tests.support.accounts import run_line
from tests.support.apache import APACHE, WITH_SSL, Apache, site
from tests.support.keys import Identity, openssl
from tests.support.nginx_workload import resume
from tests.support.processes import SetupError, run, wait_until
from tests.support.residue import KEY_FORMS, SESSION_FORMS, Build, s_client_options

MIN_SAMPLES = 5
MAX_SAMPLES = 200

every_version = pytest.mark.parametrize("version", SESSION_FORMS)


@pytest.fixture
def binary(hardened, protection_keys):
    return hardened(APACHE, *WITH_SSL)


@pytest.fixture(params=["stock", "hardened"])
def build(request, harden):
    if request.param == "stock":
        return Build(harden, APACHE, is_hardened=False)
    return Build(harden, request.getfixturevalue("binary"), is_hardened=True)


@pytest.mark.parametrize("algorithm", KEY_FORMS)
def test_no_secret_is_exposed_at_rest_or_by_connections(build, authority, tmp_path, algorithm):
    identity, ca = authority.identity(algorithm), authority.certificate
    key_log, session = tmp_path / "keys.log", tmp_path / "session"
    secrets = [identity.key, key_log]
    with Apache(build.binary, tmp_path, site(identity)) as apache:
        [child] = apache.children
        build.check_waiting(child, [identity.key], KEY_FORMS[algorithm])
        for version, form in SESSION_FORMS.items():
            options = s_client_options(version, key_log)
            assert "\nNew, " in clients.s_client(apache.port, ca, *options, "-sess_out", session)
            assert "\nReused, " in clients.s_client(apache.port, ca, *options, "-sess_in", session)
            with clients.open_s_client(apache.port, ca, *options):
                assert build.holds(build.scan(child, *secrets), form)
        for pid in [child, apache.parent]:
            assert build.holds(build.scan(pid, *secrets), KEY_FORMS[algorithm])


@pytest.mark.parametrize(("algorithm", "version"), [("rsa", "1.3"), ("ecdsa", "1.2")])
def test_no_secret_is_exposed_under_load(build, authority, tmp_path, algorithm, version):
    identity, key_log = authority.identity(algorithm), tmp_path / "keys.log"
    tls = clients.context(authority.certificate, version, key_log)
    with Apache(build.binary, tmp_path, site(identity)) as apache:
        apache.publish("file", os.urandom(50_000))
        [child] = apache.children
        samples = []

        def enough():
            if not any(build.holds(found, SESSION_FORMS[version]) for found in samples):
                return False
            # A sample from inside the domain shows that a thread was caught at work.
            caught = any(found.open_keys for found in samples)
            return not build.is_hardened or (caught and len(samples) >= MIN_SAMPLES)

        with clients.load(apache.port, tls, "/file"):
            wait_until(lambda: key_log.read_text().count("\n") > 2, "the first connection")
            while not enough():
                assert len(samples) < MAX_SAMPLES, "no sample caught the child at work"
                samples.append(build.scan(child, identity.key, key_log))
        build.scan(apache.parent, identity.key, key_log)


def test_a_graceful_restart_leaves_neither_key_exposed(build, authority, tmp_path):
    old, new = authority.identity("rsa"), authority.identity("ecdsa")
    with Apache(build.binary, tmp_path, site(old)) as apache:
        assert clients.curl(apache.port, authority.certificate) == b"hello\n"
        apache.restart(site(new))
        assert "signature type: ECDSA" in clients.s_client(apache.port, authority.certificate)
        for pid in [apache.parent, *apache.children]:
            assert build.holds(build.scan(pid, old.key, new.key), KEY_FORMS["ecdsa"])


def test_an_encrypted_key_is_used_again_after_a_restart(binary, authority, tmp_path):
    plain, key, password = authority.identity("rsa"), tmp_path / "key", os.urandom(12).hex()
    openssl("pkey", "-in", plain.key, "-aes256", "-passout", f"pass:{password}", "-out", key)
    dialog = tmp_path / "dialog"
    dialog.write_text(f"#!/bin/sh\necho {password}\n")
    dialog.chmod(0o700)
    sites = f"SSLPassPhraseDialog exec:{dialog}" + site(Identity(key, plain.certificate))
    with Apache(binary, tmp_path, sites) as apache:
        assert clients.curl(apache.port, authority.certificate) == b"hello\n"
        apache.restart(sites)
        assert clients.curl(apache.port, authority.certificate) == b"hello\n"


@every_version
def test_sessions_resume_from_the_shared_cache(binary, authority, tmp_path, version):
    sites = "SSLSessionCache shmcb:cache(65536)"
    sites += site(authority.identity("ecdsa"), "SSLSessionTickets off")
    ca, session = authority.certificate, tmp_path / "session"
    options = s_client_options(version, tmp_path / "keys.log")
    with Apache(binary, tmp_path, sites, ["socache_shmcb"]) as apache:
        assert "\nNew, " in clients.s_client(apache.port, ca, *options, "-sess_out", session)
        assert "\nReused, " in clients.s_client(apache.port, ca, *options, "-sess_in", session)


@every_version
def test_client_certificates_and_variables(binary, authority, tmp_path, version):
    ca, user = authority.certificate, authority.identity("rsa", "alice")
    # Asking only for one location takes a renegotiation, or authentication after the handshake.
    settings = f"""
        SSLCACertificateFile {ca}
        SSLOptions +StdEnvVars +ExportCertData
        <Location /private>
            SSLVerifyClient require
            Header set Who "%{{SSL_CLIENT_S_DN_CN}}s %{{SSL_PROTOCOL}}s"
        </Location>
    """
    sites = site(authority.identity("ecdsa"), settings)
    with Apache(binary, tmp_path, sites, ["headers"]) as apache:
        apache.publish("private", b"for alice")
        options = "--tls-max", version, "-i"
        proof = "--cert", user.certificate, "--key", user.key
        answer = clients.curl(apache.port, ca, *options, *proof, path="/private")
        assert f"Who: alice TLSv{version}".encode() in answer
        assert answer.endswith(b"for alice")
        with pytest.raises(SetupError, match=r"alert|403"):
            clients.curl(apache.port, ca, *options, "--fail", path="/private")


@pytest.mark.parametrize("protocol", ["1.1", "2"])
def test_large_files_in_parallel(binary, authority, tmp_path, protocol):
    content = os.urandom(8 << 20)
    sites = site(authority.identity("ecdsa"), "Protocols h2 http/1.1")
    with Apache(binary, tmp_path, sites, ["http2"]) as apache, ThreadPoolExecutor(3) as pool:
        apache.publish("large", content)

        def fetch(_):
            options = f"--http{protocol}", "-w", "%{http_version}"
            return clients.curl(apache.port, authority.certificate, *options, path="/large")

        assert all(body == content + protocol.encode() for body in pool.map(fetch, range(3)))


def test_proxy_over_tls_with_its_own_certificate(binary, authority, tmp_path):
    ca, proxy = authority.certificate, authority.identity("rsa", "proxy")
    both = tmp_path / "proxy.pem"
    both.write_bytes(proxy.certificate.read_bytes() + proxy.key.read_bytes())
    front = f"""
        SSLProxyEngine on
        SSLProxyVerify require
        SSLProxyCACertificateFile {ca}
        SSLProxyMachineCertificateFile {both}
        ProxyPreserveHost on
        ProxyPass /behind/ https://${{back}}/
    """
    back = f"SSLCACertificateFile {ca}\nSSLVerifyClient require"
    sites = site(authority.identity("ecdsa"), front)
    sites += site(authority.identity("ed25519"), back, "${back}")
    with Apache(binary, tmp_path, sites, ["proxy", "proxy_http"]) as apache:
        assert clients.curl(apache.port, ca, path="/behind/") == b"hello\n"


def test_passwords_are_checked_against_crypt_hashes(binary, authority, tmp_path):
    settings = """
        <Location />
            AuthType Basic
            AuthName test
            AuthUserFile ${HTML}/users
            Require valid-user
        </Location>
    """
    modules = ["auth_basic", "authn_core", "authn_file", "authz_user"]
    ca, password = authority.certificate, os.urandom(12).hex()
    hashes = {kind: openssl("passwd", f"-{kind}", password) for kind in "156"}
    with Apache(binary, tmp_path, site(authority.identity("ecdsa"), settings), modules) as apache:
        apache.publish("users", b"".join(f"{user}:".encode() + h for user, h in hashes.items()))
        for user in hashes:
            assert clients.curl(apache.port, ca, "-u", f"{user}:{password}") == b"hello\n"
            assert b"401" in clients.curl(apache.port, ca, "-u", f"{user}:wrong")


def test_a_workload_protects_the_session_cache_and_an_encrypted_key(
    harden, hardened, binary, authority, tmp_path
):
    workload = run_line(apache_workload.__name__, tmp_path)
    identity, ca = authority.identity("rsa"), authority.certificate
    sites = apache_workload.sites(identity, tmp_path, os.urandom(12).hex())
    exposed, warned = [], []
    for program in (binary, hardened(APACHE, *WITH_SSL, "--run", workload)):
        report = json.loads(run(harden, "show", program, "--format=json"))
        warned.append({name for warning in report["warnings"] for name in warning["imports"]})
        key_log = tmp_path / f"{len(exposed)}.log"
        with Apache(program, tmp_path / "root", sites, apache_workload.MODULES) as apache:
            apache.restart(sites)
            for version in SESSION_FORMS:
                resume(apache.port, ca, tmp_path / "session", *s_client_options(version, key_log))
            assert clients.curl(apache.port, ca) == b"hello\n"
            pids = [apache.parent, *apache.children]
            scans = [product.scan(harden, pid, identity.key, key_log) for pid in pids]
        exposed.append([line for found in scans for line in found.exposures()])
    assert all(any(form in line for line in exposed[0]) for form in ("RSA", "master secret"))
    assert exposed[1] == []
    assert {"i2d_SSL_SESSION", "i2d_PrivateKey"} <= warned[0] - warned[1]
    assert "SSL_CTX_set_keylog_callback" in warned[1]
