"""Builds, traces, hardens and runs the programs in `testbins/masking/`."""

import io
import shlex
import struct
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tests.support import testbins
from tests.support.mask_requests import Request, usual_request
from tests.support.processes import SetupError, run

GENERATORS = ["aes", "xorshift", "rdrand"]
LINKED = {"libsodium": "sodium", "mbedtls": "mbedcrypto", "openssl": "crypto", "wolfssl": "wolfssl"}
ALGORITHMS = {
    "libsodium": ["eddsa", "sha512"],
    "mbedtls": ["aes", "base64", "chacha20", "ecdh", "ecdsa", "rsa"],
    "openssl": ["ecdh", "ecdsa"],
    "wolfssl": ["aes", "chacha20", "ecdh", "ecdsa", "eddsa", "rsa"],
}
# For OPENSSL_ia32cap. Each hides more: ADX and BMI2; AVX2 and SHA too; and AVX, AES-NI and SSSE3.
OPENSSL_CAPABILITIES = ["~0:~0x80100", "~0:~0x20080128", "~0x1240020200000000:0"]
TRACED_SEED = 0
HARDENING_TIMEOUT = 900


class Case(NamedTuple):
    library: str
    algorithm: str

    def __str__(self) -> str:
        return f"{self.library}-{self.algorithm}"


CASES = [Case(library, name) for library, names in ALGORITHMS.items() for name in names]


def write_requests(stem: Path, requests: Iterable[Request]) -> tuple[Path, Path]:
    """Gives the programs' SECRETS and REQUESTS."""
    paths = stem.with_suffix(".secrets"), stem.with_suffix(".requests")
    with paths[0].open("wb") as secrets, paths[1].open("wb") as public:
        for request in requests:
            secrets.write(request.key + request.text)
            public.write(struct.pack("<3I", *map(len, request)) + request.input)
    return paths


def split_answers(output: bytes) -> list[bytes]:
    stream, answers = io.BytesIO(output), []
    while size := stream.read(4):
        answers.append(stream.read(int.from_bytes(size, "little")))
    return answers


class Programs:
    """The stock and hardened programs in one folder. Each is made when it is first asked for."""

    def __init__(self, harden: Path, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._harden = harden
        self.folder = folder

    def stock(self, library: str) -> Path:
        output = self.folder / library
        if not output.exists():
            sources = (testbins.SOURCES / f"masking/{name}.c" for name in (library, "harness"))
            testbins.build(output, *sources, f"-l{LINKED[library]}")
        return output

    def hardened(self, library: str, generator: str | None) -> Path:
        """Without a generator, it has gates and no masks."""
        output = self.folder / f"{library}.{generator or 'gated'}"
        if not output.exists():
            options = ["--mask", f"--mask-generator={generator}"] if generator else []
            self._run(
                self.stock(library), "-o", output, "--profile", self._profile(library), *options
            )
        return output

    def answers(
        self,
        program: Path,
        algorithm: str,
        requests: list[Request],
        *settings: str,
        threaded: bool = False,
    ) -> list[bytes]:
        """`settings` are for the environment."""
        files = write_requests(self.folder / "asked", requests)
        mode = ["0", "threaded"] if threaded else []
        return split_answers(run("env", *settings, program, algorithm, *files, *mode))

    def _profile(self, library: str) -> Path:
        output = self.folder / f"{library}.profile"
        if not output.exists():
            options = []
            for algorithm in ALGORITHMS[library]:
                request = usual_request(algorithm, TRACED_SEED)
                files = write_requests(self.folder / f"traced-{algorithm}", [request])
                options.append(f"--secret=file:{files[0]}")
                options.append(f"--run={{}} {algorithm} {shlex.join(map(str, files))}")
            self._run("trace", self.stock(library), "-o", output, *options)
        return output

    def _run(self, *arguments: str | Path) -> None:
        command = [self._harden, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, timeout=HARDENING_TIMEOUT)
        if result.returncode:
            raise SetupError(f"`{shlex.join(map(str, command))}` failed:\n{result.stderr}")
