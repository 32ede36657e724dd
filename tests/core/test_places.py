"""Threads are bounded: a task runs only while it has a place."""

import asyncio
import threading

import pytest

from cronroute import (
    CronHandler,
    Event,
    NoFreePlace,
    Task,
    TaskTimeout,
    with_error_reporting,
    with_jitter,
    with_lock,
    with_retry,
    with_timeout,
)
from tests.support import HOURLY, Fleet, block, boom, own_link, tick, until, virtual


class Gauge:
    """A sync task that counts how many of it run at once."""

    def __init__(self, seconds):
        self.seconds = seconds
        self.now = self.most = self.calls = 0
        self._lock = threading.Lock()

    def __call__(self):
        with self._lock:
            self.now, self.calls = self.now + 1, self.calls + 1
            self.most = max(self.most, self.now)
        block(self.seconds)
        with self._lock:
            self.now -= 1


def many(count, fn, concurrency=None, has_store=False, **options):
    fleet = Fleet(concurrency=concurrency, has_store=has_store)
    fleet.tasks = {f"t{n}": Task(fn, HOURLY, **options) for n in range(count)}
    return fleet


@pytest.mark.parametrize("middleware", [[], [with_jitter(5)], [with_lock(own_link, wait=5)]])
@pytest.mark.parametrize("has_store", [False, True])
@virtual
async def test_at_most_32_sync_tasks_run_at_once_and_the_wait_is_no_timeout(has_store, middleware):
    gauge = Gauge(60)
    fleet = many(70, gauge, has_store=has_store, middleware=[with_timeout(100), *middleware])
    assert (await fleet.replica().send()).failures == []
    assert (gauge.most, gauge.calls) == (32, 70)


@virtual
async def test_concurrency_can_allow_more_threads():
    gauge = Gauge(600)
    assert (await many(50, gauge, concurrency=40).replica().send()).ok
    assert gauge.most == 40


@virtual
async def test_async_tasks_have_no_limit_and_do_not_wait_for_threads():
    fleet = many(40, Gauge(600))
    for n in range(100):
        fleet.add(f"u{n}", HOURLY, takes=600)
    await fleet.replica().send()
    assert max(call.began for call in fleet.calls) < 600
    assert len(fleet.calls) == 100


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize(("concurrency", "places"), [(2, 2), (None, 32)])
@virtual
async def test_a_thread_that_timed_out_keeps_its_place(concurrency, places, retries):
    gauge = Gauge(600)
    middleware = [with_retry(retries, delay=1), with_timeout(60)]
    report = await many(places + 5, gauge, concurrency, middleware=middleware).replica().send()
    await until(hours=1)
    assert (gauge.most, gauge.calls) == (places, places + 5)
    assert {type(run.error) for run in report.values()} == {TaskTimeout}


@pytest.mark.parametrize(("catch_up", "limit"), [(None, 3600), (0, 3600), ("5m", 300)])
@virtual
async def test_a_task_that_gets_no_place_fails_and_names_the_holders(catch_up, limit):
    fleet = Fleet(concurrency=2, has_store=False)
    fleet.add("hog", HOURLY, takes=9000)
    fleet.add("pig", HOURLY, takes=9000)
    fleet.add("starved", HOURLY, catch_up=catch_up, middleware=[with_retry()])
    report = await fleet.replica().send()
    ((task, error, when),) = fleet.heard
    assert (task, type(error), when) == ("starved", NoFreePlace, limit)
    assert "'hog'" in report["starved"].reason
    assert "'pig'" in report["starved"].reason
    assert report["starved"].started_at is None


@virtual
async def test_with_a_store_that_failure_is_recorded_once_across_replicas():
    fleet = Fleet(concurrency=1)
    for name in ("hog", "pig"):
        fleet.add(name, "1 * * * *", takes=400)
    fleet.add("starved", "2 * * * *", catch_up="2m")
    fleet.serve(), fleet.serve()
    await until(minutes=10)
    assert await fleet.past("starved") == [(2, "failed")]
    assert [type(error) for _, error, _ in fleet.heard] == [NoFreePlace]


@pytest.mark.parametrize("middleware", [[with_jitter(50)], [with_lock(own_link, key="k", wait=99)]])
@virtual
async def test_a_sync_task_that_only_waits_its_turn_holds_no_thread(middleware, monkeypatch):
    monkeypatch.setattr("random.uniform", lambda low, high: high)
    fleet = many(33, lambda: block(1), middleware=middleware)
    fleet.add("urgent", HOURLY, sync=True)
    assert (await fleet.replica().send()).ok
    assert fleet.calls[0].began < 1


@virtual
async def test_a_sync_reporter_takes_no_place():
    heard = []
    fleet = many(32, Gauge(600))
    reporter = with_error_reporting(lambda error, ctx: heard.append(threading.current_thread()))
    fleet.tasks["bad"] = Task(boom, HOURLY, middleware=[reporter])
    call = fleet.replica().send()
    await until(seconds=300)
    assert len(heard) == 1
    assert heard[0] is not threading.current_thread()
    await call


@pytest.mark.parametrize("concurrency", [None, 2])
@pytest.mark.parametrize("how", ["fire", "emit"])
@virtual
async def test_what_a_task_calls_cannot_be_starved_by_its_callers(how, concurrency):
    def outer(ctx):
        block(1)
        if how == "emit":
            return ctx.emit("app", "next", id=ctx.task)
        return ctx.env.handler.fire("inner", env=ctx.env)

    replica = many(33, outer, concurrency, catch_up="2m").replica()
    replica.handler.on("app", task="inner", catch_up="2m")(lambda: None)
    assert (await replica.send()).ok


def test_a_thread_can_call_its_own_handler_when_all_places_are_held():
    all_in = threading.Barrier(32, timeout=60)

    def outer(ctx):
        all_in.wait()
        assert ctx.env.run_sync(Event("app", "next"))["inner"].status == "succeeded"
        all_in.wait()

    handler = CronHandler({f"t{n}": Task(outer, HOURLY) for n in range(32)})
    handler.on("app", task="inner", catch_up=30)(lambda: None)
    assert handler.run_sync(tick(), handler).ok


@virtual
async def test_a_cancelled_queue_frees_every_place():
    fleet = Fleet(concurrency=2, has_store=False)
    for n in range(6):
        fleet.add(f"t{n}", HOURLY, takes=10)
    replica = fleet.replica()
    for steps in range(12):
        replica.send(tick())
        for _ in range(steps):
            await asyncio.sleep(0)
        await replica.stop()
    fleet.calls.clear()
    await replica.send(tick())
    assert [call.began for call in fleet.calls] == [0, 0, 10, 10, 20, 20]
