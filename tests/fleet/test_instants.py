import asyncio
from contextlib import asynccontextmanager

import pytest

from cronroute import CronHandler, StoreTooNew, StoreUnavailable, Task, TickFailed, acquire_lock
from cronroute.stores import Change, MemoryStore
from tests.support import (
    HOURLY,
    MINUTELY,
    Forgetful,
    Link,
    boom,
    cancel,
    elapsed,
    noop,
    past,
    report_of,
    sleeper,
    statuses,
    tick,
    virtual,
)


def chain(store, ran, seconds=0, schedule=HOURLY, **options):
    async def work(ctx):
        ran.append(ctx.task)
        await asyncio.sleep(seconds)

    tasks = {"a": Task(work, schedule, **options), "b": Task(work, after="a", **options)}
    return CronHandler(tasks, store=store)


@asynccontextmanager
async def died_in_a(store, **options):
    """A replica that loses the store for good while 'a' runs. Its session then expires."""
    link = Link(store)
    call = asyncio.create_task(report_of(chain(link, [], 600, **options)(tick())))
    await asyncio.sleep(1)
    link.down = True
    await asyncio.sleep(40)
    yield link
    await cancel(call)


@virtual
async def test_replicas_share_one_run_and_one_record():
    store, ran = MemoryStore(), []
    reports = await asyncio.gather(*(chain(Link(store), ran, 1)(tick()) for _ in range(3)))
    assert ran == ["a", "b"]
    assert sorted(r["b"].status for r in reports) == ["skipped", "skipped", "succeeded"]
    assert await past(chain(store, ran)) == [(0, "succeeded")] * 2


@virtual
async def test_a_ticks_claims_go_to_the_store_together():
    link = Link()
    handler = CronHandler({f"t{n}": Task(noop, HOURLY) for n in range(500)}, store=link)
    assert (await handler(tick(HOURLY))).ok
    assert link.calls == 5  # sweep, read, claim, record, close


@virtual
async def test_a_retry_cannot_turn_a_failure_into_a_success():
    store, ran = MemoryStore(), []
    await report_of(CronHandler({"a": Task(boom, HOURLY, idempotent=True)}, store=store)(tick()))
    mended = CronHandler({"a": Task(ran.append, HOURLY, idempotent=True)}, store=store)
    with pytest.raises(TickFailed, match="on record as failed: ValueError: boom"):
        await mended(tick())
    assert ran == []


@virtual
async def test_a_dead_replicas_runs_are_lost_and_raise_again():
    store, ran = MemoryStore(), []
    async with died_in_a(store):
        other = chain(store, ran)
        assert await past(other) == [(0, "lost")] * 2
        assert statuses(await report_of(other(tick()))) == {"a": "failed", "b": "failed"}
        assert ran == []
        assert (await other(tick(hours=1))).ok


@pytest.mark.parametrize("again", [tick(), tick(minutes=1), tick(HOURLY, minutes=59)])
@virtual
async def test_a_lost_idempotent_group_runs_again(again):
    store, ran = MemoryStore(), []
    async with died_in_a(store, idempotent=True) as link:
        other = chain(store, ran, idempotent=True)
        await other(again)
        link.down = False  # the first replica's late word must not replace the new record
        await asyncio.sleep(60)
    assert ran == ["a", "b"]
    assert await past(other) == [(0, "succeeded")] * 2


@pytest.mark.parametrize("why", ["a later instant", "too late", "one task is not idempotent"])
@virtual
async def test_when_a_lost_group_does_not_run_again(why):
    store, ran = MemoryStore(), []
    async with died_in_a(store, idempotent=True):
        other = chain(store, ran, idempotent=True)
        if why == "a later instant":
            await other(tick(hours=1))
            ran.clear()
        elif why == "too late":
            await asyncio.sleep(3600)
        else:
            other.remove("b")
            other.add("b", Task(ran.append, after="a"))
        assert not (await report_of(other(tick()))).ok
    assert ran == []


