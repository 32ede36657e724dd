import signal
import uuid

import pytest

from tests.servers import redis_server

# A shell starts a background job with SIGINT ignored, which the tests' children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def redis_url():
    with redis_server() as server:
        yield server.url


@pytest.fixture
def namespace():
    return uuid.uuid4().hex
