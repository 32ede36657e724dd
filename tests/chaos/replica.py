"""One replica: `handler.serve()` until SIGTERM. Its tasks write a log that no store has touched."""

import asyncio
import json
import logging
import os
import signal
import sys
import time
from contextlib import contextmanager, suppress
from uuid import uuid4

from cronroute import CronHandler, Task, with_lock
from cronroute.stores import RedisStore, SQLiteStore

TTL = 3
GRACE = 1
SLOW = 4.5  # seconds: longer than the lease, and than the gap between its instants


def graph_of(version, graphs):
    """Each task's dependencies and duration. Every version has an `enrich` task of its own."""
    tasks = {"slow": ([], SLOW)}
    for n in range(graphs):
        left, right, enrich, join = (
            f"{x}.{n}" for x in ("left", "right", f"enrich{version}", "join")
        )
        tasks[left] = [], 0.1
        tasks[right] = [], 0.3
        tasks[enrich] = [left], 0.1
        tasks[join] = [right, enrich], 0.1
        tasks[f"publish.{n}"] = [join], 0.05
    return tasks


def open_store(target):
    if "://" in target:
        return RedisStore(target, namespace="chaos", keep=100_000)
    return SQLiteStore(target, keep=100_000)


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


async def serve(target, log, version, graphs, switch_off):
    file = os.open(log, os.O_WRONLY | os.O_APPEND)

    def note(**facts):
        # The monotonic clock is the same in every process, and isn't skewed.
        os.write(file, json.dumps({"at": time.monotonic(), **facts}).encode() + b"\n")

    @contextmanager
    def logged(ctx):
        run, instant = uuid4().hex, int(ctx.scheduled_at.timestamp())
        facts = {"task": ctx.task, "instant": instant, "token": ctx.lease.token}
        note(id=run, pid=os.getpid(), version=version, inputs=dict(ctx.results), **facts)
        finished = False
        try:
            yield run
            finished = True
        finally:
            note(id=run, finished=finished)

    async def step(ctx):
        with logged(ctx) as run:
            await asyncio.sleep(tasks[ctx.task][1])
            return run

    def slow(ctx):
        with logged(ctx) as run:
            if ctx.cancelled.wait(SLOW):
                raise InterruptedError
            return run

    store = open_store(target)
    if switch_off:
        store = Blinded(store, {"claim": "runs:", "lease": "/lease"}[switch_off])
    handler = CronHandler(store=store, middleware=[with_lock(store, ttl=TTL)])
    tasks = graph_of(version, graphs)
    for name, (after, _) in tasks.items():
        schedule = None if after else "* * * * * *"
        handler.add(
            name, Task(slow if name == "slow" else step, schedule, after=after, keep_result=True)
        )
    serving = asyncio.create_task(handler.serve(grace=GRACE))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
    note(ready=os.getpid())
    with suppress(asyncio.CancelledError):
        await serving


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    skew, true_time = options.pop("skew"), time.time
    time.time = lambda: true_time() + skew
    logging.basicConfig(format="%(asctime)s %(name)s %(levelname)s %(message)s")
    asyncio.run(serve(**options))
