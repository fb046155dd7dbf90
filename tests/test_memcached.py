"""memcached, traced with nothing but `set` and `get`, protects all values under any command.

Each scan also runs on stock memcached, which must fail it.
"""

import json
import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import product
from tests.support.memcached import MEMCACHED, Memcached, get_request, set_request, workload
from tests.support.processes import run, wait_until

# The last two are kept in chunks.
SIZES = [24, 100, 1000, 5000, 20_000, 200_000, 600_000, 1_000_000]
BINARY_HEADER = struct.Struct("!BBHBBHIIQ")

pytestmark = pytest.mark.usefixtures("protection_keys")


def text(size):
    return os.urandom(size).hex()[:size].encode()


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    values = tmp_path_factory.mktemp("memcached") / "values"
    values.write_bytes(text(32) + b"\n" + text(64) + b"\n")
    return workload(values)


@pytest.fixture
def binary(hardened, options):
    return hardened(MEMCACHED, *options)


@pytest.fixture(params=["stock", "hardened"])
def program(request):
    return MEMCACHED if request.param == "stock" else request.getfixturevalue("binary")


@pytest.fixture
def check(harden, tmp_path):
    """`check(program, server, *values)` scans for both ends of each value."""

    def scan(program, server, *values):
        ends = {end for value in values for end in (value[:48], value[-48:])}
        files = [tmp_path / f"value{number}" for number in range(len(ends))]
        for file, end in zip(files, ends, strict=True):
            file.write_bytes(end)
        found = product.scan(harden, server.pid, *files)
        if program == MEMCACHED:
            assert found.exposed >= len(ends)
        else:
            assert found.exposures() == []
            assert found.protected >= len(ends)
            # The threads that sweep the cache wake now and then.
            wait_until(lambda: not product.scan(harden, server.pid, files[0]).open_keys, "rest")

    return scan


def ask_in_binary(client, opcode, key, extras=b"", value=b""):
    body = extras + key + value
    client.send(
        BINARY_HEADER.pack(0x80, opcode, len(key), len(extras), 0, 0, len(body), 0, 0) + body
    )
    _, _, _, skipped, _, status, size, _, _ = BINARY_HEADER.unpack(client.read(BINARY_HEADER.size))
    return status, client.read(size)[skipped:]


@pytest.mark.parametrize("threads", ["1", "4"])
def test_values_of_any_size_by_any_protocol(program, check, threads):
    def talk(size):
        first, tail, meta, raw = text(size), text(48), text(size), os.urandom(size)
        with server.connect() as client:
            client.set(f"a{size}", first)
            assert client.ask(f"append a{size} 0 0 48", tail) == "STORED"
            assert client.get(f"a{size}") == {f"a{size}": first + tail}
            assert client.ask(f"ms m{size} {size} T0", meta) == "HD"
            assert [client.ask(f"mg m{size} v"), client.line()] == [f"VA {size}", meta.decode()]
        with server.connect() as client:
            assert ask_in_binary(client, 1, b"b%d" % size, bytes(8), raw) == (0, b"")
            assert ask_in_binary(client, 0, b"b%d" % size) == (0, raw)
        return first, tail, meta, raw

    with Memcached(program, "-t", threads) as server, ThreadPoolExecutor(4) as pool:
        check(program, server, *(value for values in pool.map(talk, SIZES) for value in values))


def test_a_read_buffer_that_is_outgrown(program, check):
    value = text(100)
    with Memcached(program) as server, server.connect() as client:
        # The value's end never comes, so it waits in the server.
        keys = get_request(f"key{number:020}" for number in range(2000))
        client.send(keys + set_request("pending", value)[:-2])
        assert client.values() == {}
        wait_until(lambda: counted(server, "bytes_read") > len(keys) + 100, "the rest to be read")
        check(program, server, value)


def counted(server, name):
    with server.connect() as client:
        return client.counter(name)


