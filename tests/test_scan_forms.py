"""`harden scan` knows each file format, and each form that a secret takes in memory.

The expected bytes come from openssl and from Python, not from the scanner's own code. Round keys
and GHASH tables are checked against a real OpenSSL process in test_nginx_residue.py.
"""

import base64
import hashlib
import os
import re

import pytest

from tests.support import product
from tests.support.keys import generate_key, openssl

RSA_NAMES = {
    "privateExponent": "d",
    "prime1": "p",
    "prime2": "q",
    "exponent1": "dP",
    "exponent2": "dQ",
    "coefficient": "qInv",
}


@pytest.fixture
def forms_in(harden, holder):
    def look(content, secret, *options):
        with holder.holding(content) as process:
            return product.scan(harden, process.pid, secret, options=options).forms(protected=False)

    return look


def values_of(key):
    text = openssl("pkey", "-in", key, "-noout", "-text").decode()
    fields = re.findall(r"^(\w+):\n((?: +[0-9a-f:]+\n)+)", text, re.MULTILINE)
    return {name: bytes.fromhex(digits.replace(":", " ")) for name, digits in fields}


def kdf(name, length, **options):
    arguments = [f"-kdfopt={option}:{value}" for option, value in options.items()]
    return openssl("kdf", "-binary", "-keylen", str(length), *arguments, name)


def test_rsa_values(forms_in, authority):
    key = authority.identity("rsa").key
    values = values_of(key)
    for field, name in RSA_NAMES.items():
        assert forms_in(values[field], key) == {f"RSA {name}, big-endian"}
        assert forms_in(values[field][::-1], key) == {f"RSA {name}, little-endian limbs"}
    p, inverse = (int.from_bytes(values[field]) for field in ("prime1", "coefficient"))
    for number, form in [
        (2**1024 % p, "RSA p, Montgomery R"),
        (2**2048 % p, "RSA p, Montgomery R^2"),
        (inverse * 2**1024 % p, "RSA qInv, Montgomery form"),
        (sum((p >> 52 * i) % 2**52 << 64 * i for i in range(16)), "RSA p, 52-bit limbs"),
    ]:
        assert forms_in(number.to_bytes(128, "little"), key) == {form}


def test_further_rsa_primes(forms_in, tmp_path):
    key = tmp_path / "key"
    openssl("genrsa", "-primes", "3", "-out", key, "2048")
    assert forms_in(values_of(key)["prime3"], key) == {"RSA further prime, big-endian"}


def test_curve_keys(forms_in, tmp_path):
    def private(algorithm):
        key = generate_key(tmp_path / algorithm, algorithm)
        return key, values_of(key)["priv"]

    key, scalar = private("ecdsa")
    assert forms_in(scalar, key) == {"EC scalar, big-endian"}
    assert forms_in(scalar[::-1], key) == {"EC scalar, little-endian limbs"}
    key, scalar = private("x25519")
    assert forms_in(scalar, key) == {"X25519 scalar"}
    key, seed = private("ed25519")
    expanded = bytearray(hashlib.sha512(seed).digest())
    expanded[0] &= 248
    expanded[31] = expanded[31] & 63 | 64
    assert forms_in(seed, key) == {"Ed25519 seed"}
    assert forms_in(expanded, key) == {"Ed25519 expanded scalar", "Ed25519 prefix"}
    key, seed = private("ed448")
    expanded = hashlib.shake_256(seed).digest(114)
    assert forms_in(seed, key) == {"Ed448 seed"}
    assert forms_in(expanded, key) == {"Ed448 expanded scalar", "Ed448 prefix"}


@pytest.mark.parametrize("algorithm", ["rsa", "ecdsa", "ed25519"])
def test_pem_text_is_one_copy(harden, holder, authority, algorithm):
    key = authority.identity(algorithm).key
    pem = key.read_bytes()
    for text in (pem, pem.replace(b"\n", b"\r\n"), pem.replace(b"\n", b"")):
        with holder.holding(text) as process:
            [row] = product.scan(harden, process.pid, key).rows
        assert (row["form"], row["copies"]) == ("PEM text", 1)


