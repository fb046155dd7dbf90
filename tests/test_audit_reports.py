"""The text, SARIF and HTML reports of `harden audit`, and the names in them."""

import json
import os
import re
import subprocess
from pathlib import Path
from urllib.parse import unquote

import jsonschema
import pytest

from tests.support.audit import assemble, function
from tests.support.browser import browser
from tests.support.processes import run
from tests.support.product import ROOT

MARKUP = "<img src=x onerror=document.title='owned'>&amp;"
ESCAPES = "\x1b[31m\x9b2J\u202e"
ACTIVE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")
ODD_FILE = f'tree/a "b"\n{MARKUP}{ESCAPES}'
ODD_FUNCTION = f"</script>{MARKUP}[link](1){ESCAPES}"


@pytest.fixture
def tree(tmp_path):
    """Five findings, one of them safe and one a hazard, and a damaged file."""
    placeholder = b"x" * len(ODD_FUNCTION.encode())
    odd = assemble(tmp_path / ODD_FILE, function(placeholder.decode(), "wrpkru"))
    odd.write_bytes(odd.read_bytes().replace(placeholder, ODD_FUNCTION.encode()))
    source = function("mix", "rol r15d, 15; add edi, ebp")
    source += function("restore", "xrstor [rcx]; test eax, 0x200; jz 1f; ud2; 1:")
    assemble(tmp_path / "tree/usr/lib/hash", source, "-z", "execstack")
    (tmp_path / "tree/var/lib/dpkg/info").mkdir(parents=True)
    (tmp_path / "tree/var/lib/dpkg/info/libhash:amd64.list").write_text("/lib\n/lib/hash\n")
    assemble(tmp_path / "constant", function("load", "mov eax, 0x29ae0f"))
    run("tar", "-cf", "tree/<b>.tar", "constant", cwd=tmp_path)
    (tmp_path / os.fsdecode(b"tree/cut\xff<i>\x1b")).write_bytes(b"\x7fELF")
    return "tree"


@pytest.mark.parametrize("form", ["text", "json", "sarif", "html"])
def test_no_control_character_gets_through(audit, tree, form):
    result = audit.run(tree, "--format", form)
    assert result.returncode == 2
    assert not ACTIVE.search((result.stdout + result.stderr).decode())
    assert audit.run(tree, "--format", form).stdout == result.stdout


def test_json_keeps_names_exactly(audit, tree):
    (odd,) = (file for file in audit(tree).files if file["path"] == ODD_FILE)
    assert odd["findings"][0]["function"] == ODD_FUNCTION


def test_only_audit_has_the_other_formats(harden):
    result = subprocess.run([harden, "show", harden, "--format=sarif"], capture_output=True)
    assert (result.returncode, result.stdout) == (2, b"")
    assert b"harden audit" in result.stderr


def test_sarif(audit, tree, tmp_path):
    metadata = json.loads(run("cargo", "metadata", "--format-version=1", "--locked", cwd=ROOT))
    (crate,) = (package for package in metadata["packages"] if package["name"] == "serde-sarif")
    schema = json.loads((Path(crate["manifest_path"]).parent / "src/schema.json").read_text())

    def validated(*options):
        log = json.loads(audit.run(*options, "--format=sarif").stdout)
        jsonschema.validate(log, schema)
        return log["runs"][0]

    audit(tree, "--exclude=cut*", "--exclude=*.tar", "--write-baseline=accepted")
    log = validated(tree, "--baseline=accepted")
    rules = [rule["id"] for rule in log["tool"]["driver"]["rules"]]
    assert rules == ["wrpkru", "xrstor", "executable-stack", "writable-code", "text-relocations"]
    uris = [
        r["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] for r in log["results"]
    ]
    assert all(re.fullmatch(r"[\w/.%-]+", uri) for uri in uris)
    assert [
        (unquote(uri), result["ruleId"], result["baselineState"])
        for uri, result in zip(uris, log["results"], strict=True)
    ] == [
        ("tree/<b>.tar", "xrstor", "new"),
        (ODD_FILE, "wrpkru", "unchanged"),
        ("tree/usr/lib/hash", "wrpkru", "unchanged"),
        ("tree/usr/lib/hash", "executable-stack", "unchanged"),
    ]
    assert r"\[link\](1)" in log["results"][1]["message"]["text"]
    fingerprints = [result["partialFingerprints"] for result in log["results"]]
    assert fingerprints == [r["partialFingerprints"] for r in validated(tmp_path / tree)["results"]]
    (invocation,) = log["invocations"]
    assert not invocation["executionSuccessful"]
    assert len(invocation["toolExecutionNotifications"]) == 1
    assert validated(assemble(tmp_path / "clean", ""))["results"] == []


def test_html(audit, tree, tmp_path):
    report = tmp_path / "report.html"
    report.write_bytes(audit.run(tree, "--format=html").stdout)
    with browser(tmp_path / "profile") as page:
        page.load(report)
        assert page.evaluate("document.title") == "Gadget audit: Incomplete"
        assert page.evaluate("document.querySelectorAll('img, b, i').length") == 0
        assert any(MARKUP in text for text in page.texts(".path"))
        assert any(f"</script>{MARKUP}" in text for text in page.texts(".title"))
        assert r"tree/cut\xff<i>\u{1b}" in page.texts("#errors code")
        assert page.texts("#by-package .bar") == ["libhash3", "(no package)1", "<b>.tar1"]
        assert page.texts("#by-class .bar")[0] == "instruction2"
        assert page.texts("#shown") == ["5 of 5 shown"]

        page.evaluate("document.querySelector('#by-package .bar').click()")
        assert page.texts(".state") == ["hazard", "unsafe", "safe"]
        page.evaluate("document.getElementById('search').focus()")
        page.call("Input.insertText", text="MIX")
        assert page.texts("#shown") == ["1 of 5 shown"]
        assert page.texts("mark") == ["0f", "01 ef"]

        events = [(event.get("method"), event.get("params")) for event in page.events]
        assert [p for method, p in events if method == "Runtime.exceptionThrown"] == []
        requests = [p["request"] for method, p in events if method == "Network.requestWillBeSent"]
        assert [request["url"] for request in requests] == [report.as_uri()]
