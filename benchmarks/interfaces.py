"""The command line's start, and the HTTP routes on a real uvicorn."""

import hmac
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from random import Random

import httpx
from starlette.applications import Starlette

from benchmarks.measure import Row, Work, race, ready
from benchmarks.ticks import noop, run
from cronroute import CronHandler
from cronroute.hosts.web import Webhook, create_app, verifiers
from cronroute.stores import SQLiteStore
from tests.hosts.web.support import BEARER, TOKEN, crowd, serving

SIGNED = {"X-Signature": hmac.digest(b"key", b"", "sha256").hex()}
FIRST = "tenant-0000/sync"
OPEN_ROW = {"open": [{"task": FIRST}]}
ROUTES = (
    "GET /tasks?limit=50",
    f"GET /tasks/{FIRST}/schedules?limit=50&prefix=id-0",
    f"GET /runs?task={FIRST}",
    "GET /runs?limit=50",
    f"POST /tasks/{FIRST}/resume",
    "POST /tasks/noop/fire",
    "POST /webhooks/hook",
    # These come last, as they start the background reading, which would slow the others' rounds.
    "GET /",
    "GET /?q=tenant",
    "POST /refresh",
    "GET /health",
)
APP = "import cronroute\nhandler = cronroute.CronHandler({'a': cronroute.Task(int, '* * * * *')})"


def _commands(folder: str) -> Iterator[Row]:
    Path(folder, "app.py").write_text(APP)
    for arguments in (["explain", "@hourly"], ["tick", "app.py"]):
        command = [sys.executable, "-m", "cronroute", *arguments]
        start = ready(
            lambda c=command: subprocess.run(c, cwd=folder, check=True, capture_output=True)
        )
        yield race(f"`cronroute {' '.join(arguments)}`", start)


def _shop(folder: str, tasks: int, schedules: int) -> CronHandler:
    """This many tasks, each of which has run once, and stored schedules for the first of them."""
    handler = crowd(tasks - 1, SQLiteStore(f"{folder}/{tasks}.db"))
    handler.on("hook")(noop)
    for name in handler.tasks:
        run(handler.fire(name))
    stored = [{"id": f"id-{n:06}", "schedule": f"{n % 60} 9 1 1 *"} for n in range(schedules)]
    run(handler.schedules.put_many(FIRST, stored))
    return handler


def _app(handler: CronHandler) -> Starlette:
    hook = Webhook("hook", verifiers.hmac("key"))
    # Nothing serves these tasks, and /health should have no more to list for one than the other.
    return create_app(handler, token=TOKEN, webhooks=[hook], overdue_after="1d")


def _routes(folder: str) -> Iterator[Row]:
    """5,000 tasks and 100,000 stored schedules may take twice as long as 50 of each."""
    handlers = _shop(folder, 5000, 100_000), _shop(folder, 50, 50)
    with ExitStack() as stack:

        def client_of(handler: CronHandler) -> httpx.Client:
            url = stack.enter_context(serving(_app(handler)))
            client = httpx.Client(base_url=url, headers=BEARER | SIGNED, timeout=60)
            return stack.enter_context(client)

        def call(client: httpx.Client, route: str) -> Work:
            body = OPEN_ROW if route == "POST /refresh" else None
            return lambda: client.request(*route.split(), json=body).raise_for_status()

        large, small = map(client_of, handlers)
        for route in ROUTES:
            peer = {"50 of each": ready(call(small, route))}
            title = f"`{route.replace(FIRST, '{name}')}`, 5,000 tasks and 100,000 stored schedules"
            yield race(title, ready(call(large, route)), peer, target=0.5)
        # A new app has no summary, like one that nobody has looked at for a few minutes.
        for route, target in (("GET /health", None), ("GET /", 0.5)):
            cold, cold_small = (lambda h=h, r=route: call(client_of(h), r) for h in handlers)
            title = f"`{route}`, the first after a quiet spell, with the same"
            yield race(title, cold, {"50 of each": cold_small}, target=target, rounds=2)


def rows(_: Random) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _commands(folder)
        yield from _routes(folder)
