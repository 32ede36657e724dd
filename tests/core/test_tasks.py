import asyncio
import contextvars
import functools
import logging
import pickle
import threading
import traceback
from dataclasses import dataclass
from datetime import UTC

import pytest

from cronroute import (
    CronHandler,
    InvalidCron,
    Task,
    Tick,
    TickFailed,
    ValidationError,
    cron,
    parse_cron,
    with_retry,
)
from tests.support import (
    HOURLY,
    START,
    boom,
    cancel,
    elapsed,
    noop,
    real,
    report_of,
    run_one,
    sleeper,
    statuses,
    tick,
    virtual,
)


class Service:
    async def fetch(self, ctx):
        return ctx.task

    def store(self):
        return "task"


@dataclass
class AsyncCallable:
    async def __call__(self, ctx):
        return ctx.task


class SyncCallable:
    def __call__(self):
        return "task"


async def with_prefix(prefix, ctx):
    return prefix + ctx.task


def keyword_only(*, context):
    return context.task


def optional(value="task"):
    return value


@functools.wraps(with_prefix)
def _wrapped(*args):
    return with_prefix(*args)


@pytest.mark.parametrize(
    "fn",
    [
        Service().fetch,
        Service().store,
        AsyncCallable(),
        SyncCallable(),
        functools.partial(with_prefix, ""),
        functools.partial(_wrapped, ""),
        keyword_only,
        optional,
        lambda ctx: with_prefix("", ctx),
    ],
)
@virtual
async def test_any_callable_is_a_task(fn):
    assert (await run_one(fn)).result == "task"


def a_generator():
    yield


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((HOURLY, noop), {}, "A task is a function"),
        ((with_prefix,), {}, "needs prefix, ctx"),
        ((a_generator,), {}, "yield"),
        ((noop, "61 * * * *"), {}, "minute"),
        ((noop, HOURLY), {"timezone": "Europe/Berln"}, "Europe/Berlin"),
        ((noop,), {"timezone": "Mars"}, "Unknown time zone"),
        ((noop,), {"catch_up": "soon"}, "catch_up='soon'"),
        ((noop,), {"after": [3]}, "names or functions"),
        ((noop,), {"middleware": [with_retry]}, r"call it: with_retry\("),
        ((noop,), {"middleware": [noop]}, "ctx, call_next"),
        ((noop,), {"middleware": ["retry"]}, "not a str"),
        ((lambda: 1,), {"isolate": True}, "top level"),
    ],
)
def test_a_bad_task_is_refused_when_it_is_made(arguments, options, message):
    with pytest.raises(ValidationError, match=message):
        Task(*arguments, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": {"a": noop}}, "must be a Task"),
        ({"tasks": [Task(noop)]}, "maps names to tasks"),
        ({"tasks": {"": Task(noop)}}, "name"),
        ({"concurrency": 0}, "concurrency"),
        ({"store": "redis://:secret@localhost"}, r"not a str\.$"),
        ({"on_no_match": "ignore"}, "function"),
        ({"driven_by": []}, "empty"),
    ],
)
def test_a_bad_handler_is_refused_when_it_is_made(options, message):
    with pytest.raises(ValidationError, match=message):
        CronHandler(**options)


def test_a_bad_tick_is_refused():
    with pytest.raises(InvalidCron):
        Tick(cron="hourly")
    with pytest.raises(ValidationError, match="datetime"):
        Tick(at="2027-01-01")
    with pytest.raises(ValidationError, match="not a str"):
        CronHandler().run_sync(HOURLY)


def test_the_decorator_returns_the_function_and_binds_the_zone():
    handler = CronHandler(timezone="Asia/Tokyo")
    assert handler.task(cron().every().day().at(9))(noop) is noop
    assert handler.task(boom) is boom
    handler.task("CRON_TZ=Europe/Paris 0 9 * * *", name="own")(optional)
    assert handler.tasks["noop"].schedule == parse_cron("0 9 * * *", timezone="Asia/Tokyo")
    assert handler.tasks["own"].schedule.timezone.key == "Europe/Paris"
    assert handler.tasks["boom"].schedule is None
    with pytest.raises(TypeError):
        handler.tasks["x"] = Task(noop)


