"""What the routing, middleware and ledger tests share."""

import asyncio
import contextvars
import copy
import functools
import subprocess
import sys
import textwrap
import threading
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import NamedTuple

from cronroute import CronHandler, RunIncomplete, Task, Tick, with_error_reporting
from cronroute.core.report import report_of
from cronroute.runtime.clock import CURRENT_CLOCK, clock
from cronroute.runtime.threads import join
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
        self.down = self.hangs = self.is_stalled = False
        self.replies_to_lose = 0
        self.down_after_write = False
        self.calls = 0

    async def _call(self, method, argument):
        self.calls += 1
        await asyncio.sleep(3600 if self.hangs else 0)
        if self.down or self.is_stalled:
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


class Forgetful(Link):
    """Loses the reply to its `nth` write, counting from 0."""

    def __init__(self, nth, store=None):
        super().__init__(store)
        self._writes_before_loss = nth

    async def write(self, changes):
        self.replies_to_lose = self._writes_before_loss == 0
        self._writes_before_loss -= 1
        return await super().write(changes)


STALLS = ["late reply", "late loss of the reply", "late write", "write after its error"]


def stall(link, fault, seconds, write_number=1):
    """Hold up one write, as a frozen process or a bad network does. The link is down meanwhile.

    Returns a list that is no longer empty once that has begun.
    """
    write, numbers, happened = link.write, count(1), []

    async def held_up(changes):
        made = await link.store.write(changes) if "reply" in fault else None
        link.is_stalled = fault != "write after its error"
        await asyncio.sleep(seconds)
        link.is_stalled = False
        return await link.store.write(changes) if made is None else made

    async def stalling(changes):
        if link.down or link.is_stalled or next(numbers) != write_number:
            return await write(changes)
        happened.append(asyncio.create_task(held_up(changes)))
        if fault != "write after its error":
            made = await asyncio.shield(happened[0])
        if fault in ("late reply", "late write"):
            return made
        raise ConnectionError("connection reset")

    link.write, link.call_limit = stalling, 2 * seconds
    return happened


