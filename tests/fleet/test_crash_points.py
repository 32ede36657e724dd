"""A replica dies, is stopped, stalls or loses a reply at each of its writes in turn."""

import asyncio
import logging
from collections import Counter
from itertools import count

import pytest

from cronroute import Task, with_jitter, with_lock
from tests.support import MINUTELY, STALLS, Fleet, at, leftovers, own_link, stall, until, virtual

OPTIONS = {
    "plain": {},
    "one place": {"concurrency": 1},
    "jitter": {"middleware": [with_jitter(5)]},
    "shared key": {"middleware": [with_lock(own_link, key="db", wait="2m")]},
}
LEASES = {
    "taken with the claim": [],
    "taken at the start": [with_jitter(5)],
    "a shared key too": [with_lock(own_link, key="db")],
}


def interrupt(replica, fault, write_number):
    """Returns a list that is no longer empty once the fault has happened."""
    link, numbers, happened = replica.link, count(1), []
    write = link.write

    async def interrupted(changes):
        if next(numbers) == write_number:
            link.down_after_write = fault != "stop"
            if fault == "lost reply":
                happened.append(asyncio.get_running_loop().call_later(2, reconnect))
            else:
                happened.append(asyncio.create_task(end()))
        return await write(changes)

    def reconnect():
        link.down = False

    async def end():
        await asyncio.sleep(0)
        await getattr(replica, fault)()

    link.write = interrupted
    return happened


@pytest.mark.parametrize("fault", ["kill", "stop", "lost reply"])
@pytest.mark.parametrize(
    ("when", "options"), [*(("on time", each) for each in OPTIONS), ("catching up", "one place")]
)
def test_each_instant_runs_at_most_once_and_what_did_not_is_announced(when, options, fault, caplog):
    caplog.set_level(logging.CRITICAL)
    was_interrupted = []

    @virtual
    async def interrupted_at(write_number):
        fleet = Fleet(**OPTIONS[options])
        fleet.add("a", "*/10 * * * *", takes=1)
        fleet.add("b", after="a", takes=1)
        fleet.add("alone", "*/10 * * * *", takes=1)
        await until(minutes=10 if when == "on time" else 0)
        await fleet.replica().send()
        fleet.calls.clear()
        await until(minutes=19.9 if when == "on time" else 20.5)
        victim = fleet.serve(grace=0.5)
        happened = interrupt(victim, fault, write_number)
        await until(minutes=21)
        was_interrupted.append(bool(happened))
        fleet.serve()
        await until(minutes=22.5)

        calls = Counter(call.task for call in fleet.calls)
        latest = await fleet.replica().handler.latest_runs(fleet.tasks)
        for task, (run,) in latest.items():
            news = [(status, n) for name, at, status, n in fleet.news if (name, at) == (task, 20)]
            assert calls[task] <= 1, write_number
            if run.status == "succeeded":
                assert (calls[task], news) == (1, []), write_number
            else:
                assert fault != "lost reply", write_number
                assert run.status == {"kill": "lost", "stop": "cancelled"}[fault], write_number
                assert set(news) == {(run.status, 1)}, write_number
        assert when == "on time" or len([1 for _, at, *_ in fleet.news if at == 10]) >= 3
        assert leftovers(fleet.store) == {}, write_number

    for write_number in range(1, 100):
        interrupted_at(write_number)
        if not was_interrupted[-1]:
            break
    assert 3 < write_number < 99


@pytest.mark.parametrize("fault", STALLS)
@pytest.mark.parametrize("leases", LEASES)
@pytest.mark.parametrize("way", ["in code", "stored", "one-offs", "tick", "fire", "rerun"])
def test_no_run_starts_on_a_lease_that_was_taken_during_a_write(way, leases, fault, caplog):
    caplog.set_level(logging.CRITICAL)
    was_interrupted = []

    @virtual
    async def stalled_at(write_number):
        fleet, tokens, instants = Fleet(middleware=LEASES[leases]), {}, []

        async def work(ctx):
            key = (ctx.task, ctx.schedule_id) if ctx.lease.key == ctx.task else ctx.lease.key
            tokens.setdefault(key, []).append(ctx.lease.token)
            instants.append((ctx.scheduled_at, ctx.schedule_id, ctx.trigger.source))
            await asyncio.sleep(20)

        fleet.tasks["a"] = Task(work, None if way in ("stored", "one-offs") else MINUTELY)
        await until(seconds=50)
        victim = fleet.replica()
        if way == "stored":
            await victim.handler.schedules.put("a", "each", MINUTELY)
        for minute in (1, 2) if way == "one-offs" else ():
            await victim.handler.schedules.put("a", minute, at(minutes=minute))
        if way in ("in code", "stored", "one-offs"):
            victim.serve()
        await until(seconds=59)
        happened = stall(victim.link, fault, 70, write_number)
        await until(minutes=1)
        calls = {
            "tick": victim.send,
            "fire": lambda: asyncio.create_task(victim.handler.fire("a", env=victim)),
            "rerun": lambda: asyncio.create_task(victim.handler.rerun("a", at(), env=victim)),
        }
        call = calls[way]() if way in calls else asyncio.sleep(0)
        await until(seconds=90)
        was_interrupted.append(bool(happened))
        fleet.serve()
        await until(minutes=3.9)
        await asyncio.gather(call, return_exceptions=True)

        assert all(each == sorted(set(each)) for each in tokens.values()), write_number
        assert len(set(instants)) == len(instants) >= 1, write_number
        if way not in ("fire", "rerun"):
            has_run = at(minutes=1) in (instant for instant, *_ in instants)
            is_announced = any(minute == 1 for _, minute, *_ in fleet.news)
            assert has_run or is_announced or (1, "skipped") in await fleet.past(), write_number
        await fleet.stop()

    for write_number in range(1, 100):
        stalled_at(write_number)
        if not was_interrupted[-1]:
            break
    assert 1 < write_number < 99
