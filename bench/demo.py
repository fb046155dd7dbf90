"""Hardens nginx, runs both versions on loopback, and counts the copies of their secrets."""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support import clients, processes, product
from tests.support.keys import Authority
from tests.support.nginx import NGINX, Nginx
from tests.support.processes import SetupError

REQUESTS = 10


def examine(harden: Path, binary: Path, authority: Authority, prefix: Path) -> list[product.Scan]:
    """Scans the master and the worker after some requests, while one connection is still open."""
    identity, key_log = authority.identity("rsa"), prefix / "keys.log"
    with Nginx(binary, prefix, f"server {{ listen @front ssl; {identity.directives()} }}") as nginx:
        tls = clients.context(authority.certificate, key_log=key_log)
        for _ in range(REQUESTS - 1):
            with clients.connect(nginx.port, tls) as connection:
                clients.get(connection)
        with clients.connect(nginx.port, tls) as connection:
            clients.get(connection)
            print(f"\n{binary} answered {REQUESTS} HTTPS requests on 127.0.0.1:{nginx.port}")
            scans = []
            for role, pid in {"master": nginx.master, "worker": nginx.workers[0]}.items():
                processes.wait_until_asleep(pid)
                scans.append(product.scan(harden, pid, identity.key, key_log))
                show(role, scans[-1])
    return scans


def show(role: str, scan: product.Scan) -> None:
    print(f"  {role}: {scan.exposed} exposed, {scan.protected} protected")
    exposed: Counter[str] = Counter()
    for row in scan.rows:
        if not row["protected"]:
            exposed[row["form"].partition(",")[0]] += row["copies"]
    for value, copies in exposed.items():
        print(f"    {copies:3} x {value}")


def demonstrate(stock: Path, output: Path) -> int:
    harden = product.find_harden()
    if not product.has_protection_keys():
        raise SetupError("this processor or kernel has no protection keys (ospke in /proc/cpuinfo)")
    output.parent.mkdir(parents=True, exist_ok=True)
    print(f"$ harden {stock} -o {output}", flush=True)
    if subprocess.run([harden, stock, "-o", output]).returncode != 0:
        raise SetupError(f"could not harden {stock}")
    with tempfile.TemporaryDirectory(prefix="harden-demo-") as name:
        folder = Path(name)
        authority = Authority(folder / "keys")
        before = examine(harden, stock, authority, folder / "stock")
        after = examine(harden, output, authority, folder / "hardened")
    exposed = [sum(scan.exposed for scan in scans) for scans in (before, after)]
    print(f"\nExposed copies of a throw-away key and of TLS secrets: {exposed[0]} before, ", end="")
    print(f"{exposed[1]} after.")
    return int(exposed[1] > 0 or not all(scan.protected for scan in after))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.demo", description=__doc__)
    parser.add_argument("--nginx", type=Path, default=NGINX, help=f"default: {NGINX}")
    output = Path("build/demo/nginx")
    parser.add_argument("--output", type=Path, default=output, help=f"default: {output}")
    arguments = parser.parse_args()
    try:
        return demonstrate(arguments.nginx, arguments.output)
    except (SetupError, OSError) as error:
        print(f"demo: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
