"""The command line's start, and the HTTP routes called in process."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random

import httpx

from benchmarks.inputs import expressions
from benchmarks.measure import Row, race, ready
from benchmarks.ticks import noop, run
from cronroute import CronHandler, Task, Tick
from cronroute.hosts.web import create_app
from cronroute.stores import SQLiteStore

TOKEN = "a-token-for-the-benchmark"
APP = "import cronroute\nhandler = cronroute.CronHandler({'a': cronroute.Task(int, '* * * * *')})"


def _commands(folder: str) -> Iterator[Row]:
    Path(folder, "app.py").write_text(APP)
    for arguments in (["explain", "@hourly"], ["tick", "app.py"]):
        command = [sys.executable, "-m", "cronroute", *arguments]
        start = ready(
            lambda c=command: subprocess.run(c, cwd=folder, check=True, capture_output=True)
        )
        yield race(f"`cronroute {' '.join(arguments)}`", start)


def _routes(chance: Random, folder: str, size: int) -> Iterator[Row]:
    tasks = {
        f"task{n}": Task(noop, e) for n, e in zip(range(size), expressions(chance), strict=False)
    }
    handler = CronHandler(tasks, store=SQLiteStore(f"{folder}/{size}.db"))
    run(handler(Tick()))
    for name in tasks:
        run(handler.fire(name))
    client = httpx.AsyncClient(
        transport=httpx.ASGITransport(create_app(handler, token=TOKEN)),
        base_url="http://localhost",
        headers={"Authorization": f"Bearer {TOKEN}"},
    )
    for route in ("GET /", "GET /tasks", "GET /runs", "POST /tasks/task0/fire"):
        call = ready(lambda r=route: run(client.request(*r.split())).raise_for_status())
        yield race(f"`{route}`, {size:,} tasks", call)


def rows(chance: Random) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _commands(folder)
        for size in (500, 5000):
            yield from _routes(chance, folder, size)
