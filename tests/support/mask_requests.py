"""Requests for the programs in `testbins/masking/`: random ones, and the ones that are timed."""

import base64
import functools
import math
import random
from typing import NamedTuple

# Each curve's object identifier, by the size of its keys.
CURVES = {32: "2a8648ce3d030107", 48: "2b81040022", 66: "2b81040023"}
RSA_EXPONENT = 65537
# Any two of these primes make a key, since making thousands would take far longer than using them.
PRIME_COUNT, PRIME_BITS = 72, range(512, 648, 8)
SMALL_PRIMES = math.factorial(2000)
TIMED_TEXT = 4096


class Request(NamedTuple):
    key: bytes = b""
    text: bytes = b""
    input: bytes = b""


def der(tag: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    size = len(body).to_bytes(1 + (len(body) > 255))
    return bytes([tag] if len(body) < 128 else [tag, 128 + len(size)]) + size + body


def der_integers(*numbers: int) -> bytes:
    return der(0x30, *(der(2, number.to_bytes(number.bit_length() // 8 + 1)) for number in numbers))


def rsa_key(p: int, q: int) -> bytes:
    d = pow(RSA_EXPONENT, -1, math.lcm(p - 1, q - 1))
    return der_integers(0, p * q, RSA_EXPONENT, d, p, q, d % (p - 1), d % (q - 1), pow(q, -1, p))


def ec_key(scalar: bytes) -> bytes:
    curve = der(0xA0, der(6, bytes.fromhex(CURVES[len(scalar)])))
    return der(0x30, der(2, b"\1"), der(4, scalar), curve)


@functools.cache
def _prime(bits: int, seed: int) -> int:
    source = random.Random(seed)
    while True:
        n = source.getrandbits(bits) | 3 << bits - 2
        is_usable = n % RSA_EXPONENT != 1 and math.gcd(n, SMALL_PRIMES) == 1
        if is_usable and pow(2, n - 1, n) == 1:
            return n


def _length(source: random.Random) -> int:
    return source.randrange(source.choice([20, 300, 3000]))


def _x25519(source: random.Random) -> Request:
    return Request(source.randbytes(32), input=source.getrandbits(254).to_bytes(32, "little"))


def random_request(algorithm: str, source: random.Random) -> Request:
    take = source.randbytes
    match algorithm:
        case "aes":
            return Request(take(source.choice([16, 24, 32])), take(_length(source) & -16), take(16))
        case "base64":
            return Request(text=base64.b64encode(take(_length(source))))
        case "chacha20":
            return Request(take(32), take(_length(source)), take(12))
        case "sha512":
            return Request(text=take(_length(source)))
        case "ecdh":
            return _x25519(source)
        case "eddsa":
            return Request(take(32), input=take(_length(source)))
        case "ecdsa":
            size, bits = source.choices([(32, 255), (48, 383), (66, 520)], [14, 1, 1])[0]
            return Request(ec_key(source.getrandbits(bits).to_bytes(size)), input=take(32))
        case _:
            numbers = source.sample(range(PRIME_COUNT), 2)
            primes = (_prime(PRIME_BITS[number % len(PRIME_BITS)], number) for number in numbers)
            return Request(rsa_key(*primes), input=take(32))


def usual_request(algorithm: str, seed: int) -> Request:
    """AES-128-CBC, X25519, P-256, Ed25519 and RSA-2048, with 4 KB of any text."""
    source = random.Random(seed)
    take = source.randbytes
    match algorithm:
        case "aes":
            return Request(take(16), take(TIMED_TEXT), take(16))
        case "base64":
            return Request(text=base64.b64encode(take(TIMED_TEXT * 3 // 4)))
        case "chacha20":
            return Request(take(32), take(TIMED_TEXT), take(12))
        case "sha512":
            return Request(text=take(TIMED_TEXT))
        case "ecdh":
            return _x25519(source)
        case "eddsa":
            return Request(take(32), input=take(32))
        case "ecdsa":
            return Request(ec_key(source.getrandbits(255).to_bytes(32)), input=take(32))
        case _:
            return Request(
                rsa_key(_prime(1024, 2 * seed), _prime(1024, 2 * seed + 1)), input=take(32)
            )
