"""Hardened /usr/bin/openssl does what the stock one does.

A command with one right answer must print the same as stock. The result of a randomised command is
checked by stock, and hardened openssl must in turn accept stock's.
"""

import contextlib
import os
import re
import shlex
import shutil
import socket
import subprocess

import pytest

from tests.support import clients, keys
from tests.support.keys import OPENSSL
from tests.support.processes import TIMEOUT, free_ports, wait_until

KEY = "000102030405060708090a0b0c0d0e0ff0e1d2c3b4a5968778695a4b3c2d1e0f"
IV = KEY[32:]
LEGACY = "-provider legacy -provider default"
MESSAGE = os.urandom(20_000)

CONFIG = """\
[ca]
default_ca = issuer
[issuer]
database = issued.txt
new_certs_dir = .
rand_serial = yes
unique_subject = no
certificate = ca.crt
private_key = ca.key
default_md = sha256
default_days = 1
default_crl_days = 1
policy = any_name
[any_name]
commonName = supplied
[tsa]
default_tsa = stamper
[stamper]
serial = tsa.serial
signer_cert = tsa.crt
signer_key = rsa.key
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256
"""

PREPARATION = """\
genpkey -genparam -algorithm DSA -pkeyopt dsa_paramgen_bits:2048 -out dsa.params
genpkey -paramfile dsa.params -out dsa.key
genpkey -algorithm X25519 -out x25519.key
genpkey -algorithm X448 -out x448.key
genpkey -algorithm ED448 -out ed448.key
genpkey -algorithm SM2 -out sm2.key
genpkey -algorithm EC -pkeyopt group:P-384 -out p384.key
genpkey -algorithm EC -pkeyopt group:P-521 -out p521.key
genpkey -algorithm EC -pkeyopt group:sect283k1 -out binary.key
genpkey -algorithm DH -pkeyopt group:ffdhe2048 -out dh.key
pkey -in rsa.key -aes128 -passout pass:word -out encrypted.key
req -new -key ecdsa.key -subj /CN=request -out request.csr
req -x509 -key rsa.key -subj /CN=tsa -addext extendedKeyUsage=critical,timeStamping -out tsa.crt
dgst -sha256 -binary -out digest message
ts -query -data message -cert -out query.tsq
ca -config test.cnf -gencrl -out ca.crl
pkcs12 -export -in rsa.crt -inkey rsa.key -passout pass:word -out bundle.p12
"""

CIPHERS = """aes-128-cbc aes-192-ctr aes-256-cfb aes-256-ofb aes-128-ecb chacha20 camellia-256-cbc
    aria-128-ctr sm4-cbc des-ede3-cbc"""
DIGESTS = "md5 sha1 sha256 sha512 sha3-256 shake128 blake2b512 sm3 ripemd160"
AGREEMENT_KEYS = "ecdsa p384 p521 binary x25519 x448 dh"
ALL_KEYS = f"rsa dsa ed25519 ed448 sm2 {AGREEMENT_KEYS}"

