"""serve() on the real clock: how late tasks start, and what waiting costs."""

import asyncio
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from datetime import UTC
from random import Random
from statistics import median

from apscheduler.schedulers.asyncio import AsyncIOScheduler

from benchmarks.measure import Row
from benchmarks.ticks import noop
from cronroute import CronHandler, Task
from cronroute.stores import MemoryStore, RedisStore, SQLiteStore, Store
from tests.servers import redis_server

SECONDS = 15


async def _serve(handler: CronHandler) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(handler.serve(), SECONDS)


async def _apscheduler(job: Callable[[], Awaitable[None]]) -> None:
    scheduler = AsyncIOScheduler(timezone=UTC)
    scheduler.add_job(job, "cron", second="*")
    scheduler.start()
    await asyncio.sleep(SECONDS)
    scheduler.shutdown()


def _lateness(store: Store | None) -> float:
    delays = []

    async def note() -> None:
        delays.append(time.time() % 1)

    if store is None:
        asyncio.run(_apscheduler(note))
    else:
        asyncio.run(_serve(CronHandler({"note": Task(note, "* * * * * *")}, store=store)))
    return median(delays)


async def _idle_cpu() -> float:
    tasks = {f"task{n}": Task(noop, f"{n % 60} {n % 24} 29 2 *") for n in range(10_000)}
    serving = asyncio.create_task(_serve(CronHandler(tasks, store=MemoryStore())))
    await asyncio.sleep(3)
    began = time.process_time()
    await asyncio.sleep(10)
    used = time.process_time() - began
    await serving
    return used / 10


def rows(_: Random) -> Iterator[Row]:
    peer = {"APScheduler, with no store": _lateness(None)}
    with redis_server(persistent=False) as server, tempfile.TemporaryDirectory() as folder:
        redis = RedisStore(server.url, namespace="bench")
        for store in (MemoryStore(), SQLiteStore(f"{folder}/bench.db"), redis):
            yield Row(f"median lateness, `{type(store).__name__}`", _lateness(store), peer, 2)
    yield Row("CPU per idle second, 10,000 tasks", asyncio.run(_idle_cpu()))
