"""What the routing, middleware and ledger tests share."""

import asyncio
import functools
import subprocess
import sys
import textwrap
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta

from cronroute import CronHandler, Task, Tick
from cronroute.core.report import report_of
from cronroute.runtime.clock import clock
from cronroute.stores import MemoryStore
from cronroute.testing.virtual_time import run_virtual

START = datetime(2027, 1, 4, 10, tzinfo=UTC)  # a Monday
HOURLY = "0 * * * *"
MINUTELY = "* * * * *"


def virtual(test):
    """Run an async test in virtual time, from START."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        run_virtual(test(*args, **kwargs), START)

    return run


def real(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


def elapsed():
    return round(clock().monotonic(), 3)


def at(**offset):
    return START + timedelta(**offset)


def tick(cron=None, **offset):
    return Tick(at=at(**offset), cron=cron)


async def noop():
    pass


async def boom():
    raise ValueError("boom")


def sleeper(seconds, result=None):
    async def sleep():
        await asyncio.sleep(seconds)
        return result

    return sleep


async def run_one(fn, *middleware, **options):
    handler = CronHandler({"task": Task(fn, HOURLY, middleware=middleware)}, **options)
    return (await report_of(handler(tick())))["task"]


def statuses(report):
    return {name: run.status for name, run in report.items()}


async def past(handler, task=None, unit=60):
    """History, oldest first, as (units since START, status)."""
    runs = reversed(await handler.history(task, limit=10_000))
    return [((run.scheduled_at - START).total_seconds() / unit, run.status) for run in runs]


async def cancel(task):
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


@asynccontextmanager
async def serving(handler, **options):
    server = asyncio.create_task(handler.serve(**options))
    try:
        yield server
        assert not server.done(), server.exception()
    finally:
        await cancel(server)


class Link:
    """One replica's way to a shared store, which can be cut or can lose replies."""

    any_loop = True

    def __init__(self, store=None):
        self.store = store or MemoryStore()
        self.keep = self.store.keep
        self.down = self.hangs = False
        self.replies_to_lose = 0
        self.down_after_write = False
        self.calls = 0

    async def _call(self, method, argument):
        self.calls += 1
        await asyncio.sleep(3600 if self.hangs else 0)
        if self.down:
            raise ConnectionError("connection refused")
        return await method(argument)

    async def read(self, keys):
        return await self._call(self.store.read, keys)

    async def scan(self, scans):
        return await self._call(self.store.scan, scans)

    async def write(self, changes):
        made = await self._call(self.store.write, changes)
        if self.down_after_write:
            self.down, self.down_after_write, self.replies_to_lose = True, False, 1
        if self.replies_to_lose:
            self.replies_to_lose -= 1
            raise ConnectionError("connection reset")
        return made


def script(folder, source, name="app.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return path


def python(path, *args, **options):
    command = [sys.executable, str(path), *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=path.parent, **options)
