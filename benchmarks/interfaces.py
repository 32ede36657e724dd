"""The command line's start, and the HTTP routes on a real uvicorn."""

import hmac
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random

import httpx

from benchmarks.measure import Row, race, ready
from benchmarks.ticks import noop, run
from cronroute.hosts.web import Webhook, create_app, verifiers
from cronroute.stores import SQLiteStore
from tests.hosts.web.support import BEARER, TOKEN, crowd, serving

SIGNED = {"X-Signature": hmac.digest(b"key", b"", "sha256").hex()}
ROUTES = ("GET /", "GET /tasks", "GET /runs", "POST /tasks/noop/fire", "POST /webhooks/hook")
APP = "import cronroute\nhandler = cronroute.CronHandler({'a': cronroute.Task(int, '* * * * *')})"


def _commands(folder: str) -> Iterator[Row]:
    Path(folder, "app.py").write_text(APP)
    for arguments in (["explain", "@hourly"], ["tick", "app.py"]):
        command = [sys.executable, "-m", "cronroute", *arguments]
        start = ready(
            lambda c=command: subprocess.run(c, cwd=folder, check=True, capture_output=True)
        )
        yield race(f"`cronroute {' '.join(arguments)}`", start)


def _routes(folder: str, size: int) -> Iterator[Row]:
    handler = crowd(size, SQLiteStore(f"{folder}/{size}.db"))
    handler.on("hook")(noop)
    for name in handler.tasks:
        run(handler.fire(name))
    app = create_app(handler, token=TOKEN, webhooks=[Webhook("hook", verifiers.hmac("key"))])
    with serving(app) as url, httpx.Client(base_url=url, headers=BEARER | SIGNED) as client:
        for route in ROUTES:
            call = ready(lambda r=route: client.request(*r.split()).raise_for_status())
            yield race(f"`{route}`, {size:,} tasks", call)


def rows(_: Random) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _commands(folder)
        for size in (500, 5000):
            yield from _routes(folder, size)
