"""Runs vsftpd on loopback, with logins through PAM. As a script, it is a workload for `--run`."""

import contextlib
import ftplib
import io
import os
import ssl
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.support import accounts
from tests.support.accounts import METHODS, SLOW, LoginServer, Password
from tests.support.keys import Authority
from tests.support.processes import TIMEOUT, SetupError

VSFTPD = Path("/usr/sbin/vsftpd")

CONFIG = """\
listen=YES
seccomp_sandbox={sandbox}
listen_address=127.0.0.1
listen_port={port}
anonymous_enable=NO
local_enable=YES
write_enable=YES
secure_chroot_dir=/run/empty
delay_failed_login=0
ssl_enable=YES
force_local_logins_ssl=NO
force_local_data_ssl=NO
require_ssl_reuse=NO
rsa_cert_file={identity.certificate}
rsa_private_key_file={identity.key}
"""


class Vsftpd(LoginServer):
    # Debian turns the seccomp filter off by default, and even stock transfers fail under it.
    sandbox = "NO"

    def __init__(
        self, binary: Path, folder: Path, password: Password, authority: Authority
    ) -> None:
        super().__init__(binary, folder, password)
        self.identity = authority.identity("rsa")
        self._tls = ssl.create_default_context(cafile=authority.certificate)
        self._tls.check_hostname = False

    def configure(self) -> list[str | Path]:
        path = self.folder / "vsftpd.conf"
        path.write_text(CONFIG.format(port=self.port, identity=self.identity, sandbox=self.sandbox))
        return [path]

    def _connect(self, tls: bool) -> ftplib.FTP:
        client = ftplib.FTP_TLS(context=self._tls) if tls else ftplib.FTP()
        client.connect("127.0.0.1", self.port, TIMEOUT)
        return client

    @contextlib.contextmanager
    def session(self, user: str, password: str = "", *, tls: bool = True) -> Iterator[ftplib.FTP]:
        """Raises PermissionError if the password, by default the right one, is refused."""
        with self._connect(tls) as client:
            try:
                client.login(user, password or self.password.text)
            except ftplib.error_perm as refusal:
                if str(refusal).startswith("530"):
                    raise PermissionError(refusal) from None
                raise
            if isinstance(client, ftplib.FTP_TLS):
                client.prot_p()
            yield client

    def transfer(self, user: str, content: bytes, *, tls: bool = True) -> bytes:
        """Logs in, stores a file, and gives what comes back."""
        received = io.BytesIO()
        with self.session(user, tls=tls) as client:
            client.storbinary("STOR file", io.BytesIO(content))
            if "file" not in client.nlst():
                raise SetupError("the file is not listed")
            client.retrbinary("RETR file", received.write)
        return received.getvalue()

    @contextlib.contextmanager
    def slow_login(self) -> Iterator[int]:
        """Gives the process that is hashing the password."""
        with contextlib.closing(self._connect(tls=False)) as client:
            client.sendcmd(f"USER {SLOW}")
            client.putcmd(f"PASS {self.password.text}")
            yield self.hashing()


def workload(folder: Path) -> str:
    """A `--run` line."""
    return accounts.run_line(__name__, folder)


def exercise(launcher: Path, parent: Path) -> None:
    folder = Path(tempfile.mkdtemp(dir=parent))
    with Vsftpd(launcher, folder, accounts.TRACED, Authority(folder / "keys")) as server:
        for index, user in enumerate(METHODS):
            content = os.urandom(50_000)
            if server.transfer(user, content, tls=index % 2 == 0) != content:
                raise SetupError("the file came back changed")
        with contextlib.suppress(PermissionError), server.session("sha512", Password.random().text):
            raise SetupError("a wrong password was accepted")


if __name__ == "__main__":
    exercise(*map(Path, sys.argv[1:]))
