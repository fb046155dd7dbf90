"""A server on Mbed TLS needs no flags. The cases' keys and suites are not the driver's."""

import pytest

from tests.support import testbins, tls_servers
from tests.support.tls_servers import Case

pytestmark = pytest.mark.usefixtures("protection_keys")

CASES = [
    Case("rsa3072", "pkcs8", "1.2", "ECDHE-RSA-AES256-SHA384"),
    Case("rsa", "legacy", "1.2", "AES128-GCM-SHA256", tickets=False),
    Case("p384", "des3", "1.2", "ECDHE-ECDSA-AES256-CCM"),
    Case("p521", "der", "1.2", "ECDHE-ECDSA-CHACHA20-POLY1305", tickets=False),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    output = tmp_path_factory.mktemp("mbedtls") / "server"
    return testbins.build(
        output, testbins.SOURCES / "tls/mbedtls_server.c", "-lmbedtls", "-lmbedx509", "-lmbedcrypto"
    )


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_server_works_and_exposes_no_secret(
    harden, hardened, authority, tmp_path, server, case
):
    tls_servers.check_test_server(harden, (server, hardened(server)), authority, case, tmp_path)
