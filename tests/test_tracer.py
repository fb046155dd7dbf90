"""What the tracer records of `testbins/flows`, read from the cached profile."""

import json
import re
from pathlib import Path

import pytest

from tests.support.processes import run
from tests.support.testbins import SOURCES, build, build_library

FLOWS = SOURCES / "flows"
KEY = b"QzKvXwJqZkVxWjqzkvxwjQZKVXWJzqvk"
LONG_TERM, CONNECTION = 1, 2

# The flag in /proc/cpuinfo that a move needs, where that is more than AVX2.
NEEDS = {
    "keep_adx": "adx",
    "keep_adox": "adx",
    "keep_sha": "sha_ni",
    "keep_sha_implicit": "sha_ni",
    "keep_vaes": "vaes",
    "keep_avx512": "avx512vl",
    "keep_avx512_masked": "avx512vl",
}
PROCESSOR = {"avx2", *Path("/proc/cpuinfo").read_text().split()}
MOVED = {"keep": (LONG_TERM, 32), "half": (LONG_TERM, 16), "drop": (0, 0), "chosen": (0, 0)}

# The tags of each case's object, and its longest run of tagged bytes.
CASES = {
    name: MOVED[kind]
    for name, kind in re.findall(
        r"MOVE\(((keep|half|drop|chosen)_\w+)", (FLOWS / "flows.c").read_text()
    )
    if NEEDS.get(name, "avx2") in PROCESSOR
} | {
    "other_file": (0, 0),
    "vectored_read": (LONG_TERM, 32),
    "mapped_file": (LONG_TERM, 32),
    "random": (CONNECTION, 32),
    "urandom": (CONNECTION, 32),
    "mixed": (LONG_TERM | CONNECTION, 32),
    "remapped": (LONG_TERM, 32),
    "thread": (LONG_TERM, 32),
    "fork": (LONG_TERM, 32),
    "after_failed_exec": (LONG_TERM, 32),
    "signal_frame": (LONG_TERM, 24),
    "public_bytes": (0, 0),
    "unmet_condition": (LONG_TERM, 32),
    "public_result": (0, 0),
}


class Trace:
    def __init__(self, harden, folder, calls):
        sources = (FLOWS / "flows.c", FLOWS / "moves.S")
        flags = ("-O0", "-fno-builtin", "-Wl,-z,lazy")
        library = build_library(folder / "libflows.so", *sources, *flags)
        driver = build(folder / "driver", FLOWS / "driver.c", library, f"-Wl,-rpath,{folder}")
        model = folder / "flows.toml"
        environment = f'environment = {{ CALLS = "{" ".join(calls)}" }}\n'
        model.write_text((FLOWS / "flows.toml").read_text() + environment)
        command = (harden, "show", driver, "--model", model)
        self.shown = run("env", f"XDG_CACHE_HOME={folder}", *command).decode()
        (cached,) = folder.glob("harden/*.json")
        self.text = cached.read_text()
        self.profile = json.loads(self.text)
        rows = map(str.split, run("nm", "-S", library).decode().splitlines())
        self.symbols = {
            row[3]: range(int(row[0], 16), int(row[0], 16) + int(row[1], 16))
            for row in rows
            if len(row) == 4
        }

    def within(self, table, symbol):
        return [value for (_, at), value in self.profile[table] if at in self.symbols[symbol]]

    def sites(self, function):
        return [site for site in self.profile["sites"] if site[1] in self.symbols[function]]

    def objects(self, function):
        sites = self.sites(function)
        assert sites, f"{function} did not allocate"
        return [facts for chain, facts in self.profile["allocations"] if chain["calls"][0] in sites]

    def contents(self, function):
        held = [objects["contents"] for objects in self.objects(function)]
        return max(((each["tags"], each["longest_run"]) for each in held), default=(0, 0))


@pytest.fixture(scope="module")
def trace(harden, tmp_path_factory):
    calls = [f"case_{name}" for name in CASES]
    calls += ["free_secret", "case_reused_memory", "receive", "make_counted"]
    calls += ["fill_global", "fill_frame", "clear_frame"]
    return Trace(harden, tmp_path_factory.mktemp("flows"), calls)


@pytest.mark.parametrize("name", CASES)
def test_tags_follow_the_data(trace, name):
    assert trace.contents(f"case_{name}") == CASES[name]


@pytest.mark.parametrize("name", CASES)
def test_what_a_secret_chose_is_dependent_too(trace, name):
    dependent = any(objects["contents"]["dependent"] for objects in trace.objects(f"case_{name}"))
    assert dependent == (name.startswith("chosen") or CASES[name] != (0, 0))


def test_fresh_memory_has_no_tags(trace):
    assert trace.contents("free_secret") == (LONG_TERM, 32)
    assert trace.contents("case_reused_memory") == (0, 0)


def test_an_object_is_counted_once(trace):
    assert [objects["count"] for objects in trace.objects("load_key")] == [1]


def test_loads_and_stores_of_secrets_are_recorded(trace):
    moved = [(each["loaded"], each["stored"]) for each in trace.within("accesses", "keep_avx2")]
    assert moved == [(LONG_TERM, 0), (0, LONG_TERM)]


def test_other_accesses_to_a_secret_object_are_recorded(trace):
    accesses = trace.within("accesses", "count_use")
    other = {"loaded": 0, "stored": 0, "frame": 0, "sites": trace.sites("make_counted")}
    assert accesses == [other, other]


def test_a_secret_frame_belongs_to_the_function_that_owns_it(trace):
    def frame_tags(function):
        return {access["frame"] for access in trace.within("accesses", function)} - {0}

    assert frame_tags("fill_frame") == {LONG_TERM}
    assert frame_tags("clear_frame") == frame_tags("copy_key") == set()


def test_secret_globals_are_recorded_by_word(trace):
    words = trace.within("secret_globals", "secret_global")
    assert words == [{"tags": LONG_TERM, "longest_run": 32, "dependent": True}] * 4
    assert len(trace.profile["secret_globals"]) == 4


def test_objects_that_the_program_reads_or_a_peer_fills_are_marked(trace):
    def marks(function):
        (objects,) = trace.objects(function)
        return objects["handed_out"], objects["received"]

    assert marks("hand_out") == (True, False)
    assert marks("receive") == (False, True)
    assert marks("load_key") == (False, False)


def test_tagged_output_raises_the_alarm(harden, trace, tmp_path):
    leaking = Trace(
        harden, tmp_path, ["leak", "case_keep_avx2", "case_fork", "case_after_failed_exec"]
    )
    assert (trace.profile["tagged_output"], leaking.profile["tagged_output"]) == (0, 5)
    assert "derived from secrets" in " ".join(leaking.shown.split())
    assert "derived from secrets" not in " ".join(trace.shown.split())


def test_a_profile_holds_no_secret(trace):
    assert KEY in (FLOWS / "driver.c").read_bytes()
    for start in range(0, len(KEY), 8):
        piece = KEY[start : start + 8]
        numbers = (int.from_bytes(piece, order) for order in ("little", "big"))
        for form in (piece.decode(), piece.hex(), str(list(piece))[1:-1], *map(str, numbers)):
            assert form.replace(" ", "") not in trace.text
