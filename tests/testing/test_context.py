import asyncio
import logging
from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import pytest

from cronroute import (
    Context,
    CronHandler,
    Task,
    TaskTimeout,
    Tick,
    ValidationError,
    with_retry,
    with_timeout,
)
from cronroute.testing import context
from tests.support import real

BERLIN_NIGHT = datetime(2027, 3, 28, 0, 30, tzinfo=ZoneInfo("Europe/Berlin"))


def test_a_task_sees_what_it_would_under_a_handler():
    def look(ctx):
        runs = {name: (run.status, run.result, run.attempts) for name, run in ctx.runs.items()}
        times = ctx.scheduled_at.isoformat(), ctx.local_time.isoformat(), ctx.last_success
        names = ctx.task, ctx.trigger.source, ctx.trigger.name, ctx.idempotency_key
        state = ctx.attempt, ctx.lease, bool(ctx.cancelled), ctx.may_retry, len(ctx.trace_id)
        return times, names, state, runs, ctx.results, ctx.env, ctx.trigger.payload

    tasks = {"fetch": Task(lambda: [7], "30 0 * * *"), "task": Task(look, after="fetch")}
    report = CronHandler(tasks, timezone="Europe/Berlin").run_sync(Tick(at=BERLIN_NIGHT), "db")
    ctx = context(at=BERLIN_NIGHT, env="db", results={"fetch": [7]})
    assert isinstance(ctx, Context)
    assert look(ctx) == report["task"].result
    assert (ctx.scheduled_at.date(), ctx.local_time.date()) == (
        date(2027, 3, 27),
        date(2027, 3, 28),
    )


def test_the_defaults():
    before = datetime.now(UTC).replace(microsecond=0)
    ctx = context()
    assert before <= ctx.scheduled_at == ctx.local_time <= datetime.now(UTC)
    assert (ctx.env, ctx.results, ctx.runs, ctx.trigger.payload) == (None, {}, {}, None)
    assert (
        context(at=datetime(2027, 1, 4, 9)).scheduled_at.isoformat() == "2027-01-04T09:00:00+00:00"
    )
    with pytest.raises(KeyError, match="No result from 'fetch'"):
        ctx.results["fetch"]


@pytest.mark.parametrize("payload", [{"id": 7}, 0, "", []])
def test_a_payload_arrives_as_in_a_fire(payload):
    trigger = context(payload=payload).trigger
    assert (trigger.source, trigger.name, trigger.payload) == ("manual", "fire", payload)


def test_a_sync_task_can_log_emit_and_stop(caplog):
    ctx, done = context(), []

    async def work():
        done.append("work")

    with caplog.at_level(logging.INFO):
        ctx.log.info("hello")
    ctx.emit("shop", "paid", {"order": 7}, id="7", delay="1h")
    ctx.wait_until(work())
    ctx.no_retry()
    assert [(record.task, record.attempt) for record in caplog.records] == [("task", 1)]
    assert [(e.source, e.name, e.payload, e.id) for e in ctx.emitted] == [
        ("shop", "paid", {"order": 7}, "7")
    ]
    assert (done, ctx.may_retry, ctx.cancelled.wait(0)) == (["work"], False, False)
    ctx.cancelled.set()
    assert ctx.cancelled.wait(60)


@real
async def test_an_async_task_can_start_background_work():
    ctx = context()
    await ctx.emit("shop", "paid")
    ctx.wait_until(asyncio.sleep(0, "slept"))
    assert await asyncio.gather(*ctx.background) == ["slept"]
    assert await ctx.to_thread(sum, [1, 2]) == 3
    assert len(ctx.emitted) == 1
    with pytest.raises(ValidationError, match="awaitable"):
        ctx.wait_until(print)


@real
async def test_middleware_can_be_called_with_it():
    async def flaky(ctx):
        return 1 / (ctx.attempt - 1)

    assert await with_retry(delay=0)(context(), flaky) == 1
    with pytest.raises(TaskTimeout):
        await with_timeout(0.001)(context(), lambda ctx: asyncio.sleep(60))


@pytest.mark.parametrize("wrong", [{"at": "2027-01-04"}, {"results": [1]}, {"results": {len: 1}}])
def test_a_wrong_argument_is_refused(wrong):
    with pytest.raises(ValidationError):
        context(**wrong)
