"""A workload for nginx that compresses a page.

python3 -m tests.support.gzip_workload PROGRAM FOLDER
"""

import gzip
import http.client
import sys
from pathlib import Path

from tests.support.nginx import Nginx
from tests.support.processes import TIMEOUT, SetupError

GZIP = "gzip on; gzip_types *;"


def fetch(connection: http.client.HTTPConnection, path: str) -> bytes:
    connection.request("GET", path, headers={"Accept-Encoding": "gzip"})
    response = connection.getresponse()
    if response.getheader("Content-Encoding") != "gzip":
        raise SetupError(f"{path} was not compressed: {response.status}")
    return gzip.decompress(response.read())


def main(program: Path, folder: Path) -> None:
    with Nginx(program, folder, f"{GZIP} server {{ listen @front; }}") as nginx:
        (nginx.html / "page").write_text("a line of text\n" * 2000)
        fetch(http.client.HTTPConnection("127.0.0.1", nginx.port, timeout=TIMEOUT), "/page")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
