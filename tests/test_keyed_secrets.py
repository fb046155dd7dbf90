"""`--keyed-heap` stops bugs inside a domain, where protection keys allow everything."""

import pytest

from tests.support import own_code
from tests.support.keyed import build_stock, functions, violation
from tests.support.testbins import Program, Toy

pytestmark = pytest.mark.usefixtures("protection_keys")


@pytest.fixture(scope="module")
def toy(hardened, tmp_path_factory):
    return Toy(tmp_path_factory.mktemp("toy"), hardened, options=("--keyed-heap",))


@pytest.fixture(scope="module")
def domain(toy):
    return toy.pair("../keyed/domain.c")


def test_a_keyed_object_is_still_protected(domain):
    stock, hardened = domain.facts("inside")
    assert hardened["signature"] == stock["signature"]
    assert (stock["readable"], hardened["readable"]) == (1, 0)


def test_no_alias_shows_a_secret(domain):
    assert domain.facts("aliases") == ({"readable": 1}, {"readable": 0})


def test_a_child_has_its_own_protected_heap(domain):
    assert domain.hardened.facts("forks") == {"child": 1, "readable-in-child": 0, "parent": 1}


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        ("past-the-end", "overflow"),
        ("before-the-start", "underflow"),
        ("after-free", "use after free"),
    ],
)
def test_a_bug_in_the_library(toy, domain, hardened, case, kind):
    only_gated = Program(hardened(domain.stock.path, "--model", toy.model), toy.folder)
    assert "signature" in domain.stock.facts(case)
    assert "signature" in only_gated.facts(case)
    outcome = domain.hardened.run(case)
    found = violation(outcome)
    assert (found.kind, found.verb, found.object) == (kind, "read", (outcome.facts["object"], 32))
    assert (found.file, functions(toy.library).get(found.offset)) == ("libtoy.so", "toy_sign")


def test_a_bug_in_own_code(harden, tmp_path):
    stock = build_stock(tmp_path, "own_secret.c")
    output = own_code.protect(harden, stock, "--keyed-heap", "--run=LENGTH=32 {} derive")
    assert Program(stock, tmp_path).facts("derive", LENGTH="33")
    assert Program(output, tmp_path).facts("derive", LENGTH="32")
    outcome = Program(output, tmp_path).run("derive", LENGTH="33")
    found = violation(outcome)
    assert (found.kind, found.verb) == ("overflow", "wrote to")
    assert found.object == (outcome.facts["object"], 32)
    assert functions(stock).get(found.offset) == "expand"
