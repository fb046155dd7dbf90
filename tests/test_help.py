"""`--help`, the man page and the completions."""

import re
import shlex
import subprocess

import pytest

from tests.support.processes import run
from tests.support.product import ROOT


@pytest.fixture(scope="module")
def helps(harden):
    """The text of `--help` for each command. The main one has the empty name."""
    main = run(harden, "--help").decode()
    names = re.findall(r"(?m)^  (?!help)(\w+) ", main.split("Commands:")[1].split("\n\n")[0])
    return {"": main} | {name: run(harden, name, "--help").decode() for name in names}


def options(text):
    return set(re.findall(r"(?m)^ +(?:-\w, )?(--[\w-]+)", text))


def examples(text):
    return re.findall(r"(?m)^  (harden .*)", text.partition("Examples:")[2])


def test_each_command_has_examples_with_real_options(harden, helps):
    assert len(helps) > 8
    for name, text in helps.items():
        assert any(line.startswith(f"harden {name}") for line in examples(text))
        for line in examples(text):
            # The parser stops at an unknown option or a bad value before it comes to the last.
            run(harden, *shlex.split(re.split(r" [>|] ", line)[0])[1:], "--help")


def test_the_man_page_has_every_option_and_example(harden, helps):
    groff = ["groff", "-man", "-Tascii", "-ww", "-P-cbou", "-rLL=200n"]
    result = subprocess.run(groff, input=run(harden, "man"), capture_output=True, check=True)
    assert result.stderr == b""
    page = result.stdout.decode()
    for text in helps.values():
        assert [part for part in [*options(text), *examples(text)] if part not in page] == []


def test_the_reference_names_every_option_of_the_main_command(helps):
    page = (ROOT / "docs/commands.md").read_text()
    assert {name for name in options(helps[""]) if f"`{name}" not in page} <= {
        "--help",
        "--version",
    }


@pytest.mark.parametrize(
    ("line", "completed"),
    [("ver", "verify"), ("--libs", "--libs-path"), ("audit --format sa", "sarif")],
)
def test_bash_completes(harden, line, completed):
    press_tab = """
        COMP_WORDS=(harden "$@") COMP_CWORD=$#
        _harden harden "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}"
    """
    script = run(harden, "completions", "bash") + press_tab.encode()
    assert run("bash", "-s", "--", *line.split(), stdin=script).decode().split() == [completed]


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_get_the_options(harden, shell):
    assert b"libs-path" in run(harden, "completions", shell)