@virtual
async def test_a_cancelled_group_is_recorded_and_runs_again_if_idempotent():
    store, ran = MemoryStore(), []
    handler = chain(store, ran, 10, idempotent=True)
    call = asyncio.create_task(handler(tick()))
    await asyncio.sleep(1)
    assert await past(handler) == [(0, "running")] * 2
    await cancel(call)
    assert await past(handler) == [(0, "cancelled")] * 2
    assert not (await report_of(chain(store, ran)(tick()))).ok
    await handler(tick(minutes=1))
    assert ran == ["a", "a", "b"]


@pytest.mark.parametrize("turns", range(1, 25))
@virtual
async def test_a_cancellation_at_any_moment_leaves_nothing_held(turns):
    store = MemoryStore()
    call = asyncio.create_task(chain(Link(store), [])(tick()))
    for _ in range(turns):
        await asyncio.sleep(0)
    await cancel(call)
    other = chain(store, [])
    assert {status for _, status in await past(other)} <= {"succeeded", "cancelled", "missed"}
    assert set(statuses(await other(tick(hours=1))).values()) == {"succeeded"}


@pytest.mark.parametrize("nth", range(4))
@virtual
async def test_a_lost_reply_is_safe(nth):
    ran = []
    handler = chain(Forgetful(nth), ran)
    assert set(statuses(await handler(tick())).values()) == {"succeeded"}
    assert set(statuses(await handler(tick(hours=1))).values()) == {"succeeded"}
    assert ran == ["a", "b"] * 2


@virtual
async def test_a_claim_that_landed_unanswered_is_given_back():
    link, ran = Link(), []
    link.down_after_write = True
    handler = chain(link, ran)
    assert isinstance((await report_of(handler(tick(HOURLY))))["a"].error, StoreUnavailable)
    link.down = False
    await asyncio.sleep(10)
    assert await past(handler) == [(0, "missed")] * 2
    await handler(tick(HOURLY))
    assert ran == ["a", "b"]


@virtual
async def test_an_outcome_that_cannot_be_recorded_stands_and_is_recorded_later():
    link, ran = Link(), []

    async def cuts_the_link():
        link.down = True
        ran.append(1)
        return 5

    handler = CronHandler({"a": Task(cuts_the_link, HOURLY, idempotent=True)}, store=link)
    assert (await handler(tick()))["a"].result == 5
    await asyncio.sleep(300)
    link.down = False
    await asyncio.sleep(10)
    await handler(tick())
    assert (ran, await past(handler)) == ([1], [(0, "succeeded")])


@virtual
async def test_a_graph_waits_out_a_short_outage():
    link, ran = Link(), []
    call = asyncio.create_task(chain(link, ran, 2)(tick()))
    for link.down, seconds in ((False, 1), (True, 10), (False, 30)):
        await asyncio.sleep(seconds)
    assert set(statuses(await call).values()) == {"succeeded"}


@virtual
async def test_a_group_that_another_version_claimed_is_not_split():
    store, ran = MemoryStore(), []
    await chain(store, ran)(tick())
    newer = chain(store, ran)
    newer.add("c", Task(ran.append, after="b"))
    assert "claimed without it" in (await newer(tick()))["c"].reason
    assert await past(newer, "c") == [(0, "skipped")]
    assert ran == ["a", "b"]


@virtual
async def test_a_tick_older_than_the_records_is_skipped():
    store = MemoryStore(keep=3)
    handler = CronHandler({"a": Task(noop, MINUTELY)}, store=store)
    for minute in range(6):
        await handler(tick(minutes=minute))
    assert await past(handler) == [(3, "succeeded"), (4, "succeeded"), (5, "succeeded")]
    store.keep = 100
    assert "too old" in (await handler(tick(minutes=2)))["a"].reason


@virtual
async def test_one_tick_from_a_clock_far_ahead_does_not_stop_later_runs():
    handler = CronHandler({"a": Task(noop, MINUTELY)}, store=MemoryStore(keep=5))
    await handler(tick())
    await handler(tick(days=365))
    for minute in range(1, 20):
        assert statuses(await handler(tick(minutes=minute))) == {"a": "succeeded"}
        assert statuses(await handler(tick(minutes=minute))) == {"a": "skipped"}


