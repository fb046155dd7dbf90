"""The verdicts of `make soak-nginx` and `make soak-apache`, without their load."""

import contextlib
import mmap
import os
from collections import Counter

from bench.soak import Result, kinds_of_messages
from bench.soak_load import LOADS
from bench.soak_usage import FIFTHS, History


def test_a_leak_is_found():
    history = History("rounds")
    with contextlib.ExitStack() as leaked:
        for work in range(FIFTHS):
            leaked.callback(os.close, os.open(os.devnull, os.O_RDONLY))
            for _ in range(4):
                leaked.enter_context(mmap.mmap(-1, 1 << 20)).write(bytes(1 << 20))
            history.add(work, [os.getpid()])
    grown = {leak.partition(" grew")[0] for leak in history.leaks()}
    assert grown == {"memory, kB", "mappings", "descriptors"}


def test_only_a_reload_may_end_a_connection_and_only_an_idle_one():
    handshakes, keep_alive, _ = LOADS
    result = Result()
    result.add(keep_alive, Counter(requests=1, read=keep_alive.connections), reloads=1)
    assert (result.dropped, result.errors.total()) == (keep_alive.connections, 0)
    result.add(keep_alive, Counter(requests=1, read=1), reloads=0)
    result.add(handshakes, Counter(requests=1, read=1), reloads=1)
    assert result.errors == {"keep-alive: read": 1, "handshakes: read": 1}


def test_messages_differ_by_their_words_alone():
    log = """\
2025/01/02 10:00:00 [notice] 7#7: signal 29 (SIGIO) received from 5
2025/01/03 11:11:11 [notice] 81#81: signal 29 (SIGIO) received
2025/01/03 11:11:11 [notice] 81#81: signal 11 (SIGSEGV) received
"""
    assert len(kinds_of_messages(log)) == 2
