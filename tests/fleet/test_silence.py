"""Every instant that falls due is run, is skipped on purpose, or is announced."""

import asyncio
import json
import logging
import math
import os
import socket
import time
import traceback
from contextlib import contextmanager
from datetime import datetime
from itertools import pairwise
from uuid import UUID

import pytest

from cronroute import (
    CronHandler,
    Event,
    RunStuck,
    Task,
    Tick,
    ValidationError,
    acquire_lock,
    with_error_reporting,
    with_jitter,
    with_lock,
    with_retry,
    with_scope,
    with_timeout,
)
from cronroute.stores import MemoryStore
from tests.support import (
    HOURLY,
    MINUTELY,
    Fleet,
    Meter,
    at,
    boom,
    elapsed,
    leftovers,
    noop,
    offset_of,
    own_link,
    real,
    report_of,
    rows_of,
    serving,
    statuses,
    tick,
    until,
    virtual,
)

OK = "succeeded"
AT_10_01 = "1 * * * *"
FOREVER = 10**7
in_code_or_stored = pytest.mark.parametrize("id", [None, "x"], ids=["in code", "stored"])


async def fleet_with(schedule, id=None, **options):
    """A fleet whose task "a" has this schedule, in code or stored, and a handler to steer it."""
    fleet = Fleet()
    fleet.add("a", None if id else schedule, **options)
    admin = fleet.replica().handler
    if id:
        await admin.schedules.put("a", id, schedule)
    return fleet, admin


async def kinds(handler):
    return [(each.task, each.kind) for each in (await handler.health()).problems]


def stuck_at(fleet):
    return [when / 60 for _, error, when in fleet.heard if isinstance(error, RunStuck)]


def one_offs(count, **offset):
    return [{"id": n, "schedule": at(**offset)} for n in range(count)]


# Stuck


@in_code_or_stored
@pytest.mark.parametrize("sync", [False, True])
@virtual
async def test_a_run_that_hangs_is_stuck_until_it_ends_and_is_reported_once(sync, id, caplog):
    fleet, admin = await fleet_with(MINUTELY, id, takes=2430, sync=sync)
    fleet.serve(), fleet.serve()
    await until(minutes=15.9)
    assert await kinds(admin) == []
    await until(minutes=41)
    assert await kinds(admin) == [("a", "stuck")]
    assert stuck_at(fleet) == [pytest.approx(16, abs=0.2)]
    assert caplog.text.count("is stuck") == 1
    if id:
        assert [each.id for each in await admin.schedules.list("a", failing=True)] == [id]
    await until(minutes=41.9)
    assert await kinds(admin) == []


@pytest.mark.parametrize(
    ("schedule", "options", "minutes"),
    [
        (AT_10_01, {}, 60),
        ("1 10,12 * * *", {}, 120),
        (MINUTELY, {"middleware": [with_timeout("40m")], "sync": True}, 40),
        (AT_10_01, {"stuck_after": "30s"}, 0.5),
        (MINUTELY, {"stuck_after": math.inf}, None),
    ],
)
@virtual
async def test_when_a_run_is_stuck(schedule, options, minutes):
    fleet, _ = await fleet_with(schedule, takes=(minutes or 60) * 60 + 200, **options)
    fleet.serve()
    await until(minutes=(minutes or 60) + 5)
    assert stuck_at(fleet) == ([pytest.approx(1 + minutes, abs=0.2)] if minutes else [])


@pytest.mark.parametrize("bad", [0, -1, "soon", math.nan, True])
def test_a_bad_stuck_after_is_refused(bad):
    with pytest.raises(ValidationError, match="stuck_after"):
        Task(noop, HOURLY, stuck_after=bad)


@in_code_or_stored
@pytest.mark.parametrize(("key", "wait"), [("a", 0), ("db", 0), ("db", "3h")])
@virtual
async def test_a_series_that_a_held_key_keeps_from_running_is_stuck(key, wait, id):
    lock = with_lock(own_link, key=key, wait=wait)
    fleet, admin = await fleet_with("*/5 * * * *", id, middleware=[lock])
    fleet.serve()
    async with acquire_lock(fleet.store, key):
        await until(minutes=19)
        assert await kinds(admin) == []
        await until(minutes=31)
        assert set(await kinds(admin)) == {("a", "stuck")}
    await until(minutes=36)
    assert (stuck_at(fleet), await kinds(admin)) == ([pytest.approx(20, abs=0.3)], [])