DETERMINISTIC = [
    "version -a",
    "list -digest-algorithms -cipher-algorithms -mac-algorithms -kdf-algorithms",
    "list -public-key-algorithms -signature-algorithms",
    f"list -providers -verbose {LEGACY}",
    "ciphers -V ALL",
    "engine -c -t",
    "errstr 0A000410",
    "prime -hex FFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEFFFFFFFFFFFFFFFF",
    *(f"pkey -in {name}.key -text" for name in ALL_KEYS.split()),
    "pkey -in rsa.key -pubout -outform DER",
    "pkey -in encrypted.key -passin pass:word",
    "rsa -in rsa.key -check -modulus -traditional",
    "rsa -in rsa.key -outform MSBLOB",
    "ec -in ecdsa.key -check -text -conv_form compressed",
    "ecparam -name secp384r1 -param_enc explicit -text",
    "dsa -in dsa.key -text -modulus",
    "pkeyparam -in dsa.params -text",
    "pkcs8 -topk8 -nocrypt -in ecdsa.key -outform DER",
    "pkcs12 -in bundle.p12 -passin pass:word -noenc -info",
    "asn1parse -in rsa.key -dump",
    "storeutl -text rsa.key",
    "storeutl -passin pass:word bundle.p12",
    "req -in request.csr -text -verify",
    "req -new -key rsa.key -subj /CN=same",
    "x509 -in rsa.crt -text -fingerprint -pubkey",
    "x509 -in ed25519.crt -x509toreq -key ed25519.key",
    "crl -in ca.crl -CAfile ca.crt -text",
    "crl2pkcs7 -in ca.crl -certfile rsa.crt",
    "verify -CAfile ca.crt -CRLfile ca.crl -crl_check rsa.crt ecdsa.crt ed25519.crt",
    "spkac -key rsa.key -challenge word",
    *(f"dgst -{digest} message" for digest in DIGESTS.split()),
    f"dgst {LEGACY} -whirlpool message",
    "dgst -sha384 -hmac word message",
    "dgst -sha256 -sign rsa.key message",
    f"mac -digest SHA256 -macopt hexkey:{KEY} -in message HMAC",
    f"mac -cipher AES-256-CBC -macopt hexkey:{KEY} -in message CMAC",
    f"mac -cipher AES-256-GCM -macopt hexkey:{KEY} -macopt hexiv:{IV} -in message GMAC",
    *(f"mac -macopt hexkey:{KEY} -in message {mac}" for mac in ("Poly1305", "KMAC128")),
    f"mac -macopt hexkey:{IV} -in message SipHash",
    "kdf -keylen 64 -digest SHA256 -kdfopt key:word -kdfopt salt:salt HKDF",
    "kdf -keylen 64 -digest SHA256 -kdfopt secret:word -kdfopt seed:seed TLS1-PRF",
    "kdf -keylen 64 -digest SHA512 -kdfopt pass:word -kdfopt salt:salt -kdfopt iter:99 PBKDF2",
    "kdf -keylen 64 -kdfopt pass:word -kdfopt salt:salt -kdfopt n:1024 SCRYPT",
    *(f"enc -{name} -pbkdf2 -k word -S {IV[:16]} -in message" for name in CIPHERS.split()),
    *(f"enc {LEGACY} -{name} -pbkdf2 -k word -nosalt -in message" for name in ("bf", "rc4", "des")),
    f"enc -aes-256-cbc -K {KEY} -iv {IV} -a -in message",
    *(f"passwd -{scheme} -salt salt word" for scheme in ("1", "5", "6", "apr1")),
    "pkeyutl -sign -inkey rsa.key -in digest -pkeyopt digest:sha256",
    *(f"pkeyutl -sign -rawin -inkey {name}.key -in message" for name in ("ed25519", "ed448")),
    *(f"pkeyutl -derive -inkey {name}.key -peerkey {name}.pub" for name in AGREEMENT_KEYS.split()),
    "ts -query -in query.tsq -text",
]

REFUSED = [
    "pkey -in missing.key",
    "pkey -in message",
    "pkey -in encrypted.key -passin pass:wrong",
    "pkcs12 -in bundle.p12 -passin pass:wrong",
    "verify -no-CApath -no-CAstore -CAfile tsa.crt rsa.crt",
    "dgst -verify rsa.pub -signature digest message",
    "enc -bf -pbkdf2 -k word -nosalt -in message",
]

VALID_KEY = "pkey -in out -check -noout", b"Key is valid"
VALID_CERTIFICATE = "verify -CAfile ca.crt out", b"out: OK"
GENERATED = ["RSA", "RSA-PSS", "ED25519", "ED448", "X25519", "X448", "EC -pkeyopt group:P-256"]

