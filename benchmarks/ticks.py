"""One tick, beside APScheduler and redis-py's Lock."""

import asyncio
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import count, islice
from random import Random
from typing import Any

import redis
from apscheduler.events import EVENT_JOB_EXECUTED
from apscheduler.schedulers.asyncio import AsyncIOScheduler
from apscheduler.triggers.cron import CronTrigger

from benchmarks.inputs import expressions
from benchmarks.measure import Contender, Row, Work, race, ready
from cronroute import (
    CronHandler,
    Event,
    Task,
    Tick,
    parse_cron,
    with_error_reporting,
    with_jitter,
    with_retry,
    with_timeout,
)
from cronroute.stores import MemoryStore, RedisStore, SQLiteStore
from tests.servers import redis_server

HOURLY = "0 * * * *"
START = datetime(2027, 1, 4, tzinfo=UTC)

loop = asyncio.new_event_loop()
run = loop.run_until_complete


async def noop() -> None:
    pass


def sync_noop() -> None:
    pass


def flat(size: int, fn: Callable[[], object] = noop) -> dict[str, Task]:
    return {f"task{n}": Task(fn, HOURLY) for n in range(size)}


def ticking(
    tasks: dict[str, Task], cron: str | None = HOURLY, times: int = 1, **options: Any
) -> Contender:
    handler = CronHandler(tasks, **options)
    hours = count()

    async def ticks() -> None:
        for hour in islice(hours, times):
            report = await handler(Tick(cron=cron, at=START + timedelta(hours=hour)))
        assert next(iter(report.values())).status == "succeeded"

    return ready(lambda: run(ticks()))


def apscheduler(size: int, fn: Callable[[], object] = noop) -> Contender:
    """From its wake-up with every job due until the last has ended."""

    def set_up() -> Work:
        scheduler = AsyncIOScheduler(event_loop=loop, timezone=UTC)
        done, left = loop.create_future(), count(size - 1, -1)
        scheduler.add_listener(
            lambda _: next(left) or loop.call_soon_threadsafe(done.set_result, None),
            EVENT_JOB_EXECUTED,
        )
        scheduler.start(paused=True)
        trigger, now = CronTrigger.from_crontab(HOURLY, UTC), datetime.now(UTC)
        for _ in range(size):
            scheduler.add_job(fn, trigger, next_run_time=now, misfire_grace_time=None)

        def tick() -> None:
            scheduler.resume()
            run(done)
            scheduler.shutdown(wait=False)

        return tick

    return set_up


def _without_a_store(chance: Random, size: int) -> Iterator[Row]:
    peer = {"APScheduler": apscheduler(size)}
    yield race(f"a tick of {size:,} async tasks", ticking(flat(size)), peer, target=5)
    sync_peer = {"APScheduler": apscheduler(size, sync_noop)}
    yield race(f"a tick of {size:,} sync tasks", ticking(flat(size, sync_noop)), sync_peer)
    stack = [with_error_reporting(print), with_jitter(0), with_retry(), with_timeout(30)]
    yield race(f"{size:,} tasks in four middleware", ticking(flat(size), middleware=stack), peer)
    chain = {f"task{n}": Task(noop, after=f"task{n - 1}") for n in range(1, size)}
    yield race(f"a chain of {size:,}", ticking(flat(1) | chain))
    fan = {f"task{n}": Task(noop, after="task0") for n in range(1, size - 1)}
    yield race(
        f"a fan of {size:,} with a join", ticking(flat(1) | fan | {"join": Task(noop, after=fan)})
    )
    yield race(f"{size:,} tasks under `driven_by`", ticking(flat(size), driven_by=[HOURLY]), peer)

    idle = islice(
        (e for e in expressions(chance) if 0 not in parse_cron(e).minutes), 10 * size - 10
    )
    crowd = flat(10) | {text: Task(noop, text) for text in idle}
    for cron, kind in ((HOURLY, "with"), (None, "without")):
        alone = {"10 of 10": ticking(flat(10), cron, 200)}
        work = f"10 due among {10 * size:,}, tick {kind} `cron`"
        yield race(work, ticking(crowd, cron, 200), alone, per=200, target=0.7)


def _with_stores(size: int, url: str, folder: str) -> Iterator[Row]:
    client = redis.Redis.from_url(url)

    def locks() -> None:
        for n in range(size):
            with client.lock(f"lock{n}", timeout=30):
                pass

    store = RedisStore(url, namespace=f"bench{size}")
    peer = {"redis-py's `Lock`": ready(locks)}
    yield race(
        f"{size:,} tasks with `RedisStore`", ticking(flat(size), store=store), peer, target=3
    )
    sqlite = SQLiteStore(f"{folder}/{size}.db")
    yield race(f"{size:,} tasks with `SQLiteStore`", ticking(flat(size), store=sqlite))
    yield race(f"{size:,} tasks with `MemoryStore`", ticking(flat(size), store=MemoryStore()))
    for name, kept in (("Redis", store), ("SQLite", sqlite)):
        reader = CronHandler(store=kept)
        yield race(
            f"`history()` of {size:,} tasks, {name}", ready(lambda r=reader: run(r.history()))
        )


def _events(url: str, folder: str) -> Iterator[Row]:
    stores = {
        "no store": None,
        "`RedisStore`": RedisStore(url, namespace="events"),
        "`SQLiteStore`": SQLiteStore(f"{folder}/events.db"),
    }
    for name, store in stores.items():
        handler = CronHandler(store=store)
        handler.on("shop", "order.*")(noop)

        async def send(handler: CronHandler = handler) -> None:
            for _ in range(200):
                await handler(Event("shop", "order.paid"))

        yield race(f"an event, {name}", ready(lambda send=send: run(send())), per=200)

        async def burst(handler: CronHandler = handler) -> None:
            await asyncio.gather(*(handler(Event("shop", "order.paid")) for _ in range(200)))

        if store is not None:
            yield race(
                f"an event among 200 in flight, {name}",
                ready(lambda burst=burst: run(burst())),
                {"one at a time": ready(lambda send=send: run(send()))},
                per=200,
                target=5 if isinstance(store, RedisStore) else None,
            )


def rows(chance: Random) -> Iterator[Row]:
    with redis_server(persistent=False) as server, tempfile.TemporaryDirectory() as folder:
        for size in (1000, 10_000):
            yield from _without_a_store(chance, size)
            yield from _with_stores(size, server.url, folder)
        yield from _events(server.url, folder)