@virtual
async def test_an_event_that_hangs_is_stuck_though_later_ones_succeed():
    replica = Fleet().replica()

    @replica.handler.on("shop", stuck_after="1m")
    async def ship(ctx):
        await asyncio.sleep(ctx.trigger.payload)

    replica.send(Event("shop", "paid", FOREVER))
    await until(minutes=2)
    await replica.send(Event("shop", "paid", 0))
    assert await kinds(replica.handler) == [("ship", "stuck")]


@real
async def test_a_task_that_blocks_its_event_loop_is_still_reported(monkeypatch):
    monkeypatch.setattr("cronroute.fleet.ledger.BLOCKED_LOOP", 0.05)
    heard, store = [], MemoryStore()

    async def blocks():
        give_up = time.monotonic() + 20
        while not heard and time.monotonic() < give_up:
            time.sleep(0.01)
        return list(heard)

    middleware = [with_error_reporting(lambda error, ctx: heard.append(type(error)))]
    task = Task(blocks, stuck_after=0.1, middleware=[*middleware, with_lock(store, ttl=2)])
    assert (await CronHandler({"a": task}, store=store).fire("a"))["a"].result == [RunStuck]


@virtual
async def test_background_work_that_hangs_is_stuck_and_can_be_cancelled():
    async def starts_work(ctx):
        ctx.wait_until(asyncio.sleep(FOREVER))

    fleet = Fleet()
    fleet.tasks["a"] = Task(starts_work, AT_10_01, stuck_after="10m")
    handler = fleet.serve().handler
    await until(minutes=12)
    assert (await kinds(handler), len(stuck_at(fleet))) == ([("a", "stuck")], 1)
    await handler.cancel("a")
    await asyncio.sleep(15)
    assert await fleet.past() == [(1, "cancelled")]


@virtual
async def test_a_stored_run_that_died_with_the_last_replica_is_failing():
    fleet, admin = await fleet_with(at(seconds=5), "x", takes=FOREVER)
    replica = fleet.serve()
    await until(seconds=10)
    await replica.kill()
    await until(minutes=1)
    assert [each.id for each in await admin.schedules.list("a", failing=True)] == ["x"]
    assert await kinds(admin) == [("a", "failing")]


# Cancel

WAITS = {
    "running": {"takes": FOREVER},
    "in jitter": {"middleware": [with_jitter("50m")]},
    "waiting for a key": {"middleware": [with_lock(own_link, key="held", wait="1h", ttl=600)]},
    "between attempts": {"fails": True, "middleware": [with_retry(delay="20m", jitter=False)]},
}


@in_code_or_stored
@pytest.mark.parametrize("then", [None, "stop", "kill", "it was handed over"])
@pytest.mark.parametrize("doing", WAITS)
@virtual
async def test_cancel_ends_a_run_for_good_on_any_replica(doing, then, id, monkeypatch):
    if then == "it was handed over" and doing == "running":
        then = None
    monkeypatch.setattr("random.uniform", lambda low, high: high)
    fleet, _ = await fleet_with(AT_10_01, id, idempotent=True, **WAITS[doing])
    fleet.add("then", after="a", idempotent=True)
    first, admin = fleet.serve(grace=0), fleet.replica().handler
    async with acquire_lock(fleet.store, "held"):
        await until(minutes=2)
        if then == "it was handed over":
            await first.stop()
        calls = len(fleet.calls)
        assert [run.task for run in await admin.cancel("a", schedule_id=id)] == ["a"]
        if then in ("stop", "kill"):
            await getattr(first, then)()
        await asyncio.sleep(15 if then != "kill" else 601)
        assert [run.status for run in await admin.history("a", schedule_id=id)] == ["cancelled"]
        fleet.serve()
        await asyncio.sleep(60)
    await asyncio.sleep(60)
    assert len(fleet.calls) == calls
    assert [each for each in fleet.news if each[0] == "a"] == [("a", 1, "cancelled", 1)]
    assert not rows_of(fleet.store, "in-flight/")


