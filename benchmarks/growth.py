"""What a large handler costs, and whether anything grows with use."""

import asyncio
import gc
import threading
import tracemalloc
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from random import Random

import psutil

from benchmarks.inputs import expressions
from benchmarks.measure import Row, race
from benchmarks.ticks import flat, noop, sync_noop, ticking
from cronroute import CronHandler, Task, Tick, next_run
from cronroute.stores import RedisStore
from tests.servers import redis_server


def _build(texts: list[str]) -> CronHandler:
    handler = CronHandler({f"task{n}": Task(noop, text) for n, text in enumerate(texts)})
    asyncio.run(handler(Tick(at=datetime(2027, 1, 4, 3, 7, tzinfo=UTC))))
    return handler


def _bytes_per_task(texts: list[str]) -> float:
    tracemalloc.start()
    handler = _build(texts)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held / len(handler.tasks)


def _growth(work: str, tenth: Callable[[], object]) -> Iterator[Row]:
    """From the end of the first tenth to the end of the last."""
    process = psutil.Process()

    def usage() -> tuple[float, int, int]:
        tenth()
        gc.collect()
        return process.memory_info().rss / 1024, threading.active_count(), process.num_fds()

    first, *_, last = [usage() for _ in range(10)]
    for what, before, after in zip(
        ("KB", "threads", "sockets and files"), first, last, strict=True
    ):
        yield Row(f"growth over {work}", after - before, unit=what)


def rows(chance: Random) -> Iterator[Row]:
    unseen = expressions(chance)
    common = list(islice(unseen, 500))
    kinds: dict[str, Callable[[int], list[str]]] = {
        "500 schedules": lambda size: common * (size // 500),
        "all different": lambda size: list(islice(unseen, size)),  # so none is in a cache
    }
    for label, texts_for in kinds.items():
        small, large = (
            race("", lambda n=size, f=texts_for: partial(_build, f(n)), per=size, rounds=3).ours
            for size in (10_000, 100_000)
        )
        work = f"building one task of 100,000, {label}"
        yield Row(work, large, {"one of 10,000": small}, target=0.77)
        yield Row(f"memory per task, {label}", _bytes_per_task(texts_for(100_000)), unit="bytes")

    texts = (
        f"{s} {m} {h} {d} * *"
        for d in range(1, 29)
        for h in range(24)
        for m in range(60)
        for s in range(60)
    )
    yield from _growth(
        "a million expressions", lambda: sum(not next_run(e) for e in islice(texts, 100_000))
    )
    with redis_server(persistent=False) as server:
        store = RedisStore(server.url, namespace="bench", keep=50)
        tasks = flat(1000) | flat(10, sync_noop)
        yield from _growth("a million runs on Redis", ticking(tasks, times=100, store=store)())
