"""Rijndael with 256-bit blocks and keys, to know the values that ccrypt derives from a password."""

WORDS, ROUNDS = 8, 14
SHIFTS = (0, 1, 3, 4)


def _double(byte: int) -> int:
    return (byte << 1) ^ (0x11B if byte & 0x80 else 0)


def _make_box() -> bytes:
    powers = [1]
    while len(powers) < 255:
        powers.append(powers[-1] ^ _double(powers[-1]))
    inverses = {0: 0} | {power: powers[-index] for index, power in enumerate(powers)}
    spread = (x ^ x << 1 ^ x << 2 ^ x << 3 ^ x << 4 for _, x in sorted(inverses.items()))
    return bytes((x ^ x >> 8) & 0xFF ^ 0x63 for x in spread)


BOX = _make_box()


def _xor(one: bytes, other: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(one, other, strict=False))


def round_keys(key: bytes) -> bytes:
    keys, constant = key, 1
    for index in range(WORDS, WORDS * (ROUNDS + 1)):
        word = keys[-4:]
        if index % WORDS == 0:
            word = _xor((word[1:] + word[:1]).translate(BOX), bytes([constant, 0, 0, 0]))
            constant = _double(constant)
        elif index % WORDS == 4:
            word = word.translate(BOX)
        keys += _xor(word, keys[-4 * WORDS :])
    return keys


def _mix(column: bytes) -> bytes:
    total = column[0] ^ column[1] ^ column[2] ^ column[3]
    return bytes(column[i] ^ total ^ _double(column[i] ^ column[(i + 1) % 4]) for i in range(4))


def encrypt(key: bytes, block: bytes) -> bytes:
    keys = round_keys(key)
    block = _xor(block, keys)
    for number in range(1, ROUNDS + 1):
        block = bytes(BOX[block[(i + 4 * SHIFTS[i % 4]) % 32]] for i in range(32))
        if number < ROUNDS:
            block = b"".join(_mix(block[i : i + 4]) for i in range(0, 32, 4))
        block = _xor(block, keys[32 * number :])
    return block


def ccrypt_key(password: bytes) -> bytes:
    key = digest = bytes(32)
    for start in range(0, len(password), 32):
        key = _xor(key, password[start : start + 32].ljust(32, b"\0"))
        digest = encrypt(key, digest)
        key = round_keys(key)[-32:]
    return digest