@virtual
async def test_cancelling_what_is_not_running_changes_nothing():
    fleet, admin = await fleet_with(HOURLY)
    await fleet.replica().send()
    before = rows_of(fleet.store)
    assert await admin.cancel("a") == []
    for name, id in (("typo", None), ("a", "x")):
        with pytest.raises(ValidationError, match=r"no (task|stored schedule)"):
            await admin.cancel(name, schedule_id=id)
    assert rows_of(fleet.store) == before


# One-offs


@pytest.mark.parametrize("whole_task", [True, False])
@pytest.mark.parametrize(("pause_at", "seconds"), [(6, 0), (3, 5), (3, 7200)])
@virtual
async def test_one_offs_wait_for_a_pause_to_end(pause_at, seconds, whole_task):
    fleet = Fleet(concurrency=4)
    fleet.add("a", takes=0.05)
    admin = fleet.replica().handler
    await admin.schedules.put_many("a", one_offs(100, seconds=5))
    fleet.serve()
    await until(seconds=pause_at)
    await admin.pause("a", schedule_id=None if whole_task else 99)
    await asyncio.sleep(seconds)
    assert (await admin.schedules.get("a", 99)).waiting == "it is paused"
    assert await kinds(admin) == []
    await admin.resume("a", schedule_id=None if whole_task else 99)
    await asyncio.sleep(10)
    assert (len(fleet.calls), fleet.heard) == (100, [])


@in_code_or_stored
@pytest.mark.parametrize(("catch_up", "runs"), [(None, [1]), ("1h", [])])
@virtual
async def test_only_a_catch_up_of_its_own_limits_a_one_off(catch_up, runs, id):
    fleet, _ = await fleet_with("@at 2027-01-04T10:01", id, catch_up=catch_up)
    fleet.add("then", after="a")
    await fleet.replica().send()
    await until(hours=2)
    await fleet.replica().send()
    assert fleet.ran("a") == fleet.ran("then") == runs
    assert [status for _, _, status, _ in fleet.news] == ([] if runs else ["missed"] * 2)


@pytest.mark.parametrize("where", ["its store", "another store", "its follower"])
@pytest.mark.parametrize("mode", ["serve", "tick"])
@virtual
async def test_one_offs_that_share_a_key_all_run_in_turn(mode, where):
    lock = with_lock(MemoryStore() if where == "another store" else own_link, key="smtp")
    fleet = Fleet()
    if where == "its follower":
        fleet.add("first")
    fleet.add("a", takes=2, middleware=[lock], after=list(fleet.tasks))
    await fleet.replica().handler.schedules.put_many(next(iter(fleet.tasks)), one_offs(5))
    if mode == "serve":
        fleet.serve(), fleet.serve()
        await asyncio.sleep(15)
    else:
        await fleet.replica().send()
    began = [call.began for call in fleet.calls if call.task == "a"]
    assert (len(began), fleet.heard) == (5, [])
    assert min(round(later - earlier, 3) for earlier, later in pairwise(began)) >= 2


@virtual
async def test_a_tick_does_not_wait_for_a_blocked_one_off_which_is_not_overdue():
    fleet, admin = await fleet_with(at(), "x", middleware=[with_lock(own_link, key="smtp")])
    async with acquire_lock(fleet.store, "smtp"):
        await fleet.replica().send()
        assert elapsed() < 1
        await until(minutes=10)
        assert "'smtp' is held" in (await admin.schedules.get("a", "x")).waiting
        assert await kinds(admin) == []
    await until(minutes=20)
    assert await kinds(admin) == [("a", "overdue")]  # the key is free, and nothing serves
    await fleet.replica().send()
    assert fleet.ran("a") == [0]


@virtual
async def test_an_idempotent_one_off_is_repeated_however_late_it_is():
    fleet, _ = await fleet_with(at(minutes=1), "x", takes=20, idempotent=True)
    await until(hours=2)
    first = fleet.serve(grace=0)
    await asyncio.sleep(10)
    await first.stop()
    await fleet.replica().send()
    assert fleet.ran("a") == [1, 1]


