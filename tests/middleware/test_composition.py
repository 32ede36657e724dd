"""Middleware composes in any order, and the built-in kinds have no privileges."""

import asyncio
from itertools import permutations

import pytest

from cronroute import (
    CronHandler,
    RunIncomplete,
    Task,
    TaskTimeout,
    ValidationError,
    acquire_lock,
    with_error_reporting,
    with_jitter,
    with_lock,
    with_retry,
    with_timeout,
)
from cronroute.stores import MemoryStore
from tests.support import HOURLY, cancel, elapsed, noop, report_of, run_one, sleeper, tick, virtual


@pytest.fixture(autouse=True)
def longest_jitter(monkeypatch):
    monkeypatch.setattr("random.uniform", lambda low, high: high)


@pytest.mark.parametrize(("takes", "status", "ends"), [(29, "succeeded", 329), (99, "failed", 330)])
@pytest.mark.parametrize("store", [None, MemoryStore])
@virtual
async def test_a_tasks_jitter_counts_against_no_timeout_of_the_handler(store, takes, status, ends):
    task = Task(sleeper(takes), HOURLY, middleware=[with_jitter("5m")])
    handler = CronHandler({"a": task}, middleware=[with_timeout("30s")], store=store and store())
    assert (await report_of(handler(tick())))["a"].status == status
    assert elapsed() == ends


@pytest.mark.parametrize(
    "order", list(permutations(["timeout", "retry", "jitter", "lock"])), ids="-".join
)
@virtual
async def test_in_any_order_waiting_is_no_timeout_and_a_retry_runs(order):
    store, calls = MemoryStore(), []
    kinds = {
        "timeout": with_timeout(10),
        "retry": with_retry(1),
        "jitter": with_jitter(15),
        "lock": with_lock(store, key="db", wait=60),
    }

    async def fails_once(ctx):
        calls.append(ctx.lease.key)
        await asyncio.sleep(2)
        assert ctx.attempt == 2

    async with acquire_lock(store, "db"):
        call = asyncio.create_task(run_one(fails_once, *map(kinds.get, order), store=store))
        await asyncio.sleep(30)
    assert ((await call).status, calls) == ("succeeded", ["db", "db"])


@pytest.mark.parametrize("hour", ["1h", "60m", 3600, 3600.0])
@virtual
async def test_a_dependents_catch_up_means_the_same_however_it_is_written(hour):
    tasks = {"a": Task(noop, "0 11 * * *", catch_up="6h")}
    tasks["b"] = Task(noop, after="a", catch_up=hour)
    handler = CronHandler(tasks, store=MemoryStore())
    await handler(tick())
    await asyncio.sleep(3 * 3600)
    assert list(await handler(tick(hours=3))) == ["a"]


@pytest.mark.parametrize("minute", ["1m", "60s", 60, 60.0])
@virtual
async def test_max_delay_means_the_same_however_it_is_written(minute):
    await run_one(sleeper(9), with_retry(1, delay="5m", max_delay=minute), with_timeout(1))
    assert elapsed() == 62


@pytest.mark.parametrize(
    "kind", [SystemExit, KeyboardInterrupt, asyncio.CancelledError, (OSError, SystemExit)]
)
def test_a_retry_on_what_is_never_retried_is_refused(kind):
    with pytest.raises(ValidationError, match="would never retry"):
        with_retry(on=kind)


@pytest.mark.parametrize("huge", [1e308, 10**400, float("inf"), "9" * 400 + "d"], ids=lambda _: "")
@pytest.mark.parametrize(
    "make",
    [
        lambda huge: with_lock(MemoryStore(), ttl=huge),
        lambda huge: with_lock(MemoryStore(), wait=huge),
        lambda huge: with_retry(delay=huge),
        lambda huge: Task(noop, HOURLY, catch_up=huge),
        with_timeout,
        with_jitter,
    ],
)
def test_an_absurd_duration_is_refused(make, huge):
    with pytest.raises(ValidationError):
        make(huge)


# A user's own versions, written with public names alone.


def own_timeout(seconds):
    async def timeout(ctx, call_next):
        with ctx.time_limit(seconds):
            return await call_next(ctx)

    return timeout


def own_retry(retries):
    async def retry(ctx, call_next):
        while True:
            try:
                return await call_next(ctx)
            except Exception:
                if ctx.attempt > retries or not ctx.may_retry:
                    raise
                await asyncio.sleep(1)
                if not ctx.next_attempt():
                    raise

    return retry


class OwnReporting:
    def __init__(self, reporter):
        self.on_failure = reporter

    async def __call__(self, ctx, call_next):
        return await call_next(ctx)


BUILT_IN = with_timeout, lambda retries: with_retry(retries, backoff="fixed"), with_error_reporting
KITS = pytest.mark.parametrize(
    ("timeout", "retry", "reporting"),
    [BUILT_IN, (own_timeout, own_retry, OwnReporting)],
    ids=["built-in", "own"],
)


async def swallows():
    try:
        await asyncio.sleep(99)
    except asyncio.CancelledError:
        return "as if nothing had happened"


async def gives_up(ctx):
    ctx.no_retry()
    raise KeyError


@KITS
@pytest.mark.parametrize(
    ("fn", "error", "attempts"),
    [
        (sleeper(99), TaskTimeout, 3),
        (swallows, TaskTimeout, 3),
        (lambda ctx: ctx.cancelled.wait(99), TaskTimeout, 3),
        (gives_up, KeyError, 1),
    ],
)
@virtual
async def test_a_users_own_policies_act_as_the_built_in_ones(
    fn, error, attempts, timeout, retry, reporting
):
    heard = []

    async def reporter(error, ctx):
        heard.append(type(error))

    run = await run_one(fn, reporting(reporter), retry(2), timeout(5), with_jitter(10))
    assert (type(run.error), run.attempts, heard) == (error, attempts, [error])


@KITS
@virtual
async def test_a_users_own_policies_know_of_a_stop_from_outside(timeout, retry, reporting):
    heard = []

    async def reporter(error, ctx):
        heard.append((type(error), ctx.attempt))

    await run_one(sleeper(99), timeout(5), reporting(reporter), retry(2))
    call = asyncio.create_task(run_one(sleeper(99), reporting(reporter), retry(2)))
    await asyncio.sleep(1)
    await cancel(call)
    assert heard == [(TaskTimeout, 1), (RunIncomplete, 1)]
