import uuid

import pytest

from tests.servers import redis_server


@pytest.fixture(scope="session")
def redis_url():
    with redis_server() as server:
        yield server.url


@pytest.fixture
def namespace():
    return uuid.uuid4().hex
