"""Throw-away keys and certificates, made by the stock openssl command."""

from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import run

OPENSSL = Path("/usr/bin/openssl")

ALGORITHMS = {
    "rsa": "-algorithm RSA -pkeyopt rsa_keygen_bits:2048",
    "ecdsa": "-algorithm EC -pkeyopt ec_paramgen_curve:P-256",
    "rsa3072": "-algorithm RSA -pkeyopt rsa_keygen_bits:3072",
    "p384": "-algorithm EC -pkeyopt ec_paramgen_curve:P-384",
    "p521": "-algorithm EC -pkeyopt ec_paramgen_curve:P-521",
    "ed25519": "-algorithm ED25519",
    "ed448": "-algorithm ED448",
    "x25519": "-algorithm X25519",
}

CA_CONFIG = """\
[ca]
default_ca = throw_away
[throw_away]
database = index.txt
certificate = ca.crt
private_key = ca.key
default_md = sha256
default_crl_days = 2
unique_subject = no
"""


def openssl(*arguments: str | Path, stdin: bytes = b"", cwd: Path | None = None) -> bytes:
    return run(OPENSSL, *arguments, stdin=stdin, cwd=cwd)


def generate_key(path: Path, algorithm: str) -> Path:
    openssl("genpkey", *ALGORITHMS[algorithm].split(), "-out", path)
    return path


@dataclass(frozen=True)
class Identity:
    key: Path
    certificate: Path

    def directives(self, prefix: str = "ssl") -> str:
        """The nginx settings that use this identity."""
        return f'{prefix}_certificate "{self.certificate}"; {prefix}_certificate_key "{self.key}";'


class Authority:
    """A certificate authority that keeps its files in one folder."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.key = generate_key(folder / "ca.key", "ecdsa")
        self.certificate = folder / "ca.crt"
        (folder / "ca.cnf").write_text(CA_CONFIG)
        (folder / "index.txt").touch()
        self._openssl(
            "req -x509 -key ca.key -subj /CN=throw-away-ca -days 2 -out ca.crt"
            " -addext keyUsage=critical,keyCertSign,cRLSign,digitalSignature"
        )

    def _openssl(self, command: str) -> None:
        openssl(*command.split(), cwd=self.folder)

    def identity(self, algorithm: str, name: str = "localhost") -> Identity:
        """A key and its certificate, made on first use."""
        stem = f"{name}-{algorithm}"
        identity = Identity(self.folder / f"{stem}.key", self.folder / f"{stem}.crt")
        if not identity.certificate.exists():
            generate_key(identity.key, algorithm)
            self._openssl(
                f"req -x509 -CA ca.crt -CAkey ca.key -key {stem}.key -subj /CN={name} -days 2"
                f" -addext subjectAltName=DNS:{name} -addext basicConstraints=CA:FALSE"
                f" -out {stem}.crt"
            )
            self._openssl(f"ca -config ca.cnf -valid {stem}.crt")
        return identity

    def revoke(self, identity: Identity) -> Path:
        """Revokes a certificate, and gives the new revocation list."""
        self._openssl(f"ca -config ca.cnf -revoke {identity.certificate.name}")
        self._openssl("ca -config ca.cnf -gencrl -out ca.crl")
        return self.folder / "ca.crl"

    def ocsp_response(self, identity: Identity) -> Path:
        response = identity.certificate.with_suffix(".ocsp")
        self._openssl(
            "ocsp -index index.txt -CA ca.crt -rsigner ca.crt -rkey ca.key -issuer ca.crt -ndays 2"
            f" -cert {identity.certificate.name} -no_nonce -noverify -respout {response.name}"
        )
        return response
