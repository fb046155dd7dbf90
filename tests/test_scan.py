"""`harden scan`: where it looks, what it does to the process, and how it fails."""

import json
import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from tests.support import processes, product
from tests.support.keys import openssl

SECRET = os.urandom(48)


@pytest.fixture
def secret(tmp_path):
    path = tmp_path / "secret"
    path.write_bytes(SECRET)
    return path


def scan_command(harden, pid, *arguments, **options):
    command = [harden, "scan", "--pid", str(pid), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


@pytest.mark.parametrize("place", ["memory", "undumped", "shared"])
def test_ordinary_memory_is_exposed(harden, holder, secret, place):
    with holder.holding(SECRET, place) as process:
        found = product.scan(harden, process.pid, secret)
    assert (found.exposed, found.protected) == (1, 0)
    assert found.rows[0]["locations"][0]["length"] == len(SECRET)


@pytest.mark.usefixtures("protection_keys")
def test_keyed_memory_is_protected(harden, holder, secret):
    with holder.holding(SECRET, "keyed undumped") as process:
        found = product.scan(harden, process.pid, secret)
    assert (found.exposed, found.protected, found.open_keys) == (0, 1, set())
    assert found.rows[0]["protection_key"] == 1


@pytest.mark.parametrize(
    ("register", "name", "length"), [("r12", "r12", 8), ("xmm", "mm9", 16), ("ymm", "mm9", 32)]
)
def test_registers_of_any_thread_are_exposed(harden, holder, secret, register, name, length):
    with holder.holding(SECRET[:32], f"register {register}") as process:
        found = product.scan(harden, process.pid, secret)
    assert (found.exposed, found.protected) == (1, 0)
    [location] = found.rows[0]["locations"]
    assert location["register"].endswith(name)
    assert location["length"] == length
    assert location["tid"] != process.pid


@pytest.mark.usefixtures("protection_keys")
@pytest.mark.parametrize(("place", "protected"), [("open domain", 1), ("open", 0)])
def test_registers_are_protected_only_inside_a_domain(harden, holder, secret, place, protected):
    with holder.holding(SECRET[:32], f"register {place}") as process:
        found = product.scan(harden, process.pid, secret)
    assert (found.exposed, found.protected, found.open_keys) == (1 - protected, protected, {1})


@pytest.mark.parametrize(
    ("content", "options", "copies"),
    [
        (bytes(16) + SECRET[16:], (), 1),
        (SECRET[3:19], (), 1),
        (SECRET[3:18], (), 0),
        (SECRET[8:16], ("--min-length=8",), 1),
        (SECRET * 3, (), 3),
    ],
    ids=["freed-chunk", "16-bytes", "15-bytes", "one-word", "three"],
)
def test_partial_and_repeated_copies(harden, holder, secret, content, options, copies):
    with holder.holding(content) as process:
        assert product.scan(harden, process.pid, secret, secret, options=options).exposed == copies


def test_variable_stdin_and_glob(harden, holder, tmp_path):
    word = os.urandom(6).hex()
    (tmp_path / "a.txt").write_text(f"\ufeff{word}\r\n")
    sources = {
        "env:WORD": {"env": {"WORD": word}},
        "stdin": {"input": f"{word}\n"},
        f"file:{tmp_path}/*.txt": {},
    }
    with holder.holding(word.encode()) as process:
        for spec, options in sources.items():
            result = scan_command(harden, process.pid, "--secret", spec, **options)
            assert result.returncode == 1
            assert result.stdout.endswith("(holder): 1 exposed, 0 protected\n")
            assert word not in result.stdout + result.stderr


def test_finding_nothing_is_clean_but_warned_about(harden, holder, secret):
    with holder.holding(b"something else") as process:
        result = scan_command(harden, process.pid, f"--secret=file:{secret}", "--format=json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["schema"], report["rows"]) == (0, 1, [])
    assert report["threads"] == [{"tid": process.pid, "open_keys": []}]
    assert "no copy at all" in result.stderr


def test_names_stay_text(harden, holder, tmp_path, monkeypatch):
    name = "a\x1b[2J\nb"
    monkeypatch.setattr(holder, "program", Path(shutil.copy(holder.program, tmp_path / name)))
    secret = tmp_path / f"{name}.key"
    secret.write_bytes(SECRET)
    with holder.holding(SECRET) as process:
        result = scan_command(harden, process.pid, f"--secret=file:{secret}")
    assert result.stdout.count(r"a\u{1b}[2J\nb") == 2
    assert "\x1b" not in result.stdout


def test_a_stopped_process_stays_stopped_with_its_signals(harden, holder, secret):
    with holder.holding(SECRET) as process:

        def stopped():
            return processes.status(process.pid, "State") == "T"

        process.send_signal(signal.SIGSTOP)
        processes.wait_until(stopped, "the stop")
        process.send_signal(signal.SIGRTMIN)
        assert product.scan(harden, process.pid, secret).exposed == 1
        processes.wait_until(stopped, "the stop to be back")
        process.send_signal(signal.SIGCONT)
        assert process.communicate()[0] == b"1\n"


def test_no_signal_is_lost(harden, holder, secret):
    done, sent = threading.Event(), 0
    with holder.holding(SECRET) as process:

        def send():
            nonlocal sent
            while not done.wait(0.0001):
                process.send_signal(signal.SIGRTMIN)
                sent += 1

        sender = threading.Thread(target=send)
        sender.start()
        try:
            for _ in range(20):
                product.scan(harden, process.pid, secret)
        finally:
            done.set()
            sender.join()
        assert int(process.communicate()[0]) == sent > 0


def assert_refused(result, *words):
    assert (result.returncode, result.stdout) == (2, "")
    assert [word for word in words if word not in result.stderr] == []


def test_a_process_that_has_exited(harden, secret):
    with subprocess.Popen(["true"]) as process:
        processes.wait_until(lambda: not processes.is_alive(process.pid), "the exit")
        result = scan_command(harden, process.pid, f"--secret=file:{secret}")
    assert_refused(result, f"process {process.pid}", "no such process")
    assert_refused(scan_command(harden, 2**31 - 1, f"--secret=file:{secret}"), "no such process")


def test_no_permission(harden, holder, secret, tmp_path, monkeypatch):
    """Without capabilities, nobody may inspect a process whose program they cannot read."""
    program = Path(shutil.copy(holder.program, tmp_path / "unreadable"))
    program.chmod(0o111)
    monkeypatch.setattr(holder, "program", program)
    without_capabilities = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []
    with holder.holding(SECRET) as process:
        command = [harden, "scan", f"--pid={process.pid}", f"--secret=file:{secret}"]
        result = subprocess.run([*without_capabilities, *command], capture_output=True, text=True)
    assert_refused(result, f"process {process.pid}", "no permission", "root")


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("file:missing/*.key", ["missing/*.key", "matches no file"]),
        ("file:.", ["directory"]),
        ("file:[", ["not a valid pattern"]),
        ("env:NOT_SET_ANYWHERE", ["NOT_SET_ANYWHERE", "not set"]),
        ("random", ["`random`", "file:GLOB"]),
        ("symbol:key", ["`symbol:`", "file:GLOB"]),
        ("server.key", ["file:GLOB"]),
    ],
)
def test_bad_spec(harden, holder, tmp_path, spec, words):
    with holder.holding(SECRET) as process:
        assert_refused(scan_command(harden, process.pid, "--secret", spec, cwd=tmp_path), *words)


def test_unusable_secrets(harden, holder, authority, tmp_path):
    identity = authority.identity("rsa")
    pem = identity.key.read_bytes()
    cases = [
        (b"", "empty"),
        (b"abc\n", "too short"),
        (bytes(64), "too regular"),
        (identity.certificate.read_bytes(), "only public values"),
        (openssl("x509", "-in", identity.certificate, "-outform", "DER"), "only public values"),
        (pem[:900], "no END line"),
        (pem[:100] + b"!" + pem[101:], "not base64"),
        (openssl("pkey", "-outform", "DER", stdin=pem)[:900], "damaged"),
        (openssl("pkey", "-aes128", "-passout", "pass:word", stdin=pem), "--passphrase"),
        (openssl("pkcs12", "-export", "-nocerts", "-passout", "pass:", stdin=pem), "PKCS#12"),
        (b"# TLS secrets log file, generated by OpenSSL\n", "no secrets yet"),
        (b"CLIENT_RANDOM 00 11\n", "line 1"),
    ]
    path = tmp_path / "input"
    with holder.holding(SECRET) as process:
        for content, cause in cases:
            path.write_bytes(content)
            result = scan_command(harden, process.pid, f"--secret=file:{path}")
            assert_refused(result, str(path), cause)
