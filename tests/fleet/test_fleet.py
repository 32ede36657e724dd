"""Three replicas in virtual time, under seeded outages, lost replies and restarts."""

import asyncio
import logging
import random
from collections import Counter

import pytest

from cronroute import CronHandler, Task
from cronroute.stores import MemoryStore
from tests.support import START, Link, cancel, virtual

PERIOD, END = 20, 1200


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize("seed", range(12))
@virtual
async def test_the_promises_hold(seed, idempotent, caplog):
    caplog.set_level(logging.CRITICAL)
    chance, store = random.Random(seed), MemoryStore()
    began, ended, running, faults = Counter(), set(), set(), []

    async def work(ctx):
        run = ctx.task, (ctx.scheduled_at - START).total_seconds()
        if ctx.task in running or any((name, run[1]) not in ended for name in ctx.results):
            faults.append(run)
        began[run] += 1
        running.add(ctx.task)
        try:
            await asyncio.sleep(chance.choice([0, 1, 5, 25]))
            ended.add(run)
        finally:
            running.remove(ctx.task)

    def handler(link):
        tasks = {name: Task(work, f"*/{PERIOD} * * * * *", idempotent=idempotent) for name in "ab"}
        tasks["join"] = Task(work, after=["a", "b"], idempotent=idempotent)
        return CronHandler(tasks, store=link)

    async def replica():
        link = Link(store)
        server = asyncio.create_task(handler(link).serve(grace=2))
        for _ in range(10):
            await asyncio.sleep(chance.uniform(5, 50))
            fault = chance.choice(["down", "hangs", "down_after_write", "restart"])
            if fault == "restart":
                await cancel(server)
            else:
                setattr(link, fault, True)
            await asyncio.sleep(chance.uniform(1, 50))
            link.down = link.hangs = link.down_after_write = False
            if server.done():
                server = asyncio.create_task(handler(link).serve(grace=2))
        return server

    calm = asyncio.create_task(asyncio.sleep(END + 5))
    servers = await asyncio.gather(*(replica() for _ in range(3)))
    await calm
    for server in servers:
        await cancel(server)

    runs = await handler(store).history(limit=1000)
    recorded = {(run.task, (run.scheduled_at - START).total_seconds()): run.status for run in runs}
    assert faults == []
    assert idempotent or max(began.values()) == 1
    instants = range(PERIOD, END + 1, PERIOD)
    assert set(recorded) == {(name, at) for name in ("a", "b", "join") for at in instants}
    assert {run for run, status in recorded.items() if status == "succeeded"} <= ended
    assert not {run for run, status in recorded.items() if status in ("missed", "skipped")} & ended
    assert Counter(recorded.values())["succeeded"] > 40
