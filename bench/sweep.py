"""Moves every function of installed programs and their libraries, and compares their work.

Exits 1 if a program behaves otherwise than before, or a file is refused.
"""

import sys
import tempfile
from pathlib import Path

from bench.progress import progress
from tests.support import product
from tests.support.moving import Mover, listed_work
from tests.support.processes import SetupError


def main() -> int:
    everything = listed_work("installed.txt") + listed_work("installed_large.txt")
    same = 0
    with tempfile.TemporaryDirectory(prefix="harden-sweep-") as folder:
        mover = Mover(product.find_harden(), Path(folder))
        for work in everything:
            progress(f"moving {work}")
            try:
                before, after = mover.before_and_after(work)
            except SetupError as error:
                print(f"{work}: {error}")
                continue
            if before.status:
                print(f"{work}: fails unchanged: {before.stderr[-300:]!r}")
            elif after != before:
                print(f"{work}: differs, with status {after.status}: {after.stderr[-300:]!r}")
            else:
                same += 1
    print(f"{same} of {len(everything)} programs behave as before")
    left = mover.reasons.total()
    print(
        f"{mover.functions - left:,} of {mover.functions:,} functions in {mover.files} files moved"
    )
    for reason, count in mover.reasons.most_common():
        print(f"{count:>9,} {reason}")
    return int(same != len(everything))


if __name__ == "__main__":
    sys.exit(main())
