"""Store calls for tests that have no event loop."""

import asyncio
import multiprocessing

from cronroute.stores import Change


def put(store, key, value, ttl=None):
    assert asyncio.run(store.write([Change({}, {key: value}, {key: ttl} if ttl else {})])) == [True]


def get(store, key):
    return asyncio.run(store.read([key]))[0]


def add(store, times):
    async def one_by_one():
        added = 0
        while added < times:
            (count,) = await store.read(["a/count"])
            change = Change({"a/count": count}, {"a/count": str(int(count or 0) + 1)}, {})
            added += (await store.write([change]))[0]

    asyncio.run(one_by_one())


def in_processes(work, count):
    """Call `work(number)` in forked processes at once, and check that each call returns."""
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=work, args=[n], daemon=True) for n in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * count