# A command that writes the file "out", a command that checks it, and what the check must print.
RANDOMISED = [
    *((f"genpkey -algorithm {algorithm} -out out", *VALID_KEY) for algorithm in GENERATED),
    ("genpkey -algorithm DH -pkeyopt group:ffdhe2048 -out out", *VALID_KEY),
    ("genrsa -primes 3 -out out 2048", *VALID_KEY),
    ("gendsa -out out dsa.params", *VALID_KEY),
    ("ecparam -genkey -name brainpoolP256r1 -noout -out out", *VALID_KEY),
    ("dhparam -dsaparam -out out 1024", "dhparam -in out -text", b"(1024 bit)"),
    *(
        (
            f"{command} -passout pass:word -out out",
            "pkey -in out -passin pass:word -check",
            b"valid",
        )
        for command in (
            "pkcs8 -topk8 -in rsa.key",
            "pkcs8 -topk8 -scrypt -in ed25519.key",
            "rsa -in rsa.key -traditional -des3",
            "ec -in ecdsa.key -aes256",
        )
    ),
    *(
        (
            f"pkcs12 -export {option} -in rsa.crt -inkey rsa.key -passout pass:word -out out",
            f"pkcs12 {option} -in out -passin pass:word -noenc",
            b"BEGIN PRIVATE KEY",
        )
        for option in ("", "-legacy")
    ),
    (
        "req -newkey rsa:2048 -noenc -keyout new.key -subj /CN=new -out out",
        "req -in out -verify -noout",
        b"verify OK",
    ),
    ("x509 -req -in request.csr -CA ca.crt -CAkey ca.key -out out", *VALID_CERTIFICATE),
    ("ca -config test.cnf -batch -in request.csr -out out", *VALID_CERTIFICATE),
    ("ca -config test.cnf -gencrl -out out", "crl -in out -CAfile ca.crt -noout", b"verify OK"),
    *(
        (
            f"dgst {options} -sign {name}.key -out out message",
            f"dgst {options} -verify {name}.pub -signature out message",
            b"Verified OK",
        )
        for name, options in [
            ("rsa", "-sigopt rsa_padding_mode:pss"),
            ("sm2", "-sm3"),
            *((name, "-sha256") for name in ("dsa", "ecdsa", "p384", "p521", "binary")),
        ]
    ),
    *(
        (
            f"pkeyutl -encrypt -inkey {key} -in text -out out",
            f"pkeyutl -decrypt -inkey {key} -in out",
            b"plain text",
        )
        for key in ("rsa.key", "rsa.key -pkeyopt rsa_padding_mode:oaep", "sm2.key")
    ),
    (
        "enc -aes256 -pbkdf2 -k a -in message -out out",
        "enc -d -aes256 -pbkdf2 -k a -in out",
        MESSAGE,
    ),
    *(
        (
            f"{tool} -sign -binary -nodetach -signer {name}.crt -inkey {name}.key"
            " -in message -out out",
            f"{tool} -verify -CAfile ca.crt -in out",
            MESSAGE,
        )
        for tool, name in [("cms", "rsa"), ("cms", "ecdsa"), ("smime", "rsa")]
    ),
    *(
        (
            f"{tool} -encrypt -binary -{cipher} -in message -out out {name}.crt",
            f"{tool} -decrypt -inkey {name}.key -recip {name}.crt -in out",
            MESSAGE,
        )
        for tool, cipher, name in [
            ("cms", "aes-256-gcm", "rsa"),
            ("cms", "aes128", "ecdsa"),
            ("smime", "aes256", "rsa"),
        ]
    ),
    (
        "ts -reply -config test.cnf -queryfile query.tsq -out out",
        "ts -verify -queryfile query.tsq -in out -CAfile tsa.crt",
        b"Verification: OK",
    ),
    (
        "ocsp -index index.txt -CA ca.crt -rsigner ca.crt -rkey ca.key -issuer ca.crt"
        " -cert rsa.crt -noverify -respout out",
        "ocsp -respin out -CAfile ca.crt -issuer ca.crt -cert rsa.crt -no_nonce",
        b"rsa.crt: good",
    ),
]


