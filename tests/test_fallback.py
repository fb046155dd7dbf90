"""`--fallback mprotect`. Keys are taken away here, so all but one test run on any machine."""

import functools
import json
import re
import signal
import subprocess
import sys

import pytest

from tests.support import clients, memory, product
from tests.support.dialogue import dialogue
from tests.support.keyless import FALLBACK, build_key_filter, launcher
from tests.support.nginx import NGINX, Nginx
from tests.support.own_code import KEY, protect
from tests.support.processes import TIMEOUT, run, wait_until_asleep
from tests.support.testbins import SOURCES, Pair, Program, Toy, build
from tests.test_domains import attack
from tests.test_mask_snapshots import MASK_DISTANCE, tells_the_key_by_swapping, watch

# It has neither RDPKRU nor WRPKRU. The limit spares it the runtime's large reservations.
EMULATOR = ("prlimit", f"--as={8 << 30}", "qemu-x86_64", "-cpu", "max,-pku")
MASKING = pytest.mark.parametrize("options", [(), ("--mask",)], ids=["plain", "masked"])


@pytest.fixture(scope="module")
def keyless(tmp_path_factory):
    key_filter = build_key_filter(tmp_path_factory.mktemp("keyless"))
    return lambda program: launcher(program, key_filter)


@pytest.fixture(scope="module")
def toy(hardened, tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    return Toy(folder, hardened, SOURCES / "runtime/shares.c", options=FALLBACK)


@pytest.fixture(scope="module")
def clearing(hardened, keyless, tmp_path_factory):
    """Like `pair`, for a library whose gates clear the registers of a result too."""
    settings = "results_fit_rax = true\n"
    toy = Toy(tmp_path_factory.mktemp("toy"), hardened, settings=settings, options=FALLBACK)

    def make(name):
        both = toy.pair(name)
        return Pair(both.stock, Program(keyless(both.hardened.path), toy.folder))

    return functools.cache(make)


@pytest.fixture(scope="module")
def stock(toy):
    return functools.cache(lambda name: toy.pair(name).stock)


@pytest.fixture(scope="module")
def output(toy, stock, hardened):
    return lambda name, *more: hardened(stock(name).path, "--model", toy.model, *FALLBACK, *more)


@pytest.fixture(scope="module")
def pair(toy, stock, output, keyless):
    return lambda name, *more: Pair(stock(name), Program(keyless(output(name, *more)), toy.folder))


def is_leak(fact, more):
    return fact.startswith(("readable", "open-", "drift")) or fact in more


def assert_differs_only_in_leaks(stock, hardened, *more):
    leaks = [fact for fact in stock if is_leak(fact, more)]
    assert any(stock[fact] for fact in leaks)
    assert hardened == stock | dict.fromkeys(leaks, 0)


CASES = {
    "gates.c": "callbacks",
    "holding.c": "all-crossing",
    "levels.cc": "nest jump-to-hook jump-to-callback signals-blocked",
    "unwinding.cc": "jump-to-coroutine exceptions cancellations",
}


@pytest.mark.parametrize(
    ("name", "case"), [(name, case) for name, cases in CASES.items() for case in cases.split()]
)
def test_every_way_out_closes_the_domain(pair, name, case):
    assert_differs_only_in_leaks(*pair(name).facts(case))


@pytest.mark.parametrize("stack", [{}, {"ALTERNATE": "1"}], ids=["same-stack", "alternate-stack"])
@pytest.mark.parametrize("case", ["storm-with-calls", "nested", "jumps", "jumps-back-in"])
def test_handlers_see_nothing_of_the_domain(clearing, case, stack):
    assert_differs_only_in_leaks(*clearing("signals.c").facts(case, **stack), "pieces")


@pytest.mark.parametrize("case", ["registers", "stack"])
def test_a_call_leaves_no_key_behind(clearing, case):
    assert_differs_only_in_leaks(*clearing("gates.c").facts(case), "pieces", "in-results")


@pytest.mark.parametrize("case", ["arguments", "results", "coroutine", "destructors"])
def test_calls_give_the_stock_answers(pair, case):
    stock, hardened = pair("gates.c").facts(case)
    assert hardened == stock != {}


def test_a_domain_is_open_to_all_threads_while_one_is_inside(pair):
    stock, hardened = pair("holding.c").facts("one-inside")
    assert set(stock.values()) == {1}
    assert hardened == {"meanwhile": 1, "in-child": 0, "in-raw-child": 0, "afterwards": 0}


@pytest.mark.usefixtures("protection_keys")
def test_keys_are_used_where_there_are_some(toy, output):
    facts = Program(output("holding.c"), toy.folder).facts("one-inside")
    assert set(facts.values()) == {0}


def test_without_the_option_it_stops_and_names_it(toy, stock, hardened, keyless):
    output = hardened(stock("holding.c").path, "--model", toy.model)
    outcome = Program(keyless(output), toy.folder).run("one-inside")
    assert (outcome.status, outcome.facts) == (126, {})
    assert re.fullmatch("harden: .* --fallback mprotect\n", outcome.errors)


@MASKING
@pytest.mark.parametrize("place", ["heap", "stack", "globals"])
def test_a_violation_aborts_with_one_line(pair, place, options):
    violations = pair("violations.c", *options)
    assert violations.stock.run("read", PLACE=place).status == 0
    outcome = violations.hardened.run("read", PLACE=place)
    assert (outcome.status, outcome.facts) == (-signal.SIGABRT, {})
    # Masked variables move to a mapping of their own.
    named = "mappings" if options and place == "globals" else place
    assert re.fullmatch(f"harden: violation: .* in the {named} of .*\n", outcome.errors)


@pytest.mark.parametrize("case", ["crash-outside", "crash-inside"])
def test_other_crashes_reach_the_programs_handler(pair, case):
    stock, hardened = pair("violations.c").facts(case, HANDLERS="1")
    assert hardened == stock == {"handled": signal.SIGSEGV, "address": 4096}


@pytest.mark.parametrize("way", ["prctl", "strict"])
def test_a_filter_lets_the_runtime_work(pair, way):
    assert_differs_only_in_leaks(*pair("confined.c").facts("filtered", WAY=way))


def test_a_log_leads_to_gates_that_need_no_keys(harden, pair, output):
    logging = "--on-violation", "log"
    staged = pair("missed.c", *logging)
    expected = staged.stock.facts("use")
    outcome = staged.hardened.run("use")
    # Its threads look while others are inside.
    steady = {"open-between": 0, "open-in-threads": None}
    assert outcome.facts | {"open-in-threads": None} == expected | steady
    assert "allowed and logged" in outcome.errors
    rebuild = "--profile", output("missed.c", *logging).with_suffix(".violations")
    facts = pair("missed.c", *rebuild).hardened.facts("use")
    assert facts | {"open-in-threads": None} == expected | steady
    report = json.loads(run(harden, "show", output("missed.c", *rebuild), "--format=json"))
    assert "instructions" in {gate["form"] for gate in report["inner_gates"]}
    assert b"No problems" in run(harden, "verify", output("missed.c", *rebuild))


@MASKING
def test_it_runs_on_a_processor_without_the_instructions(toy, stock, output, options):
    def emulated(name):
        return Program(launcher(output(name, *options), *EMULATOR), toy.folder)

    assert_differs_only_in_leaks(
        stock("levels.cc").facts("nest"), emulated("levels.cc").facts("nest")
    )
    outcome = emulated("violations.c").run("handler-read", PLACE="heap")
    assert outcome.status == -signal.SIGABRT
    assert outcome.errors.startswith("harden: violation: ")


@pytest.mark.parametrize("how", [{}, {"THREADED": "1"}], ids=["alone", "threaded"])
def test_a_handler_never_sees_half_a_masked_store(pair, how):
    stock, hardened = pair("masked.c", "--mask").facts("storm", **how)
    assert hardened == stock == {"handled": 200, "torn": 0, "wrong": 0}


def test_masked_memory_tells_nothing(harden, keyless, tmp_path):
    stock = build(tmp_path / "ladder", SOURCES / "masking/ladder.c")
    masked = protect(harden, stock, "--run={} traced heap < /dev/null", "--mask", *FALLBACK)
    key, other_key = 0xB1E4_729D, 0x4D2B_E868
    control = watch(stock, "heap", key, tmp_path)
    assert any(map(tells_the_key_by_swapping, control.blocks.values()))
    one, other = (watch(keyless(masked), "heap", each, tmp_path) for each in (key, other_key))
    assert one.result == control.result != other.result
    assert any(at + MASK_DISTANCE in one.blocks for at in one.blocks)
    assert one.patterns() == other.patterns()


KINDS = ["heap", "environment", "frame", "global", "thread", "shared"]


@pytest.fixture(scope="module")
def holders(harden, keyless, tmp_path_factory):
    stock = build(tmp_path_factory.mktemp("holders") / "holders", SOURCES / "own/holders.c")
    (stock.parent / "key").write_text(KEY)
    runs = [f"--run=printf 'mac one\\nwhere\\n' | {{}} {kind} traced" for kind in KINDS]
    return stock, keyless(protect(harden, stock, *runs, "--secret=env:HOLDER_KEY", *FALLBACK))


@pytest.mark.parametrize("kind", KINDS)
def test_a_programs_own_secrets_are_protected(harden, holders, kind):
    folder = holders[0].parent
    variable = {"HOLDER_KEY": KEY} if kind == "environment" else {}
    seen = []
    for program in holders:
        with dialogue(program, kind, "key", cwd=folder, **variable) as server:
            answers = [server.ask("mac a")]
            wait_until_asleep(server.pid)
            found = product.scan(harden, server.pid, folder / "key")
            # No workload took this path, so it is admitted.
            answers.append(server.ask("check"))
            leaked = server.ask(f"dump {server.ask('where').split()[0]}")
            seen.append((answers, found.exposed > 0, found.protected > 0, leaked, server.end()[0]))
    assert seen[0][1:] == (True, False, KEY, 0)
    assert seen[1] == (seen[0][0], False, True, "", -signal.SIGABRT)


def test_control_crosses_own_gates_as_before(harden, keyless, tmp_path):
    cases = ["exceptions", "jumps", "threads", "processes", "signals", "vectors"]
    stock = build(tmp_path / "crossings", SOURCES / "own/crossings.cc", compiler="c++")
    (tmp_path / "key").write_text(KEY)
    hardened = protect(harden, stock, f"--run={{}} traced {' '.join(cases)}", *FALLBACK)
    outputs = [run(each, "key", *cases, cwd=tmp_path) for each in (stock, keyless(hardened))]
    assert outputs[0] == outputs[1] != b""


@MASKING
def test_a_mapping_is_followed_through_its_changes(harden, keyless, tmp_path, options):
    stock = build(tmp_path / "mappings", SOURCES / "own/mappings.c")
    hardened = protect(harden, stock, "--run={} traced", *FALLBACK, *options)
    (tmp_path / "key").write_text(KEY)
    before, after = (run(p, "key", cwd=tmp_path).decode() for p in (stock, keyless(hardened)))
    assert "--" not in before
    assert after == re.sub(
        r"^(\d+ (?!reused|replaced).*) ..$", r"\1 --", before, flags=re.MULTILINE
    )


# Each hash maps scratch memory for its secrets, and unmaps it again.
HASH_TWICE = """
import ctypes, sys
library, wide = ctypes.CDLL(sys.argv[1]), ctypes.c_uint64
library.sodium_init()
for salt in (b"a" * 16, b"b" * 16):
    out = ctypes.create_string_buffer(16)
    limits = wide(2), wide(1 << 20)
    assert library.crypto_pwhash(out, wide(16), b"word", wide(4), salt, *limits, 2) == 0
    print(out.raw.hex())
"""


def test_a_library_that_is_loaded_late_follows_its_mappings(hardened, tmp_path):
    stock = "/usr/lib/x86_64-linux-gnu/libsodium.so.23"
    command = build_key_filter(tmp_path), sys.executable, "-c", HASH_TWICE
    assert run(*command, hardened(stock, *FALLBACK)) == run(*command, stock) != b""


@pytest.fixture(scope="module")
def servers(hardened, keyless, tmp_path_factory):
    output = tmp_path_factory.mktemp("leaky") / "server"
    stock = build(output, SOURCES / "leaky/server.c", "-lssl", "-lcrypto")
    return stock, keyless(hardened(stock, *FALLBACK))


@pytest.mark.parametrize("where", ["program", "callback", "handler"])
def test_a_planted_read_of_a_private_key_aborts(servers, authority, where):
    before, after = (attack(s, authority.identity("rsa"), where, "memcpy") for s in servers)
    assert before.disclosed > 0
    assert (after.disclosed, after.status) == (0, -signal.SIGABRT)
    assert "(long-term secrets)" in after.errors


def test_nginx_serves_with_its_key_closed(harden, hardened, keyless, authority, tmp_path):
    identity, output = authority.identity("rsa"), hardened(NGINX, *FALLBACK)
    site = f"server {{ listen @front ssl; {identity.directives()} }}"
    scans = []
    for name, binary in {"stock": NGINX, "hardened": keyless(output)}.items():
        with Nginx(binary, tmp_path / name, site) as nginx:
            nginx.reload(site)
            assert clients.curl(nginx.port, authority.certificate) == b"hello\n"
            [worker] = nginx.workers
            wait_until_asleep(worker)
            assert {part.key for part in memory.mappings(worker)} == {0}
            scans.append(product.scan(harden, worker, identity.key))
    assert scans[0].exposed > 0
    assert scans[1].exposures() == []
    assert scans[1].protected > 0


def test_the_output_is_sound_and_says_what_is_weaker(harden, output):
    program = output("gates.c")
    assert b"No problems" in run(harden, "verify", program)
    run(harden, "audit", program.parent)
    assert json.loads(run(harden, "show", program, "--format=json"))["fallback"] == "mprotect"
    assert b"open to all threads" in run(harden, "show", program)


def test_the_check_for_leaks_says_that_it_needs_keys(harden, holders, tmp_path):
    output = holders[0].with_suffix(".protected")
    workload = "--secret=file:key", "--run={} heap key < /dev/null"
    command = [build_key_filter(tmp_path), harden, "verify", output, *workload]
    result = subprocess.run(
        command, cwd=output.parent, capture_output=True, text=True, timeout=TIMEOUT
    )
    assert result.returncode == 2
    assert "needs protection keys" in result.stderr


def test_a_static_program_is_refused(harden, tmp_path):
    stock = build(tmp_path / "ladder", SOURCES / "masking/ladder.c", "-static")
    command = [harden, stock, "-o", tmp_path / "out", *FALLBACK]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 2
    assert re.search("ladder: is statically linked.* leave out --fallback", result.stderr)
