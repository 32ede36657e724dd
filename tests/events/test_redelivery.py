"""How long an event's id is remembered, and `accept` for senders that can't wait."""

import asyncio

import pytest

from cronroute import CronHandler, Event, Task, ValidationError
from cronroute.stores import MemoryStore
from tests.support import (
    Link,
    boom,
    cancel,
    elapsed,
    leftovers,
    noop,
    sleeper,
    statuses,
    tick,
    until,
    virtual,
)

OK, SKIPPED = "succeeded", "skipped"


def paid(number):
    return Event("shop", "paid", id=number)


def shop(fn, store, **options):
    handler = CronHandler(store=store, **options)
    handler.on("shop", task="ship")(fn)
    return handler


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("keep", [1, 10])
@virtual
async def test_an_id_is_remembered_for_four_days_however_many_follow(keep, together):
    store = MemoryStore(keep=keep)
    handler = shop(noop, store)
    handler.add("mail", Task(noop, after="ship"))
    await handler(paid(0))
    for day in range(4):
        await until(days=day, hours=23.9)
        others = [handler(paid(f"{day}-{n}")) for n in range(30)]
        await asyncio.gather(*others) if together else [await each for each in others]
        assert statuses(await handler(paid(0))) == {"ship": SKIPPED, "mail": SKIPPED}
    assert leftovers(store) == {}


@virtual
async def test_an_old_event_whose_dependent_failed_runs_only_that_again():
    async def mail(ctx):
        assert ctx.trigger.id != "0" or elapsed() > 0
        return ctx.results["ship"]

    handler = shop(sleeper(0, "parcel"), MemoryStore(keep=2))
    handler.add("mail", Task(mail, after="ship"))
    assert not (await (await handler.accept(paid(0)))).ok
    await until(days=2)
    for n in range(1, 20):
        await handler(paid(n))
    report = await handler(paid(0))
    assert (report["ship"].status, report["mail"].result) == (SKIPPED, "parcel")
    assert statuses(await handler(paid(0))) == {"ship": SKIPPED, "mail": SKIPPED}


@virtual
async def test_copies_that_arrive_together_run_once():
    handler = shop(sleeper(1), MemoryStore())
    reports = await asyncio.gather(*(handler(paid(n % 2)) for n in range(20)))
    assert [report["ship"].status for report in reports].count(OK) == 2
    assert sum(report.deferred for report in reports) == 18


@virtual
async def test_an_event_whose_claim_landed_unanswered_runs_once():
    link, calls = Link(), []
    handler = shop(lambda: calls.append(1), link)
    await handler(paid(0))
    link.replies_to_lose = 1
    for _ in range(2):
        await (await handler.accept(paid(1)))
    assert len(calls) == 2
    assert leftovers(link.store) == {}


@pytest.mark.parametrize("concurrency", [None, 1])
@pytest.mark.parametrize("store", [None, MemoryStore])
@virtual
async def test_accept_returns_before_the_tasks_end(store, concurrency):
    handler = shop(sleeper(60, "parcel"), store and store(), concurrency=concurrency)
    calls = [await handler.accept(paid(n)) for n in range(2)]
    assert (elapsed(), [call.done() for call in calls]) == (0, [False, False])
    if store:
        assert [run.status for run in await handler.history()] == ["running"] * 2
    assert [(await call)["ship"].result for call in calls] == ["parcel"] * 2


@virtual
async def test_accept_gives_a_failure_as_a_report():
    call = await shop(boom, MemoryStore()).accept(paid(1))
    assert statuses(await call) == {"ship": "failed"}


@virtual
async def test_accept_is_done_at_once_when_nothing_will_run():
    handler = shop(sleeper(60), link := Link())
    handler.on("shop", "other", task="picky", when=lambda event: False)(noop)
    first = await handler.accept(paid(1))
    assert (await handler.accept(paid(1))).result().deferred
    await first
    assert statuses((await handler.accept(paid(1))).result()) == {"ship": SKIPPED}
    assert len((await handler.accept(Event("nobody", "listens"))).result()) == 0
    link.down = True
    assert not (await handler.accept(paid(2))).result().ok


@virtual
async def test_an_accept_that_is_cancelled_runs_nothing():
    link, calls = Link(), []
    link.hangs = True
    call = asyncio.create_task(shop(lambda: calls.append(1), link).accept(paid(1)))
    await asyncio.sleep(1)
    link.hangs = False
    await cancel(call)
    await until(minutes=2)
    assert calls == []
    assert leftovers(link.store) == {}


@pytest.mark.parametrize("wrong", [tick(), {"id": 1}])
@virtual
async def test_accept_takes_only_an_event(wrong):
    with pytest.raises(ValidationError, match="Event"):
        await shop(noop, None).accept(wrong)
