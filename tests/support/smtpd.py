"""Runs OpenSMTPD on loopback, for local mail only. As a script, it is a workload for `--run`."""

import base64
import contextlib
import os
import smtplib
import ssl
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.support import accounts
from tests.support.accounts import METHODS, SLOW, LoginServer, Password
from tests.support.keys import Authority
from tests.support.processes import TIMEOUT, SetupError, wait_until

SMTPD = Path("/usr/sbin/smtpd")

# Debian 12's smtpd cannot use a private key with OpenSSL 3, and takes passwords only over TLS.
CIPHERS = "AECDH:@SECLEVEL=0"

CONFIG = """\
smtp ciphers "{ciphers}"
pki own cert "{identity.certificate}"
pki own key "{identity.key}"
table hashes file:{folder}/hashes
listen on 127.0.0.1 port {port} tls-require pki own hostname localhost auth <hashes>
listen on 127.0.0.1 port {second_port} tls-require pki own hostname localhost auth
action keep maildir
match from auth for domain localhost action keep
"""


class Smtpd(LoginServer):
    """With `pam`, a login goes through pam_unix; otherwise smtpd calls `crypt` itself."""

    def __init__(
        self, binary: Path, folder: Path, password: Password, authority: Authority
    ) -> None:
        super().__init__(binary, folder, password)
        self.identity = authority.identity("ecdsa")
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.check_hostname = False
        self._tls.verify_mode = ssl.CERT_NONE
        self._tls.maximum_version = ssl.TLSVersion.TLSv1_2
        self._tls.set_ciphers(CIPHERS)

    def configure(self) -> list[str | Path]:
        lines = (f"{user} {hashed}\n" for user, hashed in self.hashes.items())
        (self.folder / "hashes").write_text("".join(lines))
        path = self.folder / "smtpd.conf"
        path.write_text(CONFIG.format(ciphers=CIPHERS, **vars(self)))
        return ["-d", "-f", path]

    def _connect(self, pam: bool) -> smtplib.SMTP:
        port = self.second_port if pam else self.port
        client = smtplib.SMTP("127.0.0.1", port, "localhost", TIMEOUT)
        client.starttls(context=self._tls)
        client.ehlo()
        return client

    @contextlib.contextmanager
    def session(
        self, user: str, password: str = "", *, pam: bool = False, mechanism: str = "PLAIN"
    ) -> Iterator[smtplib.SMTP]:
        """Raises PermissionError if the password, by default the right one, is refused."""
        with self._connect(pam) as client:
            client.user, client.password = user, password or self.password.text
            answer = client.auth_plain if mechanism == "PLAIN" else client.auth_login
            try:
                client.auth(mechanism, answer, initial_response_ok=mechanism == "PLAIN")
            except smtplib.SMTPAuthenticationError as refusal:
                raise PermissionError(refusal) from None
            yield client

    def transfer(
        self, user: str, content: bytes, *, pam: bool = False, mechanism: str = "PLAIN"
    ) -> bytes:
        """Logs in, sends a message to that user, and gives the body that is delivered."""
        message = b"Subject: test\n\n" + base64.encodebytes(content)
        with self.session(user, pam=pam, mechanism=mechanism) as client:
            address = f"{user}@localhost"
            client.sendmail(address, address, message.replace(b"\n", b"\r\n"))
        inbox = Path(f"/proc/{self.processes[0]}/root/run/home/{user}/Maildir/new")
        wait_until(lambda: any(inbox.glob("*")), "the message", interval=0.02)
        [path] = inbox.iterdir()
        body = path.read_bytes().partition(b"\n\n")[2]
        path.unlink()
        return base64.decodebytes(body)

    @contextlib.contextmanager
    def slow_login(self, *, pam: bool = False) -> Iterator[int]:
        """Gives the process that is hashing the password."""
        with contextlib.closing(self._connect(pam)) as client:
            proof = base64.b64encode(f"\0{SLOW}\0{self.password.text}".encode())
            client.putcmd("AUTH", f"PLAIN {proof.decode()}")
            yield self.hashing()


def workload(folder: Path) -> str:
    """A `--run` line."""
    return accounts.run_line(__name__, folder)


def exercise(launcher: Path, parent: Path) -> None:
    folder = Path(tempfile.mkdtemp(dir=parent))
    with Smtpd(launcher, folder, accounts.TRACED, Authority(folder / "keys")) as server:
        for pam in [False, True]:
            for user, mechanism in zip(METHODS, ["PLAIN", "LOGIN"] * 2, strict=True):
                content = os.urandom(5000)
                if server.transfer(user, content, pam=pam, mechanism=mechanism) != content:
                    raise SetupError("the message arrived changed")
            wrong = server.session("sha512", Password.random().text, pam=pam)
            with contextlib.suppress(PermissionError), wrong:
                raise SetupError("a wrong password was accepted")


if __name__ == "__main__":
    exercise(*map(Path, sys.argv[1:]))
