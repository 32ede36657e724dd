import httpx
import pytest

from cronroute.hosts.web import create_app
from tests.hosts.web.support import BEARER, TOKEN, serving


@pytest.fixture
def start(request):
    """Serves a handler on uvicorn until the test ends, and gives a client of it."""

    def enter(manager):
        value = manager.__enter__()
        request.addfinalizer(lambda: manager.__exit__(None, None, None))
        return value

    def start(handler, headers=BEARER, token=TOKEN, **options):
        url = enter(serving(create_app(handler, token=token, **options)))
        return enter(httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False))

    return start
