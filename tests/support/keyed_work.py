"""Real work for five stock programs, which the tests and the benchmark of the keyed heap share.

Each writes its result to standard output. At a scale of 1, it takes about a second.
"""

import json
import random
from collections.abc import Callable
from pathlib import Path

from tests.support.zipping import sample

SQL = """
CREATE TABLE item(id INTEGER PRIMARY KEY, owner INTEGER, name TEXT, price REAL, notes TEXT);
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows})
INSERT INTO item SELECT i, i * 7919 % 1009, printf('%x-%d', i * 2654435761 % 4294967291, i % 97),
    i * 31 % 10007 / 8.0, json_object('shelf', i % 13, 'tags', json_array(i % 5, hex(i))) FROM n;
CREATE INDEX by_name ON item(name);
CREATE INDEX by_owner ON item(owner, price);
SELECT owner, count(*), sum(price), max(name) FROM item GROUP BY owner ORDER BY 3, 1 LIMIT 50;
SELECT count(*), sum(b.price) FROM item a JOIN item b ON b.id = a.owner WHERE a.name LIKE '%a%';
SELECT notes ->> 'shelf', length(group_concat(upper(name))) FROM item GROUP BY 1;
SELECT sum(place * id) FROM
    (SELECT id, rank() OVER (PARTITION BY owner ORDER BY price) AS place FROM item);
CREATE VIRTUAL TABLE words USING fts5(text);
INSERT INTO words SELECT name || ' ' || notes FROM item WHERE id % 4 = 0;
SELECT count(*) FROM words WHERE words MATCH 'a* AND shelf';
UPDATE item SET name = replace(name, '-', ' of ') WHERE id % 3 = 0;
DELETE FROM item WHERE id % 5 = 0;
VACUUM;
PRAGMA integrity_check;
SELECT * FROM item ORDER BY name LIMIT 50;
"""

FILTER = """
map(.total = (.prices | add) | .words = (.name | ascii_upcase | split(" ")))
| (group_by(.owner) | map({owner: .[0].owner, total: map(.total) | add, first: min_by(.name)})),
  (map(select(.name | test("^[a-f]+[0-9]")) | tojson | fromjson | .words[]) | unique)
"""

Arguments = list[str | Path]


def _written(path: Path, content: str | bytes) -> Path:
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def _query(folder: Path, scale: float) -> Arguments:
    return ["-bail", "-init", "/dev/null", ":memory:", SQL.format(rows=int(100_000 * scale))]


def _xz(folder: Path, scale: float) -> Arguments:
    return ["-6", "-T1", "-c", _written(folder / "for-xz", _text(int(1_800_000 * scale)))]


def _zstd(folder: Path, scale: float) -> Arguments:
    return ["-15", "-c", _written(folder / "for-zstd", _text(int(3_000_000 * scale)))]


def _text(size: int) -> bytes:
    """Without long repeats, which a compressor would skip."""
    words = sample(100_000).split()
    return b" ".join(random.Random(0).choices(words, k=size // 5))[:size]


def _transform(folder: Path, scale: float) -> Arguments:
    chance = random.Random(0)
    records = [
        {
            "owner": chance.randrange(500),
            "name": chance.randbytes(9).hex(" ", 3),
            "prices": chance.choices(range(1000), k=5),
        }
        for _ in range(int(20_000 * scale))
    ]
    return ["-c", FILTER, _written(folder / "records.json", json.dumps(records))]


def _make_lexer(folder: Path, scale: float) -> Arguments:
    chance = random.Random(0)
    words = sorted({chance.randbytes(chance.randint(2, 6)).hex() for _ in range(int(4000 * scale))})
    rules = [f"'{word}' [ \\t]* [(=]? {{ return {n}; }}" for n, word in enumerate(words)]
    rules += ["[a-zA-Z_0-9]+ { return -1; }", "* { return -2; }"]
    source = "\n".join(["/*!re2c", *rules, "*/\n"])
    return ["--no-generation-date", _written(folder / "lexer.re", source)]


SQLITE, XZ, ZSTD, JQ, RE2C = (
    Path("/usr/bin", name) for name in ("sqlite3", "xz", "zstd", "jq", "re2c")
)

# Each function writes the input into a folder, and gives the arguments. re2c is in C++.
WORK: dict[Path, Callable[[Path, float], Arguments]] = {
    SQLITE: _query,
    XZ: _xz,
    ZSTD: _zstd,
    JQ: _transform,
    RE2C: _make_lexer,
}
