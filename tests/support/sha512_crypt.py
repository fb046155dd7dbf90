"""What SHA-512-crypt computes on the way from a password to its `$6$` hash."""

import hashlib
from itertools import cycle, islice

DEFAULT_ROUNDS = 5000
ALPHABET = "./0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha512(b"".join(parts)).digest()


def _stretched(digest: bytes, length: int) -> bytes:
    return bytes(islice(cycle(digest), length))


def _digests(password: bytes, salt: bytes, rounds: int) -> dict[str, bytes]:
    alternate = _digest(password, salt, password)
    bits = reversed(f"{len(password):b}") if password else iter("")
    tail = (alternate if bit == "1" else password for bit in bits)
    first = _digest(password, salt, _stretched(alternate, len(password)), *tail)
    repeated = _digest(password * len(password))
    p = _stretched(repeated, len(password))
    s = _stretched(_digest(salt * (16 + first[0])), len(salt))
    before = latest = first
    for number in range(rounds):
        start, end = (p, latest) if number % 2 else (latest, p)
        middle = (s if number % 3 else b""), (p if number % 7 else b"")
        before, latest = latest, _digest(start, *middle, end)
    return {
        "alternate digest": alternate,
        "first digest": first,
        "digest of the repeated password": repeated,
        "digest before the last": before,
        "result": latest,
    }


def intermediates(password: bytes, salt: bytes, rounds: int = DEFAULT_ROUNDS) -> dict[str, bytes]:
    """Each digest but the public last one, as bytes and as the words of a hash's state."""
    values = _digests(password, salt, rounds)
    del values["result"]
    for name, value in list(values.items()):
        words = (value[at : at + 8][::-1] for at in range(0, len(value), 8))
        values[f"{name}, as words"] = b"".join(words)
    return values


def hashed(password: bytes, salt: bytes, rounds: int = DEFAULT_ROUNDS) -> str:
    """As in /etc/shadow."""
    result = _digests(password, salt, rounds)["result"]
    groups = [[at + 21 * ((at + step) % 3) for step in range(3)] for at in range(21)] + [[63]]
    text = ""
    for group in groups:
        number = int.from_bytes(bytes(result[at] for at in group))
        text += "".join(ALPHABET[number >> 6 * digit & 63] for digit in range(len(group) + 1))
    cost = "" if rounds == DEFAULT_ROUNDS else f"rounds={rounds}$"
    return f"$6${cost}{salt.decode()}${text}"
