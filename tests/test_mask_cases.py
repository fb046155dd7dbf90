"""With `--mask`, four libraries answer as stock does. One other key was traced for each case."""

import os
import random

import pytest

from tests.support.mask_cases import (
    ALGORITHMS,
    CASES,
    GENERATORS,
    OPENSSL_CAPABILITIES,
    Case,
    Programs,
)
from tests.support.mask_requests import random_request
from tests.support.mask_vectors import KNOWN_ANSWERS

pytestmark = pytest.mark.usefixtures("protection_keys")

DEFAULT = GENERATORS[0]
RANDOM_NONCES = {Case("openssl", "ecdsa"), Case("wolfssl", "ecdsa")}
# Fewer where an operation takes milliseconds. HARDEN_TEST_REQUESTS sets one number for all.
COUNTS = {"ecdh": 200, "ecdsa": 100, "rsa": 100}
USUAL_COUNT = 1000
FEW = 12


@pytest.fixture(scope="module")
def programs(harden, tmp_path_factory):
    return Programs(harden, tmp_path_factory.mktemp("cases"))


def are_valid(programs, requests, signatures):
    pairs = zip(requests, signatures, strict=True)
    signed = [request._replace(text=signature) for request, signature in pairs]
    return programs.answers(programs.stock("openssl"), "verify", signed) == [b"\1"] * len(signed)


def check(programs, case, generator, count, *settings, threaded=False):
    """The published request comes first."""
    known, published = KNOWN_ANSWERS[case.algorithm]
    source = random.Random(f"{case} {generator} {settings}")
    requests = [known, *(random_request(case.algorithm, source) for _ in range(count))]
    masked = programs.hardened(case.library, generator)
    answers = programs.answers(masked, case.algorithm, requests, *settings, threaded=threaded)
    if case in RANDOM_NONCES:
        assert are_valid(programs, requests, answers)
    else:
        assert answers[0] == published
        assert len(answers) == len(requests)
        assert answers == programs.answers(programs.stock(case.library), case.algorithm, requests)


def test_the_judge_of_signatures_knows_good_from_bad(programs):
    request, signature = KNOWN_ANSWERS["ecdsa"]
    assert are_valid(programs, [request], [signature])
    assert not are_valid(programs, [request._replace(input=bytes(32))], [signature])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_known_and_random_requests(programs, case):
    count = os.environ.get("HARDEN_TEST_REQUESTS") or COUNTS.get(case.algorithm, USUAL_COUNT)
    check(programs, case, DEFAULT, int(count))


@pytest.mark.parametrize("generator", GENERATORS[1:])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_other_generators(programs, case, generator):
    check(programs, case, generator, FEW)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_with_a_second_thread(programs, case):
    check(programs, case, DEFAULT, FEW, threaded=True)


@pytest.mark.parametrize("capabilities", OPENSSL_CAPABILITIES)
@pytest.mark.parametrize("algorithm", ALGORITHMS["openssl"])
def test_openssl_s_paths_for_other_processors(programs, algorithm, capabilities):
    check(programs, Case("openssl", algorithm), DEFAULT, FEW, f"OPENSSL_ia32cap={capabilities}")


def test_mbed_tls_s_path_for_processors_without_aes_instructions(programs):
    source = random.Random(0)
    requests = [random_request("aes", source) for _ in range(FEW)]
    binaries = programs.stock("mbedtls"), programs.hardened("mbedtls", DEFAULT)
    stock, masked = (programs.answers(binary, "aes-by-tables", requests) for binary in binaries)
    assert masked == stock
    assert len(stock) == FEW