@virtual
async def test_a_one_offs_paused_follower_is_recorded_as_skipped():
    fleet, _ = await fleet_with(at(), "x")
    fleet.add("then", after="a")
    replica = fleet.replica()
    await replica.handler.pause("then")
    await replica.send()
    assert [r.status for r in await replica.handler.history("then", schedule_id="x")] == ["skipped"]


@virtual
async def test_a_task_that_puts_its_own_id_runs_again_when_it_has_ended():
    handler, began = CronHandler(store=MemoryStore()), []

    @handler.task()
    async def poll(ctx):
        began.append(elapsed())
        if len(began) < 3:
            await handler.schedules.put(poll, ctx.schedule_id, at(seconds=elapsed() + 2))
        await asyncio.sleep(4)

    await handler.schedules.put(poll, "x", at(seconds=1))
    async with serving(handler):
        await asyncio.sleep(20)
    assert began == pytest.approx([1, 5, 9], abs=2)


@pytest.mark.parametrize("behind", ["a pause", "a held key"])
def test_blocked_one_offs_cost_the_same_however_many_they_are(behind):
    costs = []

    @virtual
    async def idle_with(count):
        meter, ran = Meter(), []
        tasks = {"a": Task(noop, middleware=[with_lock(meter, key="k")]), "b": Task(ran.append)}
        handler = CronHandler(tasks, store=meter)
        await handler.schedules.put_many("a", one_offs(count))
        await handler.schedules.put("b", "x", at(seconds=100))
        if behind == "a pause":
            await handler.pause("a")
        async with acquire_lock(meter.store, "k"), serving(handler):
            await asyncio.sleep(30.5)
            meter.rows = 0
            await asyncio.sleep(70)
            costs.append((meter.rows, len(ran)))

    idle_with(10), idle_with(1000)
    assert costs[0] == costs[1] == (costs[0][0], 1)


# Pauses, changes and stored schedules


@in_code_or_stored
@virtual
async def test_a_long_pause_leaves_one_record_and_a_second_pause_keeps_the_reason(id):
    fleet, admin = await fleet_with("0 12 * * *", id)
    for day in range(25):
        await until(days=day, hours=2)
        await fleet.replica().send()
        if day == 2:
            await admin.pause("a", "unpaid", schedule_id=id)
            await admin.pause("a", schedule_id=id)
    runs = await admin.history("a", schedule_id=id)
    assert [run.status for run in runs] == ["skipped", OK, OK, OK]
    assert (runs[0].reason, fleet.heard) == ("it is paused: unpaid", [])


@in_code_or_stored
@virtual
async def test_an_instant_from_before_a_pause_runs_after_it(id):
    fleet, admin = await fleet_with(AT_10_01, id)
    await fleet.replica().send()
    await until(minutes=2)
    await admin.pause("a", schedule_id=id)
    fleet.serve()
    await until(minutes=5)
    assert fleet.calls == []
    await admin.resume("a", schedule_id=id)
    await until(minutes=6)
    assert (fleet.ran("a"), fleet.heard) == ([1], [])


@in_code_or_stored
@pytest.mark.parametrize(("new", "ran"), [("2 * * * *; 3 * * * *", [2]), ("3 * * * *", [])])
@virtual
async def test_a_change_of_schedule_drops_only_what_the_new_one_lacks(new, ran, id):
    fleet, admin = await fleet_with("2 * * * *", id)
    await fleet.replica().send()
    await until(minutes=4)
    await admin.schedules.put("a", id, new) if id else fleet.add("a", new)
    fleet.serve()
    await until(minutes=5)
    assert (fleet.ran("a"), fleet.heard) == (ran, [])


@pytest.mark.parametrize(
    ("last", "ran"), [("20 * * * *", []), ("5,20 * * * *", [5]), ("5,20,31 * * * *", [5, 31])]
)
@virtual
async def test_after_two_edits_only_instants_that_were_due_in_their_time_run(last, ran):
    fleet, admin = await fleet_with("5 * * * *", "id", coalesce=False)
    await until(minutes=30)
    await admin.schedules.put("a", "id", "* * * * *")
    await until(minutes=32, seconds=20)
    await admin.schedules.put("a", "id", last)
    fleet.serve()
    await until(minutes=35)
    assert (fleet.ran("a"), fleet.heard) == (ran, [])


