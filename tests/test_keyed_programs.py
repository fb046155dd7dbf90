"""Stock programs do real work with `--keyed-heap=all`, without a false alarm."""

from pathlib import Path

import pytest

from tests.support.keyed import ALL
from tests.support.keyed_work import SQLITE, WORK, XZ, ZSTD
from tests.support.processes import run
from tests.support.zipping import sample


@pytest.mark.parametrize("stock", WORK, ids=lambda path: path.name)
def test_the_result_is_stocks(hardened, tmp_path, stock):
    arguments = WORK[stock](tmp_path, 0.15)
    expected = run(stock, *arguments)
    assert len(expected) > 1000
    assert run(hardened(stock, ALL), *arguments) == expected


@pytest.mark.parametrize(
    ("stock", "options"),
    [(XZ, "-1 -T3 --block-size=200000"), (ZSTD, "-3 -T3 -B600000"), (ZSTD, "--format=gzip")],
    ids=["xz", "zstd", "gzip"],
)
def test_compressing_and_back(hardened, stock, options):
    program, data = hardened(stock, ALL), sample(1_500_000)
    packed = run(program, *options.split(), stdin=data)
    assert packed == run(stock, *options.split(), stdin=data)
    assert run(program, "-d", stdin=packed) == data


def test_a_database_on_disk(hardened, tmp_path):
    program, database = hardened(SQLITE, ALL), tmp_path / "database"
    script = b"""PRAGMA journal_mode = WAL;
        CREATE TABLE t AS SELECT value, randomblob(value) FROM generate_series(1, 1000);
        BEGIN; DELETE FROM t WHERE value % 2; ROLLBACK;"""
    run(program, "-bail", database, stdin=script)
    dump = run(SQLITE, database, ".dump")
    assert dump.count(b"INSERT") == 1000
    assert run(program, database, ".dump") == dump


def test_an_interpreter_with_fixed_addresses(hardened):
    """Some of its constants look like addresses inside its jump tables."""
    stock = Path("/usr/bin/python3").resolve()
    script = "import decimal, json, zlib; print(json.dumps(dir(zlib)), decimal.Decimal(2).sqrt())"
    assert run(hardened(stock, ALL), "-c", script) == run(stock, "-c", script)
