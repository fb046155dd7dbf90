"""Says what a long run is busy with."""

import sys


def progress(message: str) -> None:
    print(f"{message} ...", file=sys.stderr, flush=True)