@pytest.mark.parametrize("deploy", ["renames it", "makes it a follower"])
@virtual
async def test_stored_schedules_that_no_replica_takes_are_overdue_and_logged(deploy, caplog):
    fleet, _ = await fleet_with(MINUTELY, "x")
    fleet.tasks.clear()
    fleet.add("b")
    if deploy == "makes it a follower":
        fleet.add("a", after="b")
    handler = fleet.serve().handler
    await until(minutes=10)
    assert await kinds(handler) == [("a", "overdue")]
    assert caplog.text.count("the stored schedules of 'a' are overdue") == 1
    assert await handler.schedules.tasks() == ["a"]
    assert await handler.schedules.list("a") == [await handler.schedules.get("a", "x")]
    assert await handler.schedules.delete("a", "x")
    assert await kinds(handler) == []


@virtual
async def test_a_tick_with_a_cron_runs_the_stored_schedules_that_are_due():
    fleet, _ = await fleet_with("*/10 * * * *", "x")
    fleet.add("hourly", HOURLY)
    await until(minutes=60.1)
    await fleet.replica().send(Tick(cron=HOURLY))
    assert fleet.ran("a") == [60]


@virtual
async def test_only_the_instants_from_starts_up_to_ends_run():
    fleet, admin = await fleet_with(HOURLY, "x")
    bounds = {"starts": datetime(2027, 1, 4, 19, 3), "ends": at(minutes=6)}
    await admin.schedules.put("a", "x", MINUTELY, timezone="Asia/Tokyo", **bounds)
    found = await admin.schedules.get("a", "x")
    assert (found.starts, found.ends, found.next_run) == (
        at(minutes=3),
        at(minutes=6),
        found.starts,
    )
    fleet.serve()
    await until(minutes=9.5)
    assert (await admin.schedules.get("a", "x")).next_run is None
    await admin.schedules.put("a", "x", MINUTELY, timezone="Asia/Tokyo", ends=at(minutes=11))
    await until(minutes=15)
    assert (fleet.ran("a"), fleet.heard, await kinds(admin)) == ([3, 4, 5, 10], [], [])


@virtual
async def test_extending_ends_after_it_has_passed_keeps_what_was_due_and_back_fills_nothing():
    fleet, admin = await fleet_with(HOURLY, "x", coalesce=False)
    await admin.schedules.put("a", "x", "*/5 * * * *", ends=at(minutes=6))
    await until(minutes=12)
    await admin.schedules.put("a", "x", "*/5 * * * *", ends=at(hours=5))
    await until(minutes=15)
    await fleet.replica().send()
    assert (fleet.ran("a"), fleet.heard) == ([5, 15], [])


@pytest.mark.parametrize(
    ("id", "options", "message"),
    [
        ("x", {"starts": at(days=2), "ends": at(days=1)}, "must be after `starts`"),
        ("x", {"ends": at(days=-1)}, "no run left"),
        ("x", {"starts": "tomorrow"}, "`starts` is a datetime"),
        pytest.param(10**5000, {}, "1000 characters", id="a huge id"),
    ],
)
@virtual
async def test_a_put_that_cannot_work_changes_nothing(id, options, message):
    fleet, admin = await fleet_with(HOURLY)
    with pytest.raises(ValidationError, match=message):
        await admin.schedules.put_many("a", [{"id": id, "schedule": HOURLY, **options}])
    assert not fleet.store._rows


@virtual
async def test_all_that_fail_can_be_listed():
    handler = CronHandler(store=MemoryStore())
    handler.task(name="a")(lambda ctx: 1 / (int(ctx.schedule_id) % 2))
    await handler.schedules.put_many("a", one_offs(100))
    await report_of(handler(tick()))
    assert len((await handler.health()).problems) == 20
    first = await handler.schedules.list("a", failing=True, limit=30)
    rest = await handler.schedules.list("a", failing=True, after=first[-1].id)
    assert sorted(int(each.id) for each in first + rest) == list(range(0, 100, 2))
    assert {problem.kind for each in rest for problem in each.problems} == {"failing"}