@pytest.fixture(scope="module")
def hardened_openssl(hardened, protection_keys):
    return hardened(OPENSSL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openssl")
    authority = keys.Authority(folder)
    for algorithm in ("rsa", "ecdsa", "ed25519"):
        identity = authority.identity(algorithm)
        shutil.copy(identity.key, folder / f"{algorithm}.key")
        shutil.copy(identity.certificate, folder / f"{algorithm}.crt")
    (folder / "message").write_bytes(MESSAGE)
    for name, text in {"text": "plain text", "test.cnf": CONFIG, "issued.txt": ""}.items():
        (folder / name).write_text(text)
    public_keys = [f"pkey -in {name}.key -pubout -out {name}.pub" for name in ALL_KEYS.split()]
    for command in PREPARATION.splitlines() + public_keys:
        keys.openssl(*command.split(), cwd=folder)
    return folder


@pytest.fixture
def run(folder):
    def run_command(binary, command, stdin=b"", succeeds=True):
        arguments = [binary, *shlex.split(command)]
        result = subprocess.run(
            arguments, input=stdin, cwd=folder, capture_output=True, timeout=TIMEOUT
        )
        assert b"harden:" not in result.stderr
        assert result.returncode >= 0, f"killed by signal {-result.returncode}"
        assert (result.returncode == 0) == succeeds, result.stderr.decode()
        return result

    return run_command


def short(command):
    return command.replace(KEY, "KEY").replace(IV, "IV")[:70]


@pytest.mark.parametrize("command", DETERMINISTIC, ids=short)
def test_same_output(run, hardened_openssl, command):
    stock, result = run(OPENSSL, command), run(hardened_openssl, command)
    assert stock.stdout
    assert (result.stdout, result.stderr) == (stock.stdout, stock.stderr)


@pytest.mark.parametrize("command", REFUSED)
def test_same_refusal(run, hardened_openssl, command):
    stock, result = (run(binary, command, succeeds=False) for binary in (OPENSSL, hardened_openssl))
    assert (result.returncode, result.stdout) == (stock.returncode, stock.stdout)
    # The lines of the error queue start with a thread's address.
    address = re.compile(rb"^[0-9A-F]+:error:", re.MULTILINE)
    assert address.sub(b"", result.stderr) == address.sub(b"", stock.stderr)


@pytest.mark.parametrize(
    ("make", "check", "expected"), RANDOMISED, ids=[short(case[0]) for case in RANDOMISED]
)
def test_cross_checked(run, folder, hardened_openssl, make, check, expected):
    for maker, checker in [(hardened_openssl, OPENSSL), (OPENSSL, hardened_openssl)]:
        (folder / "out").unlink(missing_ok=True)
        run(maker, make)
        result = run(checker, check)
        assert expected in result.stdout + result.stderr


def test_random_bytes_and_primes(run, hardened_openssl):
    first, second = (run(hardened_openssl, "rand 100000").stdout for _ in range(2))
    assert (len(first), len(set(first))) == (100_000, 256)
    assert first != second
    prime = int(run(hardened_openssl, "prime -generate -bits 256").stdout)
    assert prime.bit_length() == 256
    assert run(OPENSSL, f"prime {prime}").stdout.endswith(b") is prime\n")


@pytest.mark.parametrize("options", ["-bytes 1024 -evp aes-128-gcm", "-multi 2 ecdhx25519"])
def test_speed(run, hardened_openssl, options):
    """Its timer signal arrives while the library is at work."""
    last_line = run(hardened_openssl, f"speed -seconds 1 {options}").stdout.splitlines()[-1]
    assert float(last_line.split()[-1].rstrip(b"k")) > 0


@contextlib.contextmanager
def s_server(binary, folder, options):
    [port] = free_ports(1)
    command = [binary, "s_server", "-accept", f"127.0.0.1:{port}", "-www", *options.split()]
    log = folder / "s_server.log"
    with log.open("wb") as output:
        server = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)

    def listening():
        assert server.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(listening, "s_server")
        yield port
        assert server.poll() is None
    finally:
        server.kill()
        server.wait()
        assert "harden:" not in log.read_text()


@pytest.mark.parametrize("version", ["-tls1_2", "-tls1_3"])
@pytest.mark.parametrize("algorithm", ["rsa", "ecdsa", "ed25519"])
@pytest.mark.parametrize("side", ["server", "client"])
def test_tls(run, folder, hardened_openssl, side, algorithm, version):
    server, client = (hardened_openssl, OPENSSL)[:: 1 if side == "server" else -1]
    identity = f"-cert {algorithm}.crt -key {algorithm}.key"
    with s_server(server, folder, f"{identity} -Verify 1 -CAfile ca.crt") as port:
        connect = shlex.join(map(str, clients.s_client_arguments(port, folder / "ca.crt")))
        for option, outcome in [("-sess_out", b"\nNew, "), ("-sess_in", b"\nReused, ")]:
            command = f"{connect} {identity} {version} {option} session"
            report = run(client, command, stdin=clients.LAST_REQUEST).stdout
            assert outcome in report
            assert b"200 ok" in report
    command = "sess_id -in session -text"
    assert run(hardened_openssl, command).stdout == run(OPENSSL, command).stdout
