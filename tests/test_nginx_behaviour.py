"""Hardened nginx answers as stock does, with settings that the built-in driver does not imitate.

Both builds meet the same expectations. The runner fails a test on any violation or crash.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import clients
from tests.support.clients import curl, s_client
from tests.support.keys import Identity, openssl
from tests.support.nginx import NGINX, Nginx
from tests.support.processes import SetupError, status

STREAM_VARIABLES = """protocol cipher ciphers curve curves session_id session_reused server_name
    alpn_protocol client_cert client_raw_cert client_escaped_cert client_s_dn client_i_dn
    client_serial client_fingerprint client_verify client_v_start client_v_end client_v_remain"""
HTTP_VARIABLES = STREAM_VARIABLES + " early_data client_s_dn_legacy client_i_dn_legacy"

every_version = pytest.mark.parametrize("version", ["-tls1_2", "-tls1_3"])


@pytest.fixture
def hardened_nginx(request, protection_keys):
    """HARDEN_TEST_NGINX names a launcher to use instead, for measuring what the tests reach."""
    launcher = os.environ.get("HARDEN_TEST_NGINX")
    return Path(launcher) if launcher else request.getfixturevalue("hardened")(NGINX)


@pytest.fixture(params=["stock", "hardened"])
def binary(request):
    return NGINX if request.param == "stock" else request.getfixturevalue("hardened_nginx")


@pytest.fixture
def serve(binary, tmp_path):
    return lambda http, **options: Nginx(binary, tmp_path / "nginx", http, **options)


@pytest.fixture
def ca(authority):
    return authority.certificate


@pytest.fixture
def site(authority):
    def server(settings="", algorithm="rsa", listen="@front ssl", name="localhost"):
        identity = authority.identity(algorithm, name).directives()
        return f"server {{ listen {listen}; server_name {name}; {identity} {settings} }}"

    return server


def presenting(identity):
    return "-cert", identity.certificate, "-key", identity.key


def resumes(port, ca, session, *options):
    return "\nReused, " in s_client(port, ca, "-sess_in", session, *options)


@every_version
@pytest.mark.parametrize("module", ["http", "stream"])
def test_every_ssl_variable(hardened_nginx, authority, site, ca, tmp_path, module, version):
    names = (HTTP_VARIABLES if module == "http" else STREAM_VARIABLES).split()
    body = "<cut>" + "".join(f"<{name}=$ssl_{name}>" for name in names) + "<cut>"
    settings = f"""ssl_client_certificate {ca}; ssl_verify_client optional;
                   ssl_session_cache shared:sessions:1m; ssl_session_tickets off;"""
    if module == "http":
        config = {"http": site(f'{settings} return 200 "{body}";')}
    else:
        settings += f'{authority.identity("rsa").directives()} ssl_alpn http/1.1; return "{body}";'
        config = {"http": "", "stream": f"server {{ listen @front ssl; {settings} }}"}
    options = version, "-alpn", "http/1.1", *presenting(authority.identity("ecdsa", "client"))
    request = clients.LAST_REQUEST if module == "http" else b""

    def variables(port, *session):
        report = s_client(port, ca, *options, *session, request=request)
        values = dict(re.findall(r"<([a-z_]+)=([^<>]*)>", report.split("<cut>")[1]))
        assert list(values) == names
        assert values.pop("client_v_remain") in ("1", "2")
        session_id = values.pop("session_id")
        assert re.fullmatch("[0-9a-f]{64}", session_id)
        if version == "-tls1_2":
            assert f"Session-ID: {session_id.upper()}" in report
        return values

    def answers(binary, prefix):
        with Nginx(binary, prefix, **config) as nginx:
            return [variables(nginx.port, way, prefix / "s") for way in ("-sess_out", "-sess_in")]

    new, resumed = answers(NGINX, tmp_path / "stock")
    assert (new["session_reused"], resumed["session_reused"]) == (".", "r")
    assert (new["client_verify"], new["client_s_dn"]) == ("SUCCESS", "CN=client")
    assert answers(hardened_nginx, tmp_path / "hardened") == [new, resumed]


@pytest.mark.parametrize("version", ["1.2", "1.3"])
def test_http2(serve, site, ca, version):
    content = os.urandom(300_000)
    with serve(site(listen="@front ssl http2")) as nginx:
        (nginx.html / "file").write_bytes(content)
        options = "--http2", "--tls-max", version, "-w", "%{http_version}"
        assert curl(nginx.port, ca, *options, path="/file?[1-3]") == (content + b"2") * 3


def test_upload(serve, site, ca, tmp_path):
    upload = tmp_path / "upload"
    upload.write_bytes(os.urandom(500_000))
    with serve(site("dav_methods PUT;")) as nginx:
        curl(nginx.port, ca, "--fail", "-T", upload, path="/copy")
        assert (nginx.html / "copy").read_bytes() == upload.read_bytes()


@every_version
def test_client_certificates_and_revocation(serve, authority, site, ca, tmp_path, version):
    revoked = authority.identity("ecdsa", f"revoked-{os.urandom(4).hex()}")
    stranger = Identity(revoked.key, tmp_path / "stranger.crt")
    openssl("req", "-x509", "-key", revoked.key, "-subj", "/CN=x", "-out", stranger.certificate)
    settings = f"""ssl_client_certificate {ca}; ssl_verify_client on;
        ssl_crl {authority.revoke(revoked)}; error_page 495 496 = /verdict;
        location / {{ return 200 "<$ssl_client_verify>"; }}"""
    with serve(site(settings)) as nginx:

        def verdict(*options):
            return re.search(r"\r\n\r\n<(.*?)>", s_client(nginx.port, ca, version, *options))[1]

        for algorithm in ("rsa", "ecdsa", "ed25519"):
            assert verdict(*presenting(authority.identity(algorithm, "client"))) == "SUCCESS"
        assert verdict() == "NONE"
        assert verdict(*presenting(revoked)) == "FAILED:certificate revoked"
        assert verdict(*presenting(stranger)).startswith("FAILED:")


def test_server_names(serve, site, ca):
    names = {"localhost": "rsa", "a.test": "ecdsa", "b.test": "ed25519"}
    answer = 'return 200 "$server_name $ssl_server_name";'
    with serve("".join(site(answer, names[name], name=name) for name in names)) as nginx:
        for name in names:
            assert curl(nginx.port, ca, host=name).decode() == f"{name} {name}"


def test_certificates_by_variable(serve, authority, ca):
    names = ["a.test", "b.test"]
    for name in names:
        authority.identity("ecdsa", name)
    stem = f"{authority.folder}/${{ssl_server_name}}-ecdsa"
    http = f"""server {{ listen @front ssl;
                         ssl_certificate "{stem}.crt"; ssl_certificate_key "{stem}.key"; }}"""
    with serve(http) as nginx:
        for name in names * 2:
            assert curl(nginx.port, ca, host=name) == b"hello\n"


@every_version
def test_two_certificates_and_several_curves(serve, authority, site, ca, version):
    curves = ["X25519", "X448", "P-256", "P-384", "P-521"]
    settings = f"{authority.identity('ecdsa').directives()} ssl_ecdh_curve {':'.join(curves)};"
    with serve(site(settings)) as nginx:
        for curve in curves:
            for scheme, kind in [("ECDSA+SHA256", "ECDSA"), ("RSA-PSS+SHA384", "RSA-PSS")]:
                # TLS 1.2 needs the certificate's own curve in the list.
                groups = curve if curve == "P-256" else f"{curve}:P-256"
                report = s_client(nginx.port, ca, version, "-sigalgs", scheme, "-groups", groups)
                assert f"Peer signature type: {kind}\n" in report
                assert re.search(f"Server Temp Key: .*{curve[-3:]}", report)
                assert "hello" in report


def test_failed_handshakes_leave_the_worker_serving(serve, site, ca):
    with serve(site("ssl_ciphers ECDHE+AESGCM;")) as nginx:
        workers = nginx.workers
        with pytest.raises(SetupError, match="handshake failure"):
            s_client(nginx.port, ca, "-tls1_2", "-cipher", "AES128-SHA")
        with pytest.raises(SetupError, match="certificate verify failed"):
            s_client(nginx.port, ca, "-verify_hostname", "other.test")
        assert curl(nginx.port, ca) == b"hello\n"
        assert nginx.workers == workers


def proxy_settings(authority, protocol):
    return f"""proxy_ssl_verify on; proxy_ssl_trusted_certificate {authority.certificate};
        proxy_ssl_name localhost; proxy_ssl_server_name on; proxy_ssl_protocols {protocol};
        {authority.identity("rsa", "proxy").directives("proxy_ssl")}"""


@pytest.fixture
def backend(site, ca):
    settings = f"""ssl_client_certificate {ca}; ssl_verify_client on;
                   return 200 "$ssl_protocol $ssl_client_s_dn $ssl_session_reused";"""
    return site(settings, "ecdsa", listen="@back ssl")


@pytest.mark.parametrize("protocol", ["TLSv1.2", "TLSv1.3"])
def test_proxy_to_https(serve, authority, site, backend, ca, protocol):
    front = site(f"{proxy_settings(authority, protocol)} location / {{ proxy_pass https://b; }}")
    with serve(f"upstream b {{ zone b 256k; server @back; }} {front} {backend}") as nginx:
        for reused in ".r":
            assert curl(nginx.port, ca).decode() == f"{protocol} CN=proxy {reused}"


@pytest.mark.parametrize("protocol", ["TLSv1.2", "TLSv1.3"])
def test_stream_proxy(serve, authority, backend, ca, protocol):
    stream = f"""server {{ listen @front ssl; {authority.identity("ed25519").directives()}
        proxy_pass @back; proxy_ssl on; {proxy_settings(authority, protocol)} }}"""
    with serve(backend, stream=stream) as nginx:
        for reused in ".r":
            assert curl(nginx.port, ca).decode() == f"{protocol} CN=proxy {reused}"


def test_thread_pool(serve, site, ca):
    content = os.urandom(1_000_000)
    with serve(site("aio threads=pool;"), main="thread_pool pool threads=4;") as nginx:
        (nginx.html / "file").write_bytes(content)
        with ThreadPoolExecutor(4) as pool:
            answers = pool.map(lambda _: curl(nginx.port, ca, path="/file"), range(8))
        assert set(answers) == {content}
        assert status(nginx.workers[0], "Threads") == "5"


@pytest.mark.parametrize("form", [(), ("-traditional",)], ids=["pkcs8", "traditional"])
def test_password_file(serve, authority, ca, tmp_path, form):
    plain = authority.identity("rsa")
    identity = Identity(tmp_path / "encrypted.key", plain.certificate)
    openssl("pkey", *form, "-in", plain.key, "-aes256", "-passout=pass:right", "-out", identity.key)
    passwords = tmp_path / "passwords"
    passwords.write_text("wrong\nright\n")
    http = f"ssl_password_file {passwords}; server {{ listen @front ssl; {identity.directives()} }}"
    with serve(http) as nginx:
        assert curl(nginx.port, ca) == b"hello\n"


@every_version
@pytest.mark.parametrize("cache", ["shared:sessions:1m", "builtin:100"])
def test_session_cache(serve, site, ca, tmp_path, cache, version):
    http = site(f"ssl_session_cache {cache}; ssl_session_tickets off;")
    with serve(http) as nginx:
        for name in ("before", "after"):
            s_client(nginx.port, ca, version, "-sess_out", tmp_path / name)
        assert resumes(nginx.port, ca, tmp_path / "before", version)
        nginx.reload(http)
        # Only shared memory outlives the worker.
        assert resumes(nginx.port, ca, tmp_path / "after", version) == cache.startswith("shared")


@every_version
@pytest.mark.parametrize("size", [48, 80])
def test_ticket_key_files(binary, site, ca, tmp_path, size, version):
    """A ticket from stock nginx is good while its key is listed."""
    old, new, session = tmp_path / "old.key", tmp_path / "new.key", tmp_path / "session"
    for key in (old, new):
        key.write_bytes(os.urandom(size))

    def using(*keys):
        return site("".join(f"ssl_session_ticket_key {key};" for key in keys))

    with Nginx(NGINX, tmp_path / "issuer", using(old)) as nginx:
        s_client(nginx.port, ca, version, "-sess_out", session)
    with Nginx(binary, tmp_path / "nginx", using(new, old)) as nginx:
        assert resumes(nginx.port, ca, session, version)
        nginx.reload(using(new))
        assert not resumes(nginx.port, ca, session, version, "-sess_out", session)
        assert resumes(nginx.port, ca, session, version)


def test_early_data(serve, site, ca, tmp_path):
    session, request = tmp_path / "session", tmp_path / "request"
    # Were this the last request, nginx could close before the client has sent its Finished.
    request.write_bytes(clients.request_for("/"))
    with serve(site('ssl_early_data on; return 200 "<reply>";')) as nginx:
        assert s_client(nginx.port, ca, "-sess_out", session).count("<reply>") == 1
        report = s_client(nginx.port, ca, "-sess_in", session, "-early_data", request)
        assert "Early data was accepted" in report
        assert report.count("<reply>") == 2


@every_version
def test_ocsp_stapling(serve, authority, site, ca, version):
    response = authority.ocsp_response(authority.identity("rsa"))
    with serve(site(f"ssl_stapling on; ssl_stapling_file {response};")) as nginx:
        assert "Cert Status: good" in s_client(nginx.port, ca, version, "-status")


def test_dh_parameters(serve, site, ca, tmp_path):
    if b":DHE-" not in openssl("ciphers"):
        pytest.skip("this machine's OpenSSL has finite-field Diffie-Hellman turned off for TLS")
    group = tmp_path / "dh.pem"
    openssl("genpkey", "-genparam", "-algorithm=DH", "-pkeyopt=group:ffdhe2048", "-out", group)
    with serve(site(f"ssl_dhparam {group}; ssl_ecdh_curve P-256:ffdhe2048;")) as nginx:
        for options in [("-tls1_2", "-cipher", "DHE"), ("-tls1_3", "-groups", "ffdhe2048")]:
            report = s_client(nginx.port, ca, *options)
            assert "Server Temp Key: DH, 2048 bits" in report
            assert "hello" in report


def test_several_unprivileged_workers(serve, site, ca):
    http = site("return 200 $pid;", listen="@front ssl reuseport")
    with serve(http, workers=3, drop_root=True) as nginx:
        tls, answered = clients.context(ca), set()
        for _ in range(100):
            with clients.connect(nginx.port, tls) as connection:
                answered.add(int(clients.get(connection)))
        assert answered == set(nginx.workers)
        assert "0" not in {status(worker, "Uid") for worker in answered}


def test_reload_changes_the_key(serve, site, ca):
    with serve(site(), workers=2) as nginx:
        for algorithm, kind in [("ecdsa", "ECDSA"), ("ed25519", "ed25519"), ("rsa", "RSA-PSS")]:
            nginx.reload(site(algorithm=algorithm))
            report = s_client(nginx.port, ca)
            assert f"peer signature type: {kind}\n".lower() in report.lower()
            assert "hello" in report


def test_binary_upgrade(serve, binary, site, ca):
    with serve(site(), workers=2, daemon=True) as nginx:
        old = nginx.master
        assert curl(nginx.port, ca) == b"hello\n"
        nginx.upgrade()
        assert nginx.master != old
        assert binary.samefile(f"/proc/{nginx.master}/exe")
        assert curl(nginx.port, ca) == b"hello\n"