@virtual
async def test_one_whose_zone_is_unknown_here_can_be_listed_and_paused():
    fleet, admin = await fleet_with("CRON_TZ=Asia/Tokyo 0 9 * * *", "x")
    rows = fleet.store._rows
    rows["schedules:a/x"] = rows["schedules:a/x"].replace("Asia/Tokyo", "Mars/Olympus")
    await admin.pause("a", schedule_id="x")
    (found,) = await admin.schedules.list("a")
    assert (found.paused, found.next_run) == (True, None)
    assert "Mars/Olympus" in found.problems[0].detail
    with pytest.raises(ValidationError, match=r"'x'.*Mars/Olympus"):
        await admin.schedules.get("a", "x")


@virtual
async def test_one_stored_schedule_can_be_fired_by_its_function_and_uuid():
    handler, id = CronHandler(store=MemoryStore()), UUID(int=7)

    @handler.task()
    async def send(ctx):
        return ctx.schedule_id, ctx.trigger.payload, ctx.local_time.hour

    handler.task(name="then", after=send)(lambda ctx: ctx.results[send])
    await handler.schedules.put(send, id, HOURLY, timezone="Asia/Tokyo", payload="own")
    for given, payload in ((None, "own"), ("given", "given")):
        report = await handler.fire(send, given, schedule_id=id)
        assert report["then"].result == (str(id), payload, 19)
    assert [run.source for run in await handler.history(send, schedule_id=id)] == ["manual"] * 2
    await handler.schedules.delete(send, id)
    await asyncio.sleep(120)
    assert not [key for key in rows_of(handler.store) if str(id) in key]


@in_code_or_stored
@virtual
async def test_a_naive_time_for_a_rerun_or_a_backfill_is_in_the_tasks_zone(id):
    _, admin = await fleet_with("CRON_TZ=Europe/Berlin 0 * * * *", id)
    admin.replace("a", Task(noop, None if id else HOURLY, timezone=None if id else "Europe/Berlin"))
    report = await admin.rerun("a", datetime(2026, 6, 1, 9), schedule_id=id)
    assert report["a"].scheduled_at.hour == 7
    if id is None:
        planned = await admin.plan_backfill("a", datetime(2026, 6, 2), datetime(2026, 6, 2, 1))
        assert [f"{each:%d %H}" for each in planned] == ["01 22"]


@virtual
async def test_a_naive_time_at_a_clock_change():
    tasks = {"nightly": Task(noop, "30 2 * * *"), "hourly": Task(noop, "30 * * * *")}
    handler = CronHandler(tasks, timezone="Europe/Berlin", store=MemoryStore())
    skipped, repeated = datetime(2026, 3, 29, 2, 30), datetime(2026, 10, 25, 2, 30)
    (planned,) = await handler.plan_backfill("nightly", skipped, datetime(2026, 3, 30))
    assert (await handler.rerun("nightly", skipped))["nightly"].scheduled_at == planned
    assert (await handler.rerun("nightly", repeated)).ok
    with pytest.raises(ValidationError, match=r"02:30:00\+02:00 or .*02:30:00\+01:00"):
        await handler.rerun("hourly", repeated)


@virtual
async def test_a_control_with_no_env_uses_the_one_that_is_served_with():
    handler = CronHandler({"a": Task(lambda ctx: ctx.env, HOURLY)}, store=MemoryStore())
    async with handler.serving("served"):
        assert (await handler.fire("a"))["a"].result == "served"
        assert (await handler.rerun("a", at()))["a"].result == "served"
    assert (await handler.fire("a"))["a"].result is None


# ctx.skip, on_end, and what is logged


def holiday(ctx):
    ctx.skip("a holiday")


