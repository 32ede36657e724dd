"""Store calls for tests that have no event loop."""

import asyncio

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
