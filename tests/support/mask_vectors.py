"""A published request and answer for each algorithm of the programs in `testbins/masking/`."""

from base64 import urlsafe_b64decode
from hashlib import sha256

from tests.support.mask_requests import Request, der_integers, ec_key, rsa_key

_hex = bytes.fromhex


def _jose(text: str) -> bytes:
    return urlsafe_b64decode(text + "==")


KNOWN_ANSWERS = {
    # NIST SP 800-38A, F.2.1.
    "aes": (
        Request(
            _hex("2b7e151628aed2a6abf7158809cf4f3c"),
            _hex("6bc1bee22e409f96e93d7e117393172aae2d8a571e03ac9c9eb76fac45af8e51"),
            bytes(range(16)),
        ),
        _hex("7649abac8119b246cee98e9b12e9197d5086cb9b507219ee95db113a917678b2"),
    ),
    # RFC 4648, section 10.
    "base64": (Request(text=b"Zm9vYmE="), b"fooba" + b"Zm9vYmE="),
    # RFC 8439, section 2.4.2.
    "chacha20": (
        Request(
            bytes(range(32)),
            b"Ladies and Gentlemen of the class of '99: If I could offer you only one tip for the"
            b" future, sunscreen would be it.",
            _hex("000000000000004a00000000"),
        ),
        _hex(
            "6e2e359a2568f98041ba0728dd0d6981e97e7aec1d4360c20a27afccfd9fae0bf91b65c5524733ab"
            "8f593dabcd62b3571639d624e65152ab8f530c359f0861d807ca0dbf500d6a6156a38e088a22b65e"
            "52bc514d16ccf806818ce91ab77937365af90bbf74a35be6b40b8eedf2785e42874d"
        ),
    ),
    # FIPS 180-2, appendix C.1.
    "sha512": (
        Request(text=b"abc"),
        _hex(
            "ddaf35a193617abacc417349ae20413112e6fa4e89a97ea20a9eeee64b55d39a"
            "2192992a274fc1a836ba3c23a3feebbd454d4423643ce80e2a9ac94fa54ca49f"
        ),
    ),
    # RFC 7748, section 6.1.
    "ecdh": (
        Request(
            _hex("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a"),
            input=_hex("de9edb7d7b7dc1b4d35b61c2ece435373f8343c85b78674dadfc7e146f882b4f"),
        ),
        _hex("4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742"),
    ),
    # RFC 8032, section 7.1, test 2.
    "eddsa": (
        Request(
            _hex("4ccd089b28ff96da9db6c346ec114e0f5b8a319f35aba624da8cf6ed4fb8a6fb"), input=b"\x72"
        ),
        _hex(
            "92a009a9f0d4cab8720e820b5f642540a2b27b5416503f8fb3762223ebdb69da"
            "085ac1e43e15996e458f3613d0f11d8c387b2eaeb4302aeeb00d291612bb0c00"
        ),
    ),
    # RFC 6979, appendix A.2.5.
    "ecdsa": (
        Request(
            ec_key(_hex("c9afa9d845ba75166b5c215767b1d6934e50c3db36e89b127b8a622b120f6721")),
            input=sha256(b"sample").digest(),
        ),
        der_integers(
            0xEFD48B2AACB6A8FD1140DD9CD45E81D69D2C877B56AAF991C34D0EA84EAF3716,
            0xF7CB1C942D657C41D436C7A1B6E29F65F3E900DBB9AFF4064DC4AB2F843ACDA8,
        ),
    ),
    # RFC 7515, appendix A.2.
    "rsa": (
        Request(
            rsa_key(
                int.from_bytes(
                    _jose(
                        "4BzEEOtIpmVdVEZNCqS7baC4crd0pqnRH_5IB3jw3bcxGn6QLvnEtfdUdi"
                        "YrqBdss1l58BQ3KhooKeQTa9AB0Hw_Py5PJdTJNPY8cQn7ouZ2KKDcmnPG"
                        "BY5t7yLc1QlQ5xHdwW1VhvKn-nXqhJTBgIPgtldC-KDV5z-y2XDwGUc"
                    )
                ),
                int.from_bytes(
                    _jose(
                        "uQPEfgmVtjL0Uyyx88GZFF1fOunH3-7cepKmtH4pxhtCoHqpWmT8YAmZxa"
                        "ewHgHAjLYsp1ZSe7zFYHj7C6ul7TjeLQeZD_YwD66t62wDmpe_HlB-TnBA"
                        "-njbglfIsRLtXlnDzQkv5dTltRJ11BKBBypeeF6689rjcJIDEz9RWdc"
                    )
                ),
            ),
            input=sha256(
                b"eyJhbGciOiJSUzI1NiJ9.eyJpc3MiOiJqb2UiLA0KICJleHAiOjEzMDA4MTkzODAsDQogImh0dHA6Ly9l"
                b"eGFtcGxlLmNvbS9pc19yb290Ijp0cnVlfQ"
            ).digest(),
        ),
        _jose(
            "cC4hiUPoj9Eetdgtv3hF80EGrhuB__dzERat0XF9g2VtQgr9PJbu3XOiZj5RZmh7AAuHIm4Bh-0Qc_lF5YKt_O"
            "8W2Fp5jujGbds9uJdbF9CUAr7t1dnZcAcQjbKBYNX4BAynRFdiuB--f_nZLgrnbyTyWzO75vRK5h6xBArLIARN"
            "PvkSjtQBMHlb1L07Qe7K0GarZRmB_eSN9383LcOLn6_dO--xi12jzDwusC-eOkHWEsqtFZESc6BfI7noOPqvhJ"
            "1phCnvWh6IeYI2w9QOYEUipUTI8np6LbgGY9Fs98rqVt5AXLIhWkWywlVmtVrBp0igcN_IoypGlUPQGe77Rw"
        ),
    ),
}
