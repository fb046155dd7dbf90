"""What a scan of a server must show: leaks in the stock build, and none in the hardened one."""

from dataclasses import dataclass
from pathlib import Path

from tests.support import product
from tests.support.processes import wait_until_asleep

KEY_FORMS = {"rsa": "RSA", "ecdsa": "EC scalar", "ed25519": "Ed25519"}
SESSION_FORMS = {"1.2": "TLS 1.2 master secret", "1.3": "TLS 1.3 traffic secret"}


@dataclass
class Build:
    harden: Path
    binary: Path
    is_hardened: bool

    def scan(self, pid: int, *secrets: Path, options: tuple[str, ...] = ()) -> product.Scan:
        found = product.scan(self.harden, pid, *secrets, options=options)
        if self.is_hardened:
            assert found.exposures() == [], found.exposures()
        else:
            assert found.exposed > 0
            assert found.protected == 0
        return found

    def holds(self, found: product.Scan, form: str) -> bool:
        """Whether the form was found, where this build is expected to keep it."""
        return any(form in name for name in found.forms(protected=self.is_hardened))

    def check_waiting(
        self, pid: int, secrets: list[Path], *forms: str, options: tuple[str, ...] = ()
    ) -> None:
        wait_until_asleep(pid)
        found = self.scan(pid, *secrets, options=options)
        missing = [form for form in forms if not self.holds(found, form)]
        assert missing == [], missing
        assert found.open_keys == set(), found.open_keys


def s_client_options(version: str, key_log: Path) -> tuple[str | Path, ...]:
    return f"-tls{version.replace('.', '_')}", "-keylogfile", key_log
