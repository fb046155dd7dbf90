"""A workload for Apache with a shared session cache and an encrypted key.

python3 -m tests.support.apache_workload PROGRAM FOLDER
"""

import sys
import tempfile
from pathlib import Path

from tests.support.apache import Apache, site
from tests.support.keys import Authority, Identity, openssl
from tests.support.nginx_workload import resume

MODULES = ["socache_shmcb"]


def sites(identity: Identity, folder: Path, passphrase: str) -> str:
    """Apache keeps an encrypted key's plain form in its own memory, for restarts."""
    key, dialog = folder / "encrypted", folder / "dialog"
    openssl("pkey", "-in", identity.key, "-aes256", "-passout", f"pass:{passphrase}", "-out", key)
    dialog.write_text(f"#!/bin/sh\necho {passphrase}\n")
    dialog.chmod(0o700)
    settings = f"SSLSessionCache shmcb:cache(65536)\nSSLPassPhraseDialog exec:{dialog}"
    return settings + site(Identity(key, identity.certificate), "SSLSessionTickets off")


def main(program: Path, parent: Path) -> None:
    folder = Path(tempfile.mkdtemp(dir=parent))
    authority = Authority(folder / "keys")
    configuration = sites(authority.identity("ecdsa"), folder, "a-throw-away-passphrase")
    with Apache(program, folder, configuration, MODULES) as apache:
        for version in ("-tls1_2", "-tls1_3"):
            resume(apache.port, authority.certificate, folder / "session", version)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
