"""A workload for nginx with a shared session cache and a ticket key in a file.

python3 -m tests.support.nginx_workload PROGRAM FOLDER CA CERTIFICATE KEY TICKET_KEY
"""

import sys
from pathlib import Path

from tests.support import clients
from tests.support.nginx import Nginx
from tests.support.processes import SetupError


def resume(port: int, ca: Path, session: Path, *options: str | Path) -> None:
    """Makes a session, and uses it again."""
    first = clients.s_client(port, ca, *options, "-sess_out", session)
    second = clients.s_client(port, ca, *options, "-sess_in", session)
    if "\nNew, " not in first or "\nReused, " not in second:
        raise SetupError(f"the session was not resumed:\n{first}\n{second}")


def main(program: Path, folder: Path, ca: Path, certificate: Path, key: Path, ticket: Path) -> None:
    http = f"""server {{
        listen @front ssl; ssl_certificate {certificate}; ssl_certificate_key {key};
        ssl_session_cache shared:sessions:1m; ssl_session_ticket_key {ticket};
    }}"""
    with Nginx(program, folder, http) as nginx:
        resume(nginx.port, ca, folder / "session", "-tls1_2", "-no_ticket")
        resume(nginx.port, ca, folder / "session", "-tls1_3")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
