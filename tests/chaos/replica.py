"""One replica: `handler.serve()` until SIGTERM. It writes a log that no store has touched.

The released version runs this file too.
"""

import asyncio
import json
import logging
import os
import signal
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import cronroute
from cronroute import CronHandler, LockLost, Task, stores, with_error_reporting, with_lock
from tests.chaos.workload import (
    BURST_TASK,
    FOLLOWER,
    GRACE,
    SLOW,
    STORED,
    TTL,
    burst_of,
    graph_of,
    name_of,
    yearly_at,
)

KEEP = 100_000
BAD_NEWS = ("lost", "missed", "cancelled")


def open_store(target):
    if target.startswith("redis"):
        return stores.RedisStore(target, namespace="chaos", keep=KEEP)
    if target.startswith("postgresql"):
        return stores.PostgresStore(target, namespace="chaos", keep=KEEP)
    return stores.SQLiteStore(target, keep=KEEP)


class Blinded:
    """A store that hides some rows. Without records there is no claim; without leases, no lock."""

    def __init__(self, store, word):
        self.keep, self.any_loop, self.scan = store.keep, store.any_loop, store.scan
        self._store, self._word = store, word

    async def read(self, keys):
        values = await self._store.read(keys)
        return [None if self._word in k else v for k, v in zip(keys, values, strict=True)]

    async def write(self, changes):
        def visible(rows):
            return {key: value for key, value in rows.items() if self._word not in key}

        return await self._store.write([c._replace(expect=visible(c.expect)) for c in changes])


class Replica(logging.Handler):
    def __init__(self, *, folder, target, epoch, skew, version, graphs, concurrency, switch_off):
        super().__init__(logging.WARNING)
        self._log = os.open(Path(folder) / "tasks.log", os.O_WRONLY | os.O_APPEND)
        self._orders = (Path(folder) / "orders.log").open()
        self._epoch, self._version, self._concurrency = epoch, version, concurrency
        self._tasks = graph_of(version, graphs)
        self._jump = 0
        time.time = lambda: self.true_time() + skew + self._jump

        store = open_store(target)
        if switch_off:
            store = Blinded(store, {"claim": "runs:", "lease": "/lease"}[switch_off])
        middleware = [with_error_reporting(self.report), with_lock(store, ttl=TTL)]
        self.handler = CronHandler(store=store, middleware=middleware, concurrency=concurrency)
        self.is_released = "released" in Path(cronroute.__file__).parts[-3:]
        for name, (after, _) in self._tasks.items():
            function = self.slow if name == "slow" else self.step
            self.add(name, function, None if after else "* * * * * *", after=after)
        if not self.is_released:
            self.add(STORED, self.on_stored_schedule, None)
            self.add(FOLLOWER, self.on_stored_schedule, None, after=[STORED])

    def add(self, name, function, schedule, **options):
        if not self.is_released:
            options["keep_result"] = True
        self.handler.add(name, Task(function, schedule, **options))

    def true_time(self):
        """The monotonic clock is the same in every process, and nothing sets it."""
        return time.monotonic() + self._epoch

    def note(self, kind, **facts):
        line = json.dumps({"kind": kind, "at": self.true_time(), "pid": os.getpid(), **facts})
        os.write(self._log, line.encode() + b"\n")

    # The tasks.

    @contextmanager
    def logged(self, ctx, **facts):
        run, instant = uuid4().hex, int(ctx.scheduled_at.timestamp())
        facts |= {"task": _name(ctx), "instant": instant, "token": ctx.lease.token}
        self.note("start", id=run, version=self._version, inputs=dict(ctx.results), **facts)
        finished = False
        try:
            yield run
            finished = True
        finally:
            self.note("end", id=run, finished=finished)

    async def step(self, ctx):
        with self.logged(ctx) as run:
            await asyncio.sleep(self._tasks.get(ctx.task, ([], BURST_TASK))[1])
            return run

    async def on_stored_schedule(self, ctx):
        with self.logged(ctx, edit=ctx.trigger.payload["edit"]) as run:
            await asyncio.sleep(ctx.trigger.payload["seconds"] if ctx.task == STORED else 0.05)
            return run

    def slow(self, ctx):
        with self.logged(ctx) as run:
            if ctx.cancelled.wait(SLOW):
                raise InterruptedError
            return run

    # What an operator would hear.

    async def report(self, error, ctx):
        if isinstance(error, LockLost):
            self.note_news("reporter", ctx, "lost")
        elif run := getattr(error, "run", None):
            self.note_news("reporter", run, run.status, error.count)

    def emit(self, record):
        if (run := getattr(record, "run", None)) is None:
            return
        if isinstance(run.error, LockLost):
            self.note_news("log", run, "lost")
        elif run.status in BAD_NEWS and isinstance(record.args[0], Exception):
            self.note_news("log", run, run.status, record.args[0].count)

    def note_news(self, channel, about, status, count=1):
        facts = {"task": _name(about), "instant": int(about.scheduled_at.timestamp())}
        self.note("news", channel=channel, status=status, count=count, **facts)

    # Serving.

    def follow_orders(self):
        for order in map(json.loads, self._orders.readlines()):
            if "burst" in order:
                for name in burst_of(order["burst"], self._concurrency):
                    self.add(name, self.step, yearly_at(order["burst"]))
            elif os.getpid() in order["pids"]:
                self._jump = order["jump"]
            self.note("done", order=order["number"])

    async def serve(self):
        self.follow_orders()
        serving = asyncio.create_task(self.handler.serve(grace=GRACE))
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, serving.cancel)
        loop.add_signal_handler(signal.SIGUSR1, self.follow_orders)
        self.note("ready", is_released=self.is_released)
        with suppress(asyncio.CancelledError):
            await serving


def _name(run_or_ctx):
    return name_of(run_or_ctx.task, getattr(run_or_ctx, "schedule_id", None))


if __name__ == "__main__":
    replica = Replica(**json.loads(sys.argv[1]))
    logging.basicConfig(format="%(created).3f %(process)d %(name)s %(levelname)s %(message)s")
    logging.getLogger("cronroute").addHandler(replica)
    asyncio.run(replica.serve())
