"""nginx with `--mask` serves TLS as stock does."""

import os

import pytest

from tests import test_nginx_behaviour as behaviour
from tests.support.clients import curl
from tests.support.mask_cases import OPENSSL_CAPABILITIES
from tests.support.nginx import NGINX

ca, serve, site = behaviour.ca, behaviour.serve, behaviour.site

test_every_ssl_variable = behaviour.test_every_ssl_variable
test_two_certificates_and_several_curves = behaviour.test_two_certificates_and_several_curves
test_session_cache = behaviour.test_session_cache
test_ticket_key_files = behaviour.test_ticket_key_files
test_reload_changes_the_key = behaviour.test_reload_changes_the_key
test_password_file = behaviour.test_password_file
test_thread_pool = behaviour.test_thread_pool

SUITES = [
    "--tls13-ciphers TLS_AES_256_GCM_SHA384",
    "--tls13-ciphers TLS_CHACHA20_POLY1305_SHA256",
    "--tls-max 1.2 --ciphers ECDHE-ECDSA-AES128-GCM-SHA256",
    "--tls-max 1.2 --ciphers ECDHE-ECDSA-CHACHA20-POLY1305",
    "--tls-max 1.2 --ciphers ECDHE-RSA-AES256-SHA384",
    "--tls-max 1.2 --ciphers AES128-SHA",
]


@pytest.fixture
def hardened_nginx(hardened, protection_keys):
    return hardened(NGINX, "--mask")


@pytest.fixture
def binary(hardened_nginx):
    return hardened_nginx


@pytest.mark.parametrize("capabilities", [None, *OPENSSL_CAPABILITIES])
def test_suites_on_each_kind_of_processor(serve, authority, site, ca, monkeypatch, capabilities):
    content = os.urandom(100_001)
    if capabilities:
        monkeypatch.setenv("OPENSSL_ia32cap", capabilities)
    with serve(site(authority.identity("ecdsa").directives())) as nginx:
        monkeypatch.undo()
        (nginx.html / "file").write_bytes(content)
        for suite in SUITES:
            assert curl(nginx.port, ca, *suite.split(), path="/file") == content, suite
