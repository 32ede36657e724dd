"""`ctx.local_time` and `ctx.last_success`."""

from datetime import UTC, date, datetime, timedelta

import pytest

from cronroute import CronHandler, Event, Task, with_jitter
from cronroute.stores import MemoryStore
from cronroute.testing import simulate
from tests.support import HOURLY, MINUTELY, Link, at, report_of, tick, until, virtual


async def local_time(ctx):
    return ctx.local_time.isoformat()


@virtual
async def test_local_time_is_in_the_tasks_zone():
    tasks = {
        "handler's": Task(local_time, HOURLY),
        "own": Task(local_time, HOURLY, timezone="America/New_York"),
        "in the text": Task(local_time, f"CRON_TZ=Europe/Berlin {HOURLY}"),
        "follower": Task(local_time, after="own"),
        "follower's own": Task(local_time, after="own", timezone="Asia/Kolkata"),
    }
    report = await CronHandler(tasks, timezone="Asia/Tokyo")(tick())
    assert {name: run.result for name, run in report.items()} == {
        "handler's": "2027-01-04T19:00:00+09:00",
        "own": "2027-01-04T05:00:00-05:00",
        "in the text": "2027-01-04T11:00:00+01:00",
        "follower": "2027-01-04T05:00:00-05:00",
        "follower's own": "2027-01-04T15:30:00+05:30",
    }


@virtual
async def test_an_event_has_a_local_time_too():
    handler = CronHandler(timezone="Asia/Tokyo")
    handler.on("shop")(local_time)
    assert (await handler(Event("shop", "x")))["local_time"].result == "2027-01-04T19:00:00+09:00"


@pytest.mark.parametrize("first", [date(2027, 3, 26), date(2027, 10, 29)])
@pytest.mark.parametrize("schedule", ["30 1 * * *", "30 2 * * *"])
def test_local_time_has_each_date_once_across_a_clock_change(schedule, first):
    async def today(ctx):
        return ctx.local_time.date()

    handler = CronHandler({"a": Task(today, schedule)}, timezone="Europe/Berlin")
    start = datetime(first.year, first.month, first.day)
    runs = simulate(handler, start, start + timedelta(days=5))
    assert [run.result for run in runs] == [first + timedelta(days=n) for n in range(5)]


def watching(store, failing=(), **options):
    """A handler, and the `last_success` that its task saw at each minute."""
    seen = {}

    async def work(ctx):
        assert ctx.last_success is None or ctx.last_success.tzinfo is UTC
        seen[ctx.scheduled_at.minute] = ctx.last_success and ctx.last_success.minute
        assert ctx.scheduled_at.minute not in failing

    return CronHandler({"a": Task(work, MINUTELY, **options)}, store=store), seen


@pytest.mark.parametrize("options", [{}, {"middleware": [with_jitter(5)]}, {"coalesce": False}])
@virtual
async def test_last_success_passes_over_failures_and_is_never_trimmed(options):
    handler, seen = watching(MemoryStore(keep=2), failing=range(2, 8), **options)
    for minute in range(10):
        await until(minutes=minute)
        await report_of(handler(tick(minutes=minute)))
    assert list(seen.values()) == [None, 0, 1, 1, 1, 1, 1, 1, 1, 8]


@virtual
async def test_last_success_is_the_greatest_instant_and_only_if_that_is_earlier():
    handler, seen = watching(MemoryStore())
    await until(minutes=10)
    for minute in (0, 5, 3, 6):
        await handler(tick(minutes=minute))
    assert seen == {0: None, 5: 0, 3: None, 6: 5}


@virtual
async def test_last_success_is_none_without_a_store():
    handler, seen = watching(None)
    for minute in (0, 1):
        await handler(tick(minutes=minute))
    assert seen == {0: None, 1: None}


@virtual
async def test_each_instant_of_a_backlog_sees_the_one_before():
    handler, seen = watching(MemoryStore(), coalesce=False)
    await handler(tick())
    await until(minutes=3)
    await handler(tick(minutes=3))
    assert seen == {0: None, 1: 0, 2: 1, 3: 2}


@pytest.mark.parametrize("concurrency", [None, 1])
@virtual
async def test_a_dependent_a_thread_and_a_fire_have_their_own_last_success(concurrency):
    def last(ctx):
        return ctx.last_success

    tasks = {"a": Task(last, MINUTELY), "b": Task(last, "*/2 * * * *", after="a")}
    handler = CronHandler(tasks, store=MemoryStore(), concurrency=concurrency)
    for minute in range(3):
        await until(minutes=minute)
        report = await handler(tick(minutes=minute))
    assert (report["a"].result, report["b"].result) == (at(minutes=1), at())
    await until(minutes=2.5)
    for _ in range(2):
        assert (await handler.fire("a"))["a"].result == at(minutes=2)


@virtual
async def test_last_success_costs_no_call_of_its_own():
    link, calls_before_the_task = Link(), []

    async def work(ctx):
        calls_before_the_task.append(link.calls)

    handler = CronHandler({"a": Task(work, MINUTELY)}, store=link)
    for minute in range(3):
        link.calls = 0
        await handler(tick(MINUTELY, minutes=minute))
    assert calls_before_the_task[-1] == 3  # look for lost runs, read, and claim
