import asyncio
import contextlib
import threading
from itertools import pairwise

import pytest

from cronroute import (
    CronHandler,
    Task,
    TaskTimeout,
    ValidationError,
    with_error_reporting,
    with_jitter,
    with_retry,
    with_timeout,
)
from cronroute.core.stack import merge
from cronroute.testing import simulate
from tests.support import START, at, boom, cancel, elapsed, real, run_one, sleeper, virtual


def failing(times, error=ValueError):
    async def attempt():
        times.append(elapsed())
        raise error

    return attempt


@pytest.mark.parametrize(
    ("options", "pauses"),
    [
        ({}, [1, 2, 4, 8]),
        ({"backoff": "linear", "delay": "2s"}, [2, 4, 6, 8]),
        ({"backoff": "fixed", "delay": 3}, [3, 3, 3, 3]),
        ({"delay": 20}, [20, 40, 60, 60]),
        ({"delay": 20, "max_delay": 5}, [5, 5, 5, 5]),
        ({"delay": "5m"}, [300, 300, 300, 300]),
        ({"delay": 120, "max_delay": 60}, [60, 60, 60, 60]),
    ],
)
@virtual
async def test_backoff(options, pauses):
    times = []
    run = await run_one(failing(times), with_retry(4, jitter=False, **options))
    assert [b - a for a, b in pairwise(times)] == pauses
    assert (run.status, run.attempts) == ("failed", 5)


@virtual
async def test_retry_jitter_never_lengthens_a_pause_however_many_there_are():
    times = []
    await run_one(failing(times), with_retry(1100, delay=60))
    pauses = {round(b - a) for a, b in pairwise(times)}
    assert pauses == set(range(30, 61))


@pytest.mark.parametrize(
    ("on", "error", "attempts"),
    [
        (OSError, ConnectionError, 3),
        ([OSError, KeyError], KeyError, 3),
        ((OSError,), ValueError, 1),
        (OSError | KeyError, KeyError, 3),
        (lambda error: "x" in str(error), ValueError("x"), 3),
        (lambda error: "x" in str(error), ValueError("y"), 1),
        (BaseException, asyncio.CancelledError, 1),
        (BaseException, SystemExit, 1),
    ],
)
@virtual
async def test_what_is_retried(on, error, attempts):
    assert (await run_one(failing([], error), with_retry(2, on=on))).attempts == attempts


@virtual
async def test_no_retry_ends_the_attempts():
    def task(ctx):
        if ctx.attempt == 2:
            ctx.no_retry()
        raise ValueError

    assert (await run_one(task, with_retry(5))).attempts == 2


@virtual
async def test_a_timeout_inside_a_retry_limits_each_attempt():
    def task(ctx):
        return "stopped" if ctx.cancelled.wait(100 if ctx.attempt < 3 else 1) else "done"

    run = await run_one(task, with_retry(jitter=False), with_timeout(10))
    assert (run.result, run.attempts, round(run.duration)) == ("done", 3, 10 + 1 + 10 + 2 + 1)


@virtual
async def test_a_timeout_around_a_retry_limits_them_all():
    async def task():
        try:
            await asyncio.sleep(4)
        except asyncio.CancelledError:
            raise ConnectionError from None
        raise ValueError

    run = await run_one(task, with_timeout(7), with_retry(100, jitter=False))
    assert (type(run.error), run.attempts, run.duration) == (TaskTimeout, 2, 7)


@virtual
async def test_a_task_cannot_swallow_its_timeout():
    async def task():
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            return "fine"

    assert (await run_one(task, with_timeout(1))).reason == (
        "TaskTimeout: 'task' didn't end within 1 s."
    )


@virtual
async def test_a_tasks_own_timeout_error_is_left_alone():
    assert type((await run_one(failing([], TimeoutError), with_timeout(5))).error) is TimeoutError


@real
async def test_a_retry_is_given_up_while_the_last_thread_runs():
    release, contexts = threading.Event(), []

    def task(ctx):
        contexts.append(ctx)
        release.wait()

    run = await run_one(task, with_retry(delay=0), with_timeout(0.5))
    release.set()
    assert (type(run.error), run.attempts, len(contexts)) == (TaskTimeout, 1, 1)
    assert contexts[0].cancelled.is_set()


@virtual
async def test_jitter_is_uniform_and_leaves_the_instant():
    runs = [await run_one(sleeper(0), with_jitter("10s")) for _ in range(300)]
    assert {int(run.duration) for run in runs} == set(range(10))
    assert {(run.scheduled_at, run.status) for run in runs} == {(START, "succeeded")}


