"""vsftpd and OpenSMTPD check passwords through `crypt`, with accounts that only they can see."""

import functools
import os

import pytest

from tests.support import processes, product, smtpd, vsftpd
from tests.support.accounts import METHODS, WITH_PAM, Password
from tests.support.smtpd import SMTPD, Smtpd
from tests.support.vsftpd import VSFTPD, Vsftpd

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="these servers run only as root")

# For each way to log in: the server, its stock binary, and the options of its clients.
WAYS = {
    "vsftpd": (Vsftpd, VSFTPD, {}),
    "smtpd-table": (Smtpd, SMTPD, {"pam": False}),
    "smtpd-pam": (Smtpd, SMTPD, {"pam": True}),
}

every_way = pytest.mark.parametrize("way", WAYS)


@pytest.fixture
def password():
    return Password.random()


@pytest.fixture
def copies(harden, password, tmp_path):
    """`copies(pids, name)` counts the exposed and the protected "password" or "state"."""
    (tmp_path / "password").write_text(password.text)
    (tmp_path / "state").write_bytes(password.state())

    def count(pids, name):
        scans = [product.scan(harden, pid, tmp_path / name) for pid in pids]
        return sum(one.exposed for one in scans), sum(one.protected for one in scans)

    return count


@pytest.fixture
def serve(password, authority, tmp_path):
    return lambda way, binary: WAYS[way][0](binary, tmp_path / "server", password, authority)


@pytest.fixture
def without_workload(hardened, protection_keys):
    return lambda way: hardened(WAYS[way][1], *WITH_PAM)


@every_way
def test_logins_and_transfers_work(serve, without_workload, way):
    options, content = WAYS[way][2], os.urandom(100_000)
    with serve(way, without_workload(way)) as server:
        for user in METHODS:
            assert server.transfer(user, content, **options) == content
        session = functools.partial(server.session, **options)
        for user, guess in [("sha512", "wrong"), ("nobody-here", "")]:
            with pytest.raises(PermissionError), session(user, guess):
                pass


def test_vsftpd_logs_in_within_its_own_limits_and_filter(serve, without_workload):
    server = serve("vsftpd", without_workload("vsftpd"))
    server.sandbox = "YES"
    with server, server.session("yescrypt", tls=False) as client:
        assert client.pwd() == "/run/home/yescrypt"
        assert "2" in [processes.status(pid, "Seccomp") for pid in server.processes]


@every_way
def test_a_stock_server_exposes_the_password_and_the_state_of_its_hash(serve, copies, way):
    _, stock, options = WAYS[way]
    with serve(way, stock) as server, server.slow_login(**options) as hashing:
        assert copies(server.processes, "password")[0] > 0
        assert copies([hashing], "state")[0] > 0


def test_the_state_inside_crypt_is_protected_without_a_workload(serve, without_workload, copies):
    """pam_unix keeps the state in memory of its own, which takes a workload."""
    with serve("smtpd-table", without_workload("smtpd-table")) as server, server.slow_login():
        exposed, protected = copies(server.processes, "state")
    assert exposed == 0
    assert protected > 0


def test_vsftpd_keeps_its_private_key_protected(harden, serve, without_workload):
    for binary in [VSFTPD, without_workload("vsftpd")]:
        with serve("vsftpd", binary) as server, server.session("sha512"):
            scans = [product.scan(harden, pid, server.identity.key) for pid in server.processes]
        assert any(one.exposed for one in scans) == (binary == VSFTPD)
        assert any(one.protected for one in scans) == (binary != VSFTPD)


@pytest.fixture(scope="module")
def with_workload(hardened, protection_keys, tmp_path_factory):
    """No --secret is needed: libxcrypt's model says that what `crypt` is given is one."""
    lines = {
        binary: module.workload(tmp_path_factory.mktemp("workload"))
        for binary, module in [(VSFTPD, vsftpd), (SMTPD, smtpd)]
    }
    return lambda way: hardened(WAYS[way][1], *WITH_PAM, "--run", lines[WAYS[way][1]])


@every_way
def test_a_workload_protects_the_password_in_every_process(serve, with_workload, copies, way):
    options, content = WAYS[way][2], os.urandom(100_000)
    with serve(way, with_workload(way)) as server:
        for user in METHODS:
            assert server.transfer(user, content, **options) == content
        with server.session("sha512", **options):
            assert copies(server.processes, "password")[0] == 0
        with server.slow_login(**options) as hashing:
            for name, pids in [("password", server.processes), ("state", [hashing])]:
                exposed, protected = copies(pids, name)
                assert exposed == 0
                assert protected > 0
