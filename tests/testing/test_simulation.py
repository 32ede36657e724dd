import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest

from cronroute import (
    CronHandler,
    Task,
    ValidationError,
    with_jitter,
    with_lock,
    with_retry,
    with_timeout,
)
from cronroute.testing import simulate
from tests.support import HOURLY, START, Link, at, boom, noop, real, sleeper


def test_weeks_across_a_clock_change():
    handler = CronHandler({"backup": Task(noop, "30 2 * * *")}, timezone="Europe/Berlin")
    runs = simulate(handler, datetime(2027, 10, 18), datetime(2027, 11, 8))
    assert len(runs) == 21
    assert [run.scheduled_at for run in runs[13:15]] == [
        datetime(2027, 10, 31, 0, 30, tzinfo=UTC),
        datetime(2027, 11, 1, 1, 30, tzinfo=UTC),
    ]


def test_the_start_is_in_and_the_end_is_out_and_nothing_is_dropped():
    handler = CronHandler({"a": Task(lambda ctx: ctx.env, "* * * * *")})
    runs = simulate(handler, START, at(minutes=1200), "env")
    assert [run.scheduled_at for run in runs] == [at(minutes=n) for n in range(1200)]
    assert {run.result for run in runs} == {"env"}
    assert simulate(handler, START, START) == []


def test_retries_jitter_and_timeouts_cost_no_real_time():
    tasks = {
        "retried": Task(boom, HOURLY, middleware=[with_retry(2, delay="10m", jitter=False)]),
        "jittered": Task(noop, HOURLY, middleware=[with_jitter("50m")]),
        "async": Task(sleeper(9999), HOURLY, middleware=[with_timeout("40m")]),
        "sync": Task(lambda ctx: ctx.cancelled.wait(), HOURLY, middleware=[with_timeout("40m")]),
    }
    runs = simulate(CronHandler(tasks), START, at(days=1))
    assert {(run.task, run.status, run.attempts) for run in runs} == {
        ("retried", "failed", 3),
        ("jittered", "succeeded", 1),
        ("async", "failed", 1),
        ("sync", "failed", 1),
    }
    assert len(runs) == 96


def test_real_work_is_not_overtaken_by_its_timeout():
    async def offloads():
        await asyncio.to_thread(time.sleep, 0.01)

    async def spawns():
        await (await asyncio.create_subprocess_exec("sleep", "0.05")).wait()

    fns = {"sync": lambda: time.sleep(0.01), "async": offloads, "child": spawns}
    tasks = {name: Task(fn, HOURLY) for name, fn in fns.items()}
    runs = simulate(CronHandler(tasks, middleware=[with_timeout(30)]), START, at(hours=3))
    assert [run.status for run in runs] == ["succeeded"] * 9


def test_a_task_that_never_ends_is_cancelled_and_hides_no_other():
    tasks = {"hangs": Task(asyncio.Event().wait, HOURLY), "fine": Task(noop, HOURLY)}
    runs = simulate(CronHandler(tasks), START, at(minutes=1))
    assert {run.task: run.status for run in runs} == {"hangs": "cancelled", "fine": "succeeded"}


def test_real_stores_are_never_touched():
    link = Link()
    handler = CronHandler({"a": Task(noop, HOURLY)}, store=link, middleware=[with_lock(link)])
    for _ in range(2):
        assert [run.status for run in simulate(handler, START, at(hours=1))] == ["succeeded"]
    assert link.calls == 0


@real
async def test_it_works_inside_an_async_test():
    assert len(simulate(CronHandler({"a": Task(noop, HOURLY)}), START, at(hours=2))) == 2


def test_bad_ranges_are_refused():
    for end in (at(hours=-1), timedelta(days=1)):
        with pytest.raises(ValidationError):
            simulate(CronHandler(), START, end)