def test_eviction_and_the_threads_that_move_values(program, check):
    values = {f"key{number}": text(3000) for number in range(2500)}
    settings = "-m", "4", "-I", "512k", "-o", "slab_automove=0,slab_chunk_max=131072"
    with Memcached(program, *settings) as server, server.connect() as client:
        for key, value in values.items():
            client.set(key, value)
        assert client.counter("evictions") > 0
        # The mover rescues values only if there is room for them.
        for key in list(values)[::2]:
            client.ask(f"delete {key}")
        kept = client.get(*values)
        slab = client.lines("stats slabs")[0].split()[1].partition(":")[0]
        assert client.ask(f"slabs reassign {slab} 0") == "OK"
        wait_until(lambda: client.counter("slabs_moved"), "the page to move", interval=0.02)
        assert client.counter("slab_reassign_rescues") > 0
        wait_until(lambda: client.ask("lru_crawler crawl all") == "OK", "the crawler", 0.02)
        wait_until(lambda: not client.counter("lru_crawler_running"), "its end", interval=0.02)
        assert client.get(*values) == kept
        assert kept.items() <= values.items()
        check(program, server, *list(kept.values())[::8])


def exercise(program):
    """Gives the replies that do not depend on the time."""
    with Memcached(program, "-t", "2", "-o", "hashpower=12") as server, server.connect() as client:
        run("memccapable", "-h", "127.0.0.1", "-p", str(server.port))
        client.send(b"".join(set_request(f"key{n}", b"%d" % n, "noreply") for n in range(8000)))
        wait_until(lambda: client.counter("hash_power_level") > 12, "a larger table", 0.02)
        wait_until(lambda: not client.counter("hash_is_expanding"), "the rehash", 0.02)
        replies = [client.get(*(f"key{n}" for n in range(8000)))]
        commands = "incr key9 99999", "decr key7 3", "touch key1 100", "ma key5", "md key6", "mn"
        replies += map(client.ask, [*commands, "delete key2", "nonsense", "verbosity 0"])
        for kind in ["settings", "items", "slabs", "sizes", "conns", "cachedump 1 5"]:
            client.lines(f"stats {kind}")
        with server.connect() as watcher:
            assert watcher.ask("watch fetchers") == "OK"
            client.get("key3")
            replies.append("key=key3" in watcher.line())
        wait_until(lambda: client.ask("lru_crawler metadump hash")[:4] == "key=", "a dump", 0.02)
        replies.append(len(list(iter(client.line, "END"))))
        return [*replies, client.ask("flush_all"), client.get("key1")]


def test_untraced_commands_answer_as_stock_does_and_need_no_admission(hardened, options, binary):
    staged = hardened(MEMCACHED, *options, "--on-violation=log")
    with ThreadPoolExecutor(3) as pool:
        stock, *others = pool.map(exercise, [MEMCACHED, binary, staged])
    assert others == [stock, stock]
    log = staged.with_name(staged.name + ".violations").read_text()
    assert [json.loads(line) for line in log.splitlines()[1:]] == []


@pytest.mark.parametrize(
    ("sizes", "commands"),
    [([40] * 50, "set,get"), ([3000], "set")],
    ids=["many lines", "one long value, never fetched"],
)
def test_a_large_file_marks_the_values(hardened, check, tmp_path, sizes, commands):
    (tmp_path / "traced").write_bytes(b"\n".join(map(text, sizes)))
    program, value = hardened(MEMCACHED, *workload(tmp_path / "traced", commands)), text(500)
    with Memcached(program) as server, server.connect() as client:
        client.set("key", value)
        assert client.get("key") == {"key": value}
        check(program, server, value)


def test_values_in_a_memory_file_outlast_a_restart(hardened, check, tmp_path):
    (tmp_path / "traced").write_bytes(text(32))
    traced, served = (("-e", str(tmp_path / name)) for name in ("first", "second"))
    program, value = (
        hardened(MEMCACHED, *workload(tmp_path / "traced", "set,get", *traced)),
        text(500),
    )
    with Memcached(program, *served) as server, server.connect() as client:
        client.set("key", value)
        server.shut_down()
    # It distrusts a file that was saved within the same second.
    time.sleep(1)
    with Memcached(program, *served) as server, server.connect() as client:
        assert client.get("key") == {"key": value}
        check(program, server, value)


def test_the_report_says_what_runs_inside(harden, binary):
    report = json.loads(run(harden, "show", binary, "--format=json"))
    texts = [warning["text"] for warning in report["warnings"]]
    assert any("stores secrets and serves them" in text for text in texts)
    assert not any("protected whole" in text for text in texts)
    run(harden, "verify", binary)