def script(folder, source, name="app.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return path


def python(path, *args, **options):
    command = [sys.executable, str(path), *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=path.parent, **options)


async def until(**offset):
    """Sleep until this long after START."""
    await asyncio.sleep(timedelta(**offset).total_seconds() - clock().monotonic())


def block(seconds):
    """In a Fleet, a sync task's sleep that no cancellation cuts short."""
    clock().wait(threading.Event(), seconds)


def offset_of(moment, unit=60):
    return (moment - START).total_seconds() / unit


def rows_of(store, *prefixes):
    """A MemoryStore's rows that haven't expired: all, or those whose keys begin like this."""
    store._delete_expired()
    return {key: value for key, value in store._rows.items() if key.startswith(prefixes or "")}


def leftovers(store):
    """The rows that only a run in progress should have."""
    return rows_of(store, "in-flight/", "session:")


class Meter(Link):
    """A link that counts the rows that pass through it."""

    rows = 0

    async def read(self, keys):
        self.rows += len(keys)
        return await super().read(keys)

    async def scan(self, scans):
        pages = await super().scan(scans)
        self.rows += len(scans) + sum(map(len, pages))
        return pages

    async def write(self, changes):
        self.rows += sum(len(change.put) for change in changes)
        return await super().write(changes)


class Call(NamedTuple):
    """One call of a task's function."""

    task: str
    minute: float  # of its instant, since START
    began: float  # in seconds since START
    replica: "Replica"


class Fleet:
    """Replicas that share a MemoryStore in virtual time, and what they ran and reported."""

    def __init__(self, *, keep=1000, **options):
        self.store = MemoryStore(keep=keep)
        self.tasks = {}
        self.options = options
        self.replicas = []
        self.calls = []
        self.heard = []  # (task, error, seconds since START)

    def add(self, name, schedule=None, *, takes=0, sync=False, fails=False, **options):
        """Give later replicas a task that notes its calls, and takes this many seconds."""

        def note(ctx):
            if not ctx.env.is_dead:
                self.calls.append(Call(ctx.task, offset_of(ctx.scheduled_at), elapsed(), ctx.env))

        def work_in_thread(ctx):
            note(ctx)
            block(takes)
            if fails:
                raise ValueError("boom")

        async def work(ctx):
            note(ctx)
            await asyncio.sleep(takes)
            if fails:
                raise ValueError("boom")

        self.tasks[name] = Task(work_in_thread if sync else work, schedule, **options)

    def replica(self, **options):
        self.replicas.append(Replica(self, **self.options | options))
        return self.replicas[-1]

    def serve(self, *, grace=30, **options):
        return self.replica(**options).serve(grace)

    async def stop(self):
        await asyncio.gather(*(replica.stop() for replica in self.replicas))

    def ran(self, task):
        """The minutes of the instants that it was called for, in order."""
        return [call.minute for call in self.calls if call.task == task]

    @property
    def news(self):
        """The runs that were announced, as (task, minute, status, count)."""
        return [
            (task, offset_of(error.run.scheduled_at), error.run.status, error.count)
            for task, error, _ in self.heard
            if isinstance(error, RunIncomplete)
        ]

    async def past(self, task=None, unit=60):
        return await past(CronHandler(store=self.store), task, unit)


class Replica:
    """One process, with its own link and wall clock. Its tasks get it as `ctx.env`."""

    def __init__(self, fleet, *, has_store=True, middleware=(), ahead=0, **options):
        self.link = Link(fleet.store)
        self.clock = copy.copy(clock())
        self.clock.offset += ahead
        self.clock.join = join_even_if_abandoned
        self.is_dead = False
        self._fleet = fleet
        self._work = []
        self.handler = self._in_its_time(
            CronHandler,
            fleet.tasks,
            store=self.link if has_store else None,
            middleware=[with_error_reporting(self._hear), *middleware],
            **options,
        )

    async def _hear(self, error, ctx):
        if not self.is_dead:
            self._fleet.heard.append((ctx.task, error, elapsed()))

    def _in_its_time(self, fn, *args, **options):
        context = contextvars.copy_context()
        context.run(CURRENT_CLOCK.set, self.clock)
        return context.run(fn, *args, **options)

    def _start(self, work):
        self._work.append(self._in_its_time(asyncio.create_task, work))
        return self._work[-1]

    def serve(self, grace=30):
        self._start(self.handler.serve(self, grace=grace))
        return self

    def send(self, trigger=None):
        """Start on a tick or an event. Await the result for its report, failed or not."""
        return self._start(report_of(self.handler(trigger or self._in_its_time(Tick), self)))

    async def stop(self):
        """As SIGTERM does."""
        await asyncio.gather(*map(cancel, self._work))

    async def kill(self):
        """As SIGKILL does: nothing more reaches the store or the reporter."""
        self.is_dead = self.link.down = True
        for _ in range(3):
            for work in self._work:
                work.cancel()
            await asyncio.sleep(0.001)
        self._work = []
        # Its retries would go on for an hour, and slow the test.
        asyncio.get_running_loop().call_later(30, setattr, self.link, "_call", _end_the_caller)


async def _end_the_caller(*_):
    raise asyncio.CancelledError


def join_even_if_abandoned(job):
    """Virtual time stops counting a thread when its run is cancelled. `block` needs it counted."""
    loop, joined = asyncio.get_running_loop(), join(job)

    def count_until_its_callbacks_have_run():
        earlier, job.counted = getattr(job, "counted", None), loop.busy_until(join(job))
        if earlier:
            earlier.cancel()

    def count_again_if_abandoned(_):
        if joined.cancelled():  # the run is about to add a callback, which records how it ends
            loop.call_later(0.01, count_until_its_callbacks_have_run)

    count_until_its_callbacks_have_run()
    joined.add_done_callback(count_again_if_abandoned)
    return joined


def own_link(replica):
    """For `with_lock` in a Fleet."""
    return replica.link
