"""`--report`, and what `show` says about the domains."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.browser import browser
from tests.support.nginx import NGINX
from tests.support.processes import run
from tests.support.product import cached_profile


@pytest.fixture(scope="module")
def report(harden, hardened, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.json"
    run(harden, "show", hardened(NGINX), "--report", path)
    return json.loads(path.read_text())


def test_the_long_term_domain_is_a_part_of_the_other(report):
    connection, long_term = report["domains"]
    assert (connection["name"], long_term["name"]) == ("connection", "long-term")
    for unit in ["functions", "memory_instructions"]:
        sizes = [
            long_term["traced"],
            long_term["reachable"],
            connection["reachable"],
            report["code"],
        ]
        counts = [size[unit] for size in sizes]
        assert 0 < counts[0] < counts[1] < counts[2] < counts[3]
    colours = {part["file"]: {colour for *_, colour in part["ranges"]} for part in report["map"]}
    # The one function inside is the one that calls `crypt_r`.
    assert colours["nginx"] == {"outside", "connection"}
    assert colours["libssl.so.3"] == {"connection", "never-seen"}
    assert colours["libcrypto.so.3"] >= {"long-term", "long-term-reachable"}


def test_each_gate_and_allocation_has_a_reason(report):
    reasons = {(gate["reason"], gate["opens"]) for gate in report["inner_gates"]}
    opening = {(reason, True) for reason in ["handles-secrets", "hoisted", "backup", "unseen"]}
    assert reasons == opening | {("needs-no-secret", False)}
    for library in report["libraries"]:
        assert sum(map(len, library["entries"].values())) == library["gates"]
    inner = [site for site in report["allocations"] if site["heap"] == "long-term"]
    assert {site["library"] for site in inner} == {"libcrypto.so.3"}
    assert min(report["unseen_rules"].values()) > 0


def test_the_text_has_the_same_counts(harden, hardened, report):
    text = run(harden, "show", hardened(NGINX)).decode()
    traced = report["domains"][1]["traced"]
    assert re.search(rf"long-term +traced calls +{traced['functions']} \(", text)
    assert f"{report['unseen_rules']['never_seen']} basic blocks that never ran" in text
    assert len(re.findall(" (?:opens|closes) long-term for ", text)) == len(report["inner_gates"])


def test_the_page_stands_alone_and_keeps_names_as_text(harden, tmp_path):
    name = "<img src=x onerror=alert(1)>&\"'"
    page_file = tmp_path / "report.html"
    run(harden, shutil.copy(NGINX, tmp_path / name), "-o", tmp_path / "out", "--report", page_file)
    with browser(tmp_path / "profile") as page:
        page.load(page_file)
        assert page.texts("h1") == [str(tmp_path / name)]
        assert [text.split(" ")[0] for text in page.texts("h3")] == [
            "libcrypto.so.3",
            "libssl.so.3",
            "libcrypt.so.1",
            "<img",
        ]
        assert page.evaluate("document.querySelectorAll('img, script').length") == 0
        fills = "[...document.querySelectorAll('rect')].map(e => getComputedStyle(e).fill)"
        assert len(set(page.evaluate(fills))) == len(page.texts(".legend li"))
        requests = [e for e in page.events if e.get("method") == "Network.requestWillBeSent"]
    assert [request["params"]["request"]["url"] for request in requests] == [page_file.as_uri()]


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("--report", "report.txt", "end it in .json or .html"),
        ("--report", "missing/report.json", "cannot be written"),
        ("--report", "out.json", "is in use for something else"),
        ("--profile", "missing", "no such file"),
        ("--profile", "/usr/bin/true", "neither a profile nor a log"),
        ("--violation-log", "log", "add --on-violation log"),
    ],
)
def test_a_bad_option_is_refused(harden, tmp_path, option, value, words):
    command = [harden, NGINX, "-o", "out.json", option, value]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert re.search(f"{value}: .*{words}", result.stderr)


def test_given_profiles_take_the_place_of_tracing(harden, report, tmp_path):
    # OpenSSL's profile is thus given twice, once for each of its libraries.
    profiles = [cached_profile(Path(one["source"]["path"])) for one in report["libraries"]]
    options = *(f"--profile={profile}" for profile in profiles), "--format=json"
    merged = json.loads(run("env", f"XDG_CACHE_HOME={tmp_path}", harden, "show", NGINX, *options))
    assert (merged["allocations"], merged["map"]) == (report["allocations"], report["map"])
    assert list(tmp_path.iterdir()) == []