@virtual
async def test_a_reporter_sees_the_error_and_cannot_change_it(caplog):
    seen = []

    async def notes(error, ctx):
        seen.append((error, ctx.attempt))

    def breaks(error, ctx):
        raise OSError("the reporter is down")

    reporting = with_error_reporting
    run = await run_one(boom, reporting(notes), reporting(breaks), with_retry(1))
    assert seen == [(run.error, 2)]
    assert run.reason == "ValueError: boom"
    assert "the reporter is down" in caplog.text


@virtual
async def test_the_first_listed_is_outermost_and_the_handlers_wrap_the_tasks():
    def tag(name):
        async def middleware(ctx, call_next):
            return f"{name}({await call_next(ctx)})"

        return middleware

    task = Task(sleeper(0, "x"), middleware=[tag("c"), tag("d")])
    handler = CronHandler({"task": task}, middleware=[tag("a"), tag("b")])
    assert (await handler.fire("task"))["task"].result == "a(b(c(d(x))))"


LAYERS = {"T": with_timeout(1), "R": with_retry(1), "t": with_timeout(2), "r": with_retry(2)}


@pytest.mark.parametrize(
    ("handlers", "own", "merged"),
    [
        ("RT", "t", "Rt"),
        ("RT", "r", "rT"),
        ("RT", "tr", "tr"),
        ("T", "rt", "rt"),
        ("T", "ct", "ct"),
        ("ATB", "ct", "AtBc"),
        ("ATB", "rt", "ArtB"),
        ("TRB", "rt", "rtB"),
        ("AB", "rct", "ABrct"),
    ],
)
def test_a_tasks_policy_takes_the_place_of_the_handlers(handlers, own, merged):
    def layers(text):
        return [LAYERS.get(letter, letter) for letter in text]

    assert merge(layers(handlers), layers(own)) == layers(merged)


def test_bad_options_are_refused_at_once():
    def forgot_async(ctx, call_next):
        return call_next(ctx)

    for bad, message in [
        (lambda: with_timeout(0), "longer than 0"),
        (lambda: with_jitter(-1), "max_delay=-1"),
        (lambda: with_retry(-1), "max_retries"),
        (lambda: with_retry(backoff="expo"), "exponential, linear, fixed"),
        (lambda: with_retry(on="OSError"), "exception types"),
        (lambda: with_retry(on=int), "exception types"),
        (lambda: with_error_reporting(lambda error: None), r"reporter\(error, ctx\)"),
        (lambda: CronHandler(middleware=[forgot_async]), "isn't async"),
    ]:
        with pytest.raises(ValidationError, match=message):
            bad()


@virtual
async def test_a_call_cancelled_during_a_timeouts_clean_up_is_not_retried():
    attempts = []

    async def task(ctx):
        attempts.append(ctx.attempt)
        try:
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(5)

    call = asyncio.create_task(run_one(task, with_retry(), with_timeout(1)))
    await asyncio.sleep(2)
    await cancel(call)
    assert attempts == [1]


async def failing_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(boom())


@virtual
async def test_a_task_group_that_fails_is_no_cancellation():
    async def recovers_and_hangs():
        with contextlib.suppress(ExceptionGroup):
            await failing_group()
        await asyncio.sleep(60)

    assert (await run_one(failing_group, with_retry(3))).attempts == 4
    assert isinstance((await run_one(recovers_and_hangs, with_timeout(5))).error, TaskTimeout)
    assert (await run_one(lambda ctx: ctx.wait_until(failing_group()))).status == "succeeded"


@virtual
async def test_an_async_task_sees_its_flag_as_it_is_cancelled():
    seen = []

    async def task(ctx):
        try:
            await asyncio.sleep(60)
        finally:
            seen.append(bool(ctx.cancelled))

    await run_one(task, with_timeout(1))
    assert seen == [True]


@virtual
async def test_a_reporter_hears_of_a_tasks_own_cancelled_error_and_of_no_other():
    seen = []
    reporting = with_error_reporting(lambda error, ctx: seen.append(type(error)))
    await run_one(failing([], asyncio.CancelledError), reporting)
    await run_one(sleeper(60), with_timeout(1), reporting)
    assert seen == [asyncio.CancelledError, TaskTimeout]


@virtual
async def test_a_forgotten_await_is_no_success():
    async def forgets(ctx, call_next):
        return call_next(ctx)

    assert "add an `await`" in (await run_one(boom, forgets)).reason


@pytest.mark.parametrize(("seconds", "jitter"), [(0, 90), (10, 60)])
def test_jitter_drops_no_run_under_a_store(seconds, jitter):
    task = Task(sleeper(seconds), "* * * * *", middleware=[with_jitter(jitter)])
    runs = simulate(CronHandler({"a": task}), START, at(minutes=300))
    assert [run.status for run in runs] == ["succeeded"] * 300