def test_one_task_can_serve_handlers_in_two_zones():
    task = Task(noop, "0 9 * * *")
    tokyo, utc = CronHandler({"a": task}, timezone="Asia/Tokyo"), CronHandler({"a": task})
    assert tokyo.tasks["a"].schedule != utc.tasks["a"].schedule


def test_ctx_and_run_describe_the_run():
    handler = CronHandler()

    @handler.task(HOURLY)
    def look(ctx):
        assert threading.current_thread() is not threading.main_thread()
        return ctx

    sent = tick(HOURLY, minutes=7)
    run = handler.run_sync(sent, "env")["look"]
    ctx = run.result
    assert (ctx.task, ctx.env, ctx.attempt, ctx.results, ctx.lease) == ("look", "env", 1, {}, None)
    assert ctx.scheduled_at == run.scheduled_at == START
    assert ctx.scheduled_at.tzinfo is UTC
    assert ctx.trigger is sent
    assert not ctx.cancelled
    assert (run.status, run.attempts, run.error, run.trace_id) == (
        "succeeded",
        1,
        None,
        ctx.trace_id,
    )
    again = handler.run_sync(tick(HOURLY))["look"].result
    later = handler.run_sync(tick(HOURLY, hours=1))["look"].result
    assert ctx.idempotency_key == again.idempotency_key != later.idempotency_key
    assert ctx.trace_id != again.trace_id


@virtual
async def test_context_variables_reach_sync_tasks():
    request = contextvars.ContextVar("request")
    request.set(7)
    assert (await run_one(lambda: request.get())).result == 7


@virtual
async def test_run_sync_inside_a_loop_says_what_to_do():
    with pytest.raises(ValidationError, match="await handler"):
        CronHandler().run_sync(tick())


@virtual
async def test_every_failure_is_raised_once_all_tasks_have_ended():
    def other():
        raise KeyError("other")

    tasks = {"a": boom, "b": other, "slow": sleeper(60)}
    handler = CronHandler({name: Task(fn, HOURLY) for name, fn in tasks.items()})
    with pytest.raises(TickFailed, match=r"2 of 3 failed: 'a' .ValueError: boom") as caught:
        await handler(tick())
    report = caught.value.report
    assert statuses(report) == {"a": "failed", "b": "failed", "slow": "succeeded"}
    assert not report.ok
    shown = "".join(traceback.format_exception(caught.value))
    assert 'raise ValueError("boom")' in shown
    assert 'raise KeyError("other")' in shown
    assert pickle.loads(pickle.dumps(caught.value)).report["a"].reason == "ValueError: boom"


@pytest.mark.parametrize("kind", [SystemExit, asyncio.CancelledError, StopIteration, GeneratorExit])
@pytest.mark.parametrize("is_async", [True, False])
@virtual
async def test_a_task_that_exits_or_cancels_itself_only_fails(kind, is_async):
    def sync():
        raise kind

    async def coroutine():
        sync()

    handler = CronHandler(
        {"a": Task(coroutine if is_async else sync, HOURLY), "b": Task(sleeper(1), HOURLY)}
    )
    with pytest.raises(TickFailed) as caught:
        await handler(tick())
    assert statuses(caught.value.report) == {"a": "failed", "b": "succeeded"}


@virtual
async def test_a_task_whose_own_asyncio_task_is_cancelled_fails():
    async def quits():
        asyncio.current_task().cancel()
        await asyncio.sleep(1)

    assert (await run_one(quits)).status == "failed"