def test_public_values_never_count(forms_in, authority):
    rsa, ecdsa = authority.identity("rsa"), authority.identity("ecdsa")
    modulus = values_of(rsa.key)["modulus"]
    lines = rsa.key.read_bytes().splitlines(keepends=True)
    assert base64.b64decode(b"".join(lines[2:7])) in modulus
    public = modulus + modulus[::-1] + b"".join(lines[:7]) + rsa.certificate.read_bytes()
    assert forms_in(public, rsa.key) == set()
    assert forms_in(lines[-3], rsa.key) == {"PEM text"}
    assert forms_in(values_of(ecdsa.key)["pub"], ecdsa.key) == set()


@pytest.mark.parametrize(("algorithm", "field"), [("rsa", "prime1"), ("ecdsa", "priv")])
def test_file_formats(forms_in, authority, tmp_path, algorithm, field):
    identity = authority.identity(algorithm)
    pem, value = identity.key.read_bytes(), values_of(identity.key)[field]
    path, password = tmp_path / "key", tmp_path / "password"
    password.write_bytes(b"\xef\xbb\xbfanother\r\nword\r\n")
    commands = [
        "pkey -traditional",
        "pkey -outform DER",
        "pkey -text",
        "pkcs8 -topk8 -nocrypt -outform DER",
        "pkcs8 -topk8 -passout pass:word",
        "pkcs8 -topk8 -v2 des3 -outform DER -passout pass:word",
        "pkcs8 -topk8 -scrypt -passout pass:word",
        "pkey -traditional -aes256 -passout pass:word",
        "pkey -traditional -des3 -passout pass:word",
    ]
    files = [openssl(*command.split(), stdin=pem) for command in commands]
    files += [
        identity.certificate.read_bytes() + pem,
        b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n"),
        pem.decode().encode("utf-16"),
    ]
    expected = forms_in(value, identity.key)
    assert len(expected) == 1
    for content in files:
        path.write_bytes(content)
        assert forms_in(value, path, f"--passphrase=file:{password}") == expected


@pytest.mark.parametrize(("digest", "size", "key_size"), [("SHA256", 32, 16), ("SHA384", 48, 32)])
def test_tls13_keys(forms_in, tmp_path, digest, size, key_size):
    client_random, secret, exporter = os.urandom(32), os.urandom(size), os.urandom(size)
    log = tmp_path / "keys.log"
    log.write_text(
        f"\ufeffSERVER_TRAFFIC_SECRET_0 {client_random.hex()} {secret.hex()}\r\n"
        f"EXPORTER_SECRET {client_random.hex()} {exporter.hex().upper()}\r\n"
    )

    def expand(label, length):
        options = {"mode": "EXPAND_ONLY", "digest": digest, "hexkey": secret.hex()}
        return kdf("TLS13-KDF", length, **options, prefix="tls13 ", label=label)

    key = expand("key", key_size)
    h = openssl("enc", f"-aes-{8 * key_size}-ecb", "-nopad", "-K", key.hex(), stdin=bytes(16))
    swapped = b"".join(key[i : i + 4][::-1] for i in range(0, key_size, 4))
    for content, form in [
        (secret, "TLS 1.3 traffic secret"),
        (bytes(byte ^ 0x5C for byte in secret), "TLS 1.3 traffic secret, HMAC pad"),
        (exporter, "TLS 1.3 exporter secret"),
        (expand("finished", size), "TLS 1.3 finished key"),
        (key, "TLS 1.3 write key"),
        (swapped, "TLS 1.3 write key, byte-swapped AES round keys"),
        (h, "TLS 1.3 write key, GHASH key"),
        (h[:8][::-1] + h[8:][::-1], "TLS 1.3 write key, GHASH key as two words"),
    ]:
        assert forms_in(content, log) == {form}
    assert forms_in(client_random, log) == set()


def test_tls12_keys_need_the_server_random(forms_in, tmp_path):
    client, server, master = os.urandom(32), os.urandom(32), os.urandom(48)
    log = tmp_path / "keys.log"
    log.write_text(f"CLIENT_RANDOM {client.hex()} {master.hex()}\n")
    seed = b"key expansion" + server + client
    block = kdf("TLS1-PRF", 64, digest="SHA384", hexsecret=master.hex(), hexseed=seed.hex())
    assert forms_in(master + block, log) == {"TLS 1.2 master secret"}
    assert forms_in(server + client + block, log) == {"TLS 1.2 key block"}
    assert forms_in(server + client, log) == set()
