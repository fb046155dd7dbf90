"""Drives headless Chromium through the pipes of its debugging protocol."""

import contextlib
import json
import os
import select
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.support.processes import TIMEOUT, SetupError, wait_until

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--remote-debugging-pipe",
]


class Page:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        self._commands, self._replies = process.stdin.fileno(), process.stdout.fileno()
        self._pending = b""
        self._count = 0
        self._session: dict[str, str] = {}
        self.events: list[dict[str, Any]] = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Network", "Runtime"):
            self.call(f"{domain}.enable")

    def call(self, method: str, **parameters: object) -> Any:
        self._count += 1
        request = {"id": self._count, "method": method, "params": parameters, **self._session}
        os.write(self._commands, json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != self._count:
            self.events.append(message)
        if "error" in message:
            raise SetupError(f"{method}: {message['error']}")
        return message["result"]

    def _receive(self) -> Any:
        while b"\0" not in self._pending:
            is_ready = select.select([self._replies], [], [], TIMEOUT)[0]
            if not (more := is_ready and os.read(self._replies, 1 << 16)):
                raise SetupError("Chromium stopped answering")
            self._pending += more
        message, _, self._pending = self._pending.partition(b"\0")
        return json.loads(message)

    def evaluate(self, script: str) -> Any:
        reply = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        if "exceptionDetails" in reply:
            raise SetupError(f"{script}: {reply['result'].get('description')}")
        return reply["result"].get("value")

    def load(self, path: Path) -> None:
        self.call("Page.navigate", url=path.as_uri())
        is_loaded = "location.protocol == 'file:' && document.readyState == 'complete'"
        wait_until(lambda: self.evaluate(is_loaded), "the page to load")

    def texts(self, selector: str) -> list[str]:
        """The text of each visible element."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return list(
            self.evaluate(f"{found}.filter(e => e.checkVisibility()).map(e => e.textContent)")
        )


@contextlib.contextmanager
def browser(profile: Path) -> Iterator[Page]:
    chromium = shutil.which("chromium")
    if chromium is None:
        raise SetupError("chromium: not found; install it")
    # Its sandbox refuses to start as root.
    flags = [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", chromium, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Page(process)
        finally:
            process.terminate()