@virtual
async def test_cancelling_the_call_cancels_its_tasks():
    seen = []

    async def waits():
        try:
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(1)
            seen.append("cleaned up")

    def polls(ctx):
        seen.append(ctx.cancelled.wait(60))

    handler = CronHandler(
        {"a": Task(waits, HOURLY), "b": Task(polls, HOURLY), "c": Task(seen.append, after="a")}
    )
    call = asyncio.create_task(handler(tick()))
    await asyncio.sleep(5)
    await cancel(call)
    assert call.cancelled()
    assert seen == [True, "cleaned up"]


@virtual
async def test_concurrency_holds_across_ticks():
    handler = CronHandler({name: Task(sleeper(10), HOURLY) for name in "abc"}, concurrency=2)
    await asyncio.gather(handler(tick()), handler(tick(hours=1)))
    assert elapsed() == 30


@virtual
async def test_a_task_can_fire_another_when_there_is_one_slot():
    handler = CronHandler({"inner": Task(sleeper(1, 5))}, concurrency=1)
    handler.add("outer", Task(lambda: handler.fire("inner"), HOURLY))
    assert (await handler(tick()))["outer"].result["inner"].result == 5


@real
async def test_with_enough_places_blocked_sync_tasks_never_wait_for_a_thread():
    everyone = threading.Barrier(100, timeout=60)
    handler = CronHandler(
        {f"t{n}": Task(everyone.wait, HOURLY) for n in range(100)}, concurrency=100
    )
    assert sorted(run.result for run in (await handler(tick())).values()) == list(range(100))


@virtual
async def test_runs_are_logged_one_line_each(caplog):
    async def forges(ctx):
        ctx.log.info("100%s", "%")
        raise ValueError("a\nforged line")

    handler = CronHandler({"ok": Task(noop, HOURLY), "50%\n": Task(forges, HOURLY)})
    with caplog.at_level(logging.INFO):
        await report_of(handler(tick()))
    assert [(r.levelname, r.getMessage()) for r in caplog.records] == [
        ("INFO", "'ok' (2027-01-04T10:00:00Z) succeeded in 0 ms"),
        ("INFO", r"'50%\n': 100%"),
        ("ERROR", r"'50%\n' (2027-01-04T10:00:00Z) failed in 0 ms: ValueError: a\nforged line"),
    ]
    assert caplog.records[1].funcName == "forges"
    assert caplog.records[1].trace_id == caplog.records[2].run.trace_id
    assert caplog.records[2].exc_info[0] is ValueError


@virtual
async def test_a_task_does_not_inherit_its_dependencys_context():
    tenant = contextvars.ContextVar("tenant", default=None)

    async def sets():
        tenant.set("a")

    handler = CronHandler({"a": Task(sets, HOURLY), "b": Task(lambda: tenant.get(), after="a")})
    assert (await handler(tick()))["b"].result is None


@virtual
async def test_what_a_task_fires_shares_its_one_slot():
    async def fires_three():
        await asyncio.gather(*(handler.fire("inner") for _ in range(3)))

    tasks = {"inner": Task(sleeper(10)), "outer": Task(fires_three, HOURLY)}
    handler = CronHandler(tasks, concurrency=1)
    await handler(tick())
    assert elapsed() == 30


def test_discover_imports_every_module(tmp_path, monkeypatch):
    (tmp_path / "found/tasks/deep").mkdir(parents=True)
    (tmp_path / "found/tasks/plain").mkdir()
    (tmp_path / "found/tasks/deep/__init__.py").touch()
    (tmp_path / "found/tasks/__main__.py").write_text("raise SystemExit")
    (tmp_path / "found/app.py").write_text("import cronroute\nhandler = cronroute.CronHandler()")
    source = "from found.app import handler\n@handler.task('@daily')\ndef {}(): pass"
    for path in ("one", "deep/two", "plain/three"):
        (tmp_path / f"found/tasks/{path}.py").write_text(source.format(path.split("/")[-1]))
    monkeypatch.syspath_prepend(tmp_path)
    from found.app import handler

    handler.discover("found.tasks")
    assert set(handler.tasks) == {"one", "two", "three"}
    with pytest.raises(ValidationError, match=r"found.taks"):
        handler.discover("found.taks")
