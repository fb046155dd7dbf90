"""nginx with `--keyed-heap` passes the tests of its behaviour, without a false alarm."""

import pytest

from tests import test_nginx_behaviour as behaviour
from tests.support.nginx import NGINX

backend, ca, serve, site = behaviour.backend, behaviour.ca, behaviour.serve, behaviour.site

globals().update({name: test for name, test in vars(behaviour).items() if name.startswith("test_")})


@pytest.fixture
def hardened_nginx(hardened, protection_keys):
    return hardened(NGINX, "--keyed-heap")


@pytest.fixture
def binary(hardened_nginx):
    return hardened_nginx