@virtual
async def test_fire_does_not_overlap_a_scheduled_run():
    handler = CronHandler({"a": Task(sleeper(5), HOURLY)}, store=MemoryStore())
    running = asyncio.create_task(handler(tick()))
    await asyncio.sleep(1)
    assert statuses(await handler.fire("a")) == {"a": "skipped"}
    await running
    assert [(await handler.fire("a"))["a"].status for _ in range(2)] == ["succeeded"] * 2


@virtual
async def test_a_newer_format_is_refused_untouched():
    store = MemoryStore()
    await store.write([Change({}, {"format/version": "2"}, {})])
    handler = chain(store, [])
    assert isinstance((await report_of(handler(tick())))["a"].error, StoreTooNew)
    with pytest.raises(StoreTooNew, match="Upgrade cronroute"):
        await handler.history()
    assert store._rows == {"format/version": "2"}


@virtual
async def test_a_store_function_that_fails_runs_nothing():
    report = await report_of(chain(lambda env: env.DB, [])(tick()))
    assert "has no attribute 'DB'" in report["a"].reason


@pytest.mark.parametrize("hangs", [False, True])
@virtual
async def test_a_burst_is_no_outage_and_an_outage_ends_a_burst_at_once(hangs):
    class Slow(Link):
        one_at_a_time = asyncio.Lock()

        async def write(self, changes):
            async with self.one_at_a_time:
                await asyncio.sleep(0.1)
                return await super().write(changes)

    link = Slow()
    link.hangs = hangs
    handler = CronHandler({f"t{n}": Task(noop) for n in range(60)}, store=link)
    reports = await asyncio.gather(*(report_of(handler.fire(name)) for name in handler.tasks))
    assert {report.ok for report in reports} == {not hangs}
    assert elapsed() < 30 or not hangs


@pytest.mark.parametrize("key", ["a", "b"])
@virtual
async def test_a_second_chance_waits_until_every_key_is_free(key):
    store, ran = MemoryStore(), []
    async with died_in_a(store, idempotent=True):
        other = chain(store, ran, idempotent=True)
        async with acquire_lock(store, key):
            server = asyncio.create_task(other.serve())
            await asyncio.sleep(100)
            assert (ran, await past(other)) == ([], [(0, "lost")] * 2)
        await asyncio.sleep(2)
        await cancel(server)
    assert (ran, await past(other)) == (["a", "b"], [(0, "succeeded")] * 2)


@virtual
async def test_a_repeat_that_is_overtaken_leaves_the_old_record():
    store = MemoryStore()

    def replica():
        tasks = {"a": Task(sleeper(100), HOURLY, idempotent=True)}
        tasks["b"] = Task(noop, MINUTELY, after="a", idempotent=True)
        return CronHandler(tasks, store=store)

    first = asyncio.create_task(replica()(tick(HOURLY)))
    await asyncio.sleep(1)
    await cancel(first)
    repeat = asyncio.create_task(replica()(tick(HOURLY)))
    await asyncio.sleep(60)
    await replica()(tick(MINUTELY, minutes=1))
    assert (await repeat)["b"].reason == "a later instant has started"
    assert await past(replica(), "b") == [(0, "cancelled"), (1, "succeeded")]


@pytest.mark.parametrize("nth", range(6))
@pytest.mark.parametrize("lands", [True, False])
@virtual
async def test_in_a_large_tick_no_claim_lands_before_its_session_or_unlisted(nth, lands):
    class Watchful(Link):
        writes = 0

        async def write(self, changes):
            self.writes += 1
            if self.writes == nth + 1 and not lands:
                raise ConnectionError
            self.replies_to_lose = self.writes == nth + 1
            try:
                return await super().write(changes)
            finally:
                rows = self.store._rows
                listed = "".join(row for key, row in rows.items() if key.startswith("in-flight/"))
                for key, row in rows.items():
                    if row.startswith("running") and (
                        key not in listed or f"session:{row.split()[1]}/alive" not in rows
                    ):
                        orphans.append(key)

    orphans = []
    handler = CronHandler({f"t{n}": Task(noop, HOURLY) for n in range(760)}, store=Watchful())
    assert set(statuses(await handler(tick(HOURLY))).values()) == {"succeeded"}
    assert orphans == []