@pytest.mark.parametrize("isolate", [False, True])
@real
async def test_skip_is_neither_retried_nor_reported_and_counts_as_done(isolate):
    heard = []
    middleware = [with_error_reporting(lambda error, ctx: heard.append(error)), with_retry()]
    handler = CronHandler(store=MemoryStore(), middleware=middleware)
    handler.task("0 0 * * *", isolate=isolate)(holiday)
    handler.task(after=holiday)(noop)
    handler.task(name="clean", after=holiday, run_if="ended")(lambda ctx: ctx.last_success)
    days = datetime(2026, 1, 1), datetime(2026, 1, 2)
    runs = {run.task: run for run in await handler.backfill(holiday, *days)}
    assert statuses(runs) == {"holiday": "skipped", "noop": "skipped", "clean": OK}
    assert (runs["holiday"].reason, runs["holiday"].attempts, heard) == ("a holiday", 1, [])
    assert await handler.plan_backfill(holiday, *days) == []


@virtual
async def test_skip_rolls_a_scope_back_and_acknowledges_an_event():
    handler, endings = CronHandler(store=MemoryStore()), []

    @contextmanager
    def transaction():
        try:
            yield
        except BaseException:
            endings.append("rollback")
            raise

    handler.on("shop", middleware=[with_scope(transaction)])(holiday)
    for _ in range(2):
        report = await handler(Event("shop", "paid", id=1))
        assert (statuses(report), report.deferred) == ({"holiday": "skipped"}, False)
    assert endings == ["rollback"]


@virtual
async def test_a_skip_from_a_task_group_is_a_skip_and_shows_that_the_task_works():
    async def check(ctx):
        ctx.skip("nothing new")

    async def poll(ctx):
        assert ctx.scheduled_at != at()
        async with asyncio.TaskGroup() as group:
            group.create_task(check(ctx))

    handler = CronHandler({"a": Task(poll, MINUTELY)}, store=MemoryStore())
    await report_of(handler(tick()))
    await until(minutes=1)
    assert statuses(await handler(tick(minutes=1))) == {"a": "skipped"}
    assert await kinds(handler) == []


@virtual
async def test_on_end_hears_of_each_record_once_across_the_fleet():
    ended = []

    class Counting:
        async def __call__(self, ctx, call_next):
            return await call_next(ctx)

        async def on_end(self, run):
            ended.append((run.task, offset_of(run.scheduled_at), run.status))

    fleet = Fleet(middleware=[Counting()])
    fleet.add("slow", MINUTELY, takes=70)
    fleet.add("bad", MINUTELY, fails=True)
    fleet.add("then", after="bad")
    replicas = [fleet.serve(grace=0) for _ in range(3)]
    await until(minutes=2.5)
    await replicas[0].handler.pause("bad")
    await until(minutes=5.5)
    await replicas[0].handler.resume("bad")
    for replica in replicas:
        await replica.kill()
    ended[:] = [each for each in ended if each[2] != "cancelled"]  # a killed process tells nobody
    await until(minutes=9.5)
    fleet.serve(grace=0), fleet.serve(grace=0)
    await until(minutes=10.2)
    await fleet.stop()
    runs = await fleet.replica().handler.history()
    recorded = [(run.task, offset_of(run.scheduled_at), run.status) for run in runs]
    assert sorted(ended) == sorted(recorded)
    assert {status for *_, status in ended} == {
        OK,
        "failed",
        "skipped",
        "lost",
        "missed",
        "cancelled",
    }
    assert leftovers(fleet.store) == {}


@virtual
async def test_the_log_and_the_record_say_who_ran_what(caplog):
    caplog.set_level(logging.INFO)

    async def work(ctx):
        ctx.log.info("working")
        await boom()

    store = MemoryStore()
    handlers = [CronHandler({"a": Task(work), "b": Task(noop, HOURLY)}, store=store) for _ in "abc"]
    await handlers[0].schedules.put("a", "x", at())
    await asyncio.gather(*(report_of(handler(tick())) for handler in handlers))
    assert "skipped" not in caplog.text
    assert [each.schedule_id for each in caplog.records if "working" in each.message] == ["x"]
    (trace,) = [each.exc_info[2] for each in caplog.records if each.exc_info]
    assert [frame.name for frame in traceback.extract_tb(trace)] == ["work", "boom"]
    (run,) = await handlers[1].history("a", schedule_id="x")
    shown = json.loads(json.dumps(run.to_dict()))
    assert shown["replica"] == f"{socket.gethostname()}:{os.getpid()}"
    assert (shown["status"], shown["scheduled_at"]) == ("failed", "2027-01-04T10:00:00+00:00")
