import signal
import uuid

import pytest

from cronroute.runtime import process
from tests.servers import postgres_server, redis_server

# A test that starts a server, a browser or a shell in any other way needs `@pytest.mark.programs`.
FIXTURES_THAT_START_PROGRAMS = {"redis_url", "postgres", "browser", "sh"}

# A shell starts a background job with SIGINT ignored, which the tests' children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # before -m picks the tests
def pytest_collection_modifyitems(items):
    for item in items:
        if FIXTURES_THAT_START_PROGRAMS.intersection(item.fixturenames):
            item.add_marker(pytest.mark.programs)


@pytest.hookimpl(wrapper=True)
def pytest_report_to_serializable():
    """Some tests log lone surrogates, which pytest-xdist can't send between its processes."""
    return _escaped((yield))


def _escaped(value):
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    return type(value)(map(_escaped, value)) if type(value) in (list, tuple) else value


@pytest.fixture(autouse=True)
def no_late_runs():
    """A host waits for every timed-out thread in its process, even one that another test left."""
    process._late_runs.clear()


@pytest.fixture(scope="session")
def redis_url():
    with redis_server() as server:
        yield server.url


@pytest.fixture(scope="session")
def postgres():
    """A server that tests share, so none may stop it. `new_database()` gives one a clean slate."""
    with postgres_server() as server:
        yield server


@pytest.fixture(scope="session")
def postgres_url(postgres):
    return postgres.url


@pytest.fixture
def namespace():
    return uuid.uuid4().hex
