"""`handler.sync` under gunicorn's gevent workers, and under uWSGI."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.servers import HOST, free_port, wait_until

pytestmark = pytest.mark.programs

JOBS = """
import os, time
from cronroute import CronHandler, Task
from cronroute.stores import PostgresStore, RedisStore, SQLiteStore

url, namespace = os.environ["STORE"], os.environ["NAMESPACE"]
kind = {"postgresql": PostgresStore, "redis": RedisStore}.get(url.partition(":")[0])
handler = CronHandler(store=kind(url, namespace=namespace) if kind else SQLiteStore(url))

def query():  # Django refuses this wherever it sees an event loop
    from django.db import connection
    time.sleep(0.01)
    return connection.cursor().execute("SELECT 7").fetchone()[0]

@handler.task(isolate=True)
def isolated():
    return 8

for number in range(10):
    handler.add(f"query{number}", Task(query))
"""
SITE = """
import threading
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path
from jobs import handler, query

# uWSGI's master does this before it forks.
handler.sync.pause("isolated")
handler.sync.schedules.put("query1", "early", "@yearly")
handler.sync.health(), handler.sync.history()
threads_at_start = threading.active_count()

database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], DATABASES={"default": database})
application = get_wsgi_application()

def put(request, id):
    handler.sync.schedules.put("query0", id, "@yearly")
    query()
    return HttpResponse(handler.sync.schedules.get("query0", id).id)

def fire(request, task):
    return HttpResponse(handler.sync.fire(task)[task].result)

def threads(request):
    return HttpResponse(threads_at_start)

urlpatterns = [path("put/<id>", put), path("fire/<task>", fire), path("threads", threads)]
"""


@pytest.fixture(scope="module")
def uwsgi(tmp_path_factory):
    """It has to be compiled, so it isn't among the packages that everyone installs."""
    folder = tmp_path_factory.mktemp("uwsgi")
    install = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
    subprocess.run([*install, "--target", folder, "uwsgi"], check=True)
    return folder / "bin/uwsgi"


@pytest.fixture(params=["postgres_url", "redis_url", "cron.db"])
def variables(request, namespace):
    url = request.param if "." in request.param else request.getfixturevalue(request.param)
    return {"STORE": url, "NAMESPACE": namespace}


@contextmanager
def serving(sh, command, variables):
    """Start a server, and give a function that gets pages from it, all at once."""
    address = f"{HOST}:{free_port()}"
    sh.write("jobs.py", JOBS)
    sh.write("site_.py", SITE)
    server = sh.start(command.format(address), **variables)

    def get(*paths):
        with ThreadPoolExecutor(len(paths)) as threads:
            return [page.text for page in threads.map(client.get, paths)]

    def answers():
        assert server.poll() is None, server.text()
        with suppress(httpx.TransportError):
            return get("/")

    try:
        with httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client:
            wait_until(answers, "the server")
            yield get
    finally:
        server.terminate()
        server.wait(15)
        print(server.text())


def assert_twenty_requests_work(get):
    ids = list(map(str, range(20)))
    assert get(*(f"/put/{id}" for id in ids)) == ids
    mixed = [path for number in range(10) for path in (f"/fire/query{number}", "/put/a")]
    assert get(*mixed) == ["7", "a"] * 10


@pytest.mark.parametrize("in_the_master", ["", "import jobs; jobs.handler.sync.history()"])
def test_gevent(sh, variables, in_the_master):
    sh.write("gunicorn.conf.py", in_the_master)
    with serving(sh, "gunicorn -k gevent --bind {} --no-control-socket site_", variables) as get:
        assert_twenty_requests_work(get)


def test_serving_under_gevent_is_refused_with_what_to_do(sh):
    sh.app("""
        from cronroute.stores import MemoryStore

        handler.store = MemoryStore()
        handler.task(name="job")(lambda: print("ran"))
        handler.sync.fire("job")
        handler.serve_in_thread()
    """)
    done = sh("python -m gevent.monkey jobs.py", 1)
    assert done.stdout == "ran\n"
    assert "under gevent" in done.stderr and "`cronroute run`" in done.stderr


def test_an_isolated_task_under_gevent_is_refused_with_what_to_do(sh):
    sh.write("jobs.py", JOBS + 'handler.sync.fire("isolated")')
    done = sh("python -m gevent.monkey jobs.py", 1, STORE="cron.db", NAMESPACE="")
    assert "put a one-off schedule" in done.stderr


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="conda-forge has no libpython for uWSGI")
def test_uwsgi_whose_master_used_the_store(sh, variables, uwsgi):
    command = (
        f"{uwsgi} --http-socket {{}} --home {sys.prefix} --module site_ --need-app"
        " --master --processes 2 --threads 4 --die-on-term"
    )
    with serving(sh, command, variables) as get:
        assert_twenty_requests_work(get)
        assert get("/fire/isolated") == ["8"]
        assert get("/threads") == ["1"]  # another might hold the GIL at the fork, and hang a worker
