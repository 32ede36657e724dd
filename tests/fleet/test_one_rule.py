"""A task in code and a stored schedule follow the same rules."""

import asyncio
import json
import logging
import os
from importlib.resources import files
from random import Random

import pytest

from cronroute import CronHandler, RunIncomplete, Task, with_lock
from cronroute.stores import MemoryStore
from tests.support import (
    HOURLY,
    MINUTELY,
    Fleet,
    at,
    boom,
    noop,
    offset_of,
    own_link,
    python,
    report_of,
    rows_of,
    script,
    tick,
    until,
    virtual,
)

OK = "succeeded"
SEEDS = range(int(os.environ.get("CRONROUTE_SEEDS", "18")))  # raise it for a longer search
EXPRESSIONS = "*/5 * * * *", "*/10 * * * *", "*/15 * * * *"


class Twin:
    """One schedule with a follower, in code or stored, through a seeded history."""

    def __init__(self, seed, id):
        self.id = id  # of the stored schedule
        self.chance = chance = Random(seed)
        self.is_ticked = seed % 3 == 2
        self.options = {
            "coalesce": chance.random() < 0.6,
            "catch_up": chance.choice([0, "12m", None]),
            "idempotent": chance.random() < 0.3,
            "takes": chance.choice([0, 20, 100, 400]),
        }
        if self.is_ticked and not self.options["coalesce"]:
            self.options["takes"] = 0  # after a slow run, a stored backlog waits for the next tick
        self.fleet = Fleet(keep=20)
        self.expression = EXPRESSIONS[0]
        self.replica = None

    async def deploy(self):
        fleet, idempotent = self.fleet, self.options["idempotent"]
        fleet.add("first", None if self.id else self.expression, **self.options)
        fleet.add("follower", after="first", idempotent=idempotent)
        self.admin = fleet.replica().handler
        await self.put()
        self.replica = fleet.replica() if self.is_ticked else fleet.serve(grace=1)
        if self.is_ticked:
            self.replica.send()

    async def put(self):
        if self.id:
            await self.admin.schedules.put("first", self.id, self.expression)

    async def send_ticks(self):
        for minute in range(1, 10_000):
            await until(minutes=minute)
            if self.replica:
                self.replica.send()

    async def live(self):
        chance, minute = self.chance, 1.6
        ticks = asyncio.create_task(self.send_ticks() if self.is_ticked else asyncio.sleep(0))
        await until(minutes=minute)
        await self.deploy()
        for _ in range(6):
            await until(minutes=(minute := minute + chance.choice([3, 5, 11, 21])))
            event = chance.choice(["stop", "kill", "edit", "pause", "pause in an outage"])
            if "pause" in event:
                await self.admin.pause("first", schedule_id=self.id)
            if event != "pause":
                replica, self.replica = self.replica, None
                await (replica.kill() if event == "kill" else replica.stop())
            minute += chance.choice([1, 4, 9, 23, 70, 200][: 4 if event == "pause" else 6])
            if event == "edit":
                # A tick stands for its minute, so a change in code counts from that minute's start.
                await until(minutes=minute - 0.7 * self.is_ticked)
                self.expression = chance.choice(EXPRESSIONS)
                await self.put()
            await until(minutes=minute)
            if "pause" in event:
                await self.admin.resume("first", schedule_id=self.id)
            if event != "pause":
                await self.deploy()
        await until(minutes=minute + 12)
        ticks.cancel()
        await self.replica.stop()

    async def story_of(self, task):
        history = await self.admin.history(task, schedule_id=self.id)
        alerts = [
            (offset_of(error.run.scheduled_at), str(error.run.status), error.count)
            for name, error, _ in self.fleet.heard
            if name == task and isinstance(error, RunIncomplete)
        ]
        records = [(offset_of(run.scheduled_at), str(run.status)) for run in history]
        return {"runs": self.fleet.ran(task), "records": records, "alerts": sorted(alerts)}


@pytest.mark.parametrize("seed", SEEDS)
@virtual
async def test_they_get_the_same_runs_records_and_alerts(seed, caplog):
    caplog.set_level(logging.CRITICAL)
    in_code, stored = Twin(seed, None), Twin(seed, "x")
    await asyncio.gather(in_code.live(), stored.live())
    for task in ("first", "follower"):
        assert await in_code.story_of(task) == await stored.story_of(task)
    assert in_code.fleet.ran("first")


@virtual
async def test_a_late_tick_does_not_run_an_instant_that_fell_in_a_pause():
    fleet = Fleet()
    fleet.add("a", MINUTELY)
    replica = fleet.replica()
    await replica.send()
    for minute, control in ((0.5, replica.handler.pause), (3.5, replica.handler.resume)):
        await until(minutes=minute)
        await control("a")
    await until(minutes=4)
    await replica.send()
    await replica.send(tick(minutes=2))
    assert fleet.ran("a") == [0, 4]


@virtual
async def test_a_pause_leaves_one_record_though_the_schedule_changes_in_it():
    fleet = Fleet()
    fleet.add("a", "*/5 * * * *")
    await (replica := fleet.replica()).send()
    await until(minutes=1)
    await replica.handler.pause("a")
    await until(minutes=5)
    await replica.send()
    await until(minutes=20)
    fleet.add("a", "*/10 * * * *")
    await fleet.replica().send()
    history = await replica.handler.history("a")
    assert [offset_of(run.scheduled_at) for run in history] == [5, 0]


@virtual
async def test_a_new_schedule_counts_from_its_first_deploy_though_a_backlog_outlasts_that():
    fleet = Fleet()
    deploys = (0.5, 1.5, "*/10 * * * *"), (31, 32, "*/5 * * * *"), (46, 61, "*/5 * * * *")
    for starts, stops, schedule in deploys:
        await until(minutes=starts)
        fleet.add("a", schedule, coalesce=False, takes=100)
        replica = fleet.serve(grace=0)
        await until(minutes=stops)
        await replica.stop()
    assert fleet.ran("a") == [10, 20, 30, 35, 40, 45, 50, 55, 60]


@virtual
async def test_a_ticks_own_instant_that_waited_for_a_backlog_makes_the_next_one_wait_too():
    fleet = Fleet()
    fleet.add("a", "*/5 * * * *", coalesce=False, takes=200)
    await fleet.replica().send()
    for minute in (15, 20, 25):
        await until(minutes=minute)
        fleet.replica().send()
    await until(minutes=40)
    assert fleet.ran("a") == [0, 5, 10, 15, 20, 25]


@virtual
async def test_a_ticked_stored_schedule_skips_an_overlap_just_after_it_is_resumed():
    fleet = Fleet()
    fleet.add("a", catch_up=0, takes=400)
    admin = fleet.replica().handler
    await admin.schedules.put("a", "x", "*/5 * * * *")
    await until(minutes=5)
    fleet.replica().send()
    for minute, control in ((6, admin.pause), (9.5, admin.resume)):
        await until(minutes=minute)
        await control("a", schedule_id="x")
    for minute in (10, 12):
        await until(minutes=minute)
        await fleet.replica().send()
    history = await admin.history("a", schedule_id="x")
    assert ([run.status for run in history], fleet.news) == (["skipped", OK], [])


@virtual
async def test_a_follower_of_a_paused_task_that_gets_its_own_schedule_is_an_ordinary_task():
    fleet = Fleet()
    fleet.add("extract", HOURLY)
    fleet.add("load", after="extract")
    await fleet.replica().handler.pause("extract")
    fleet.tasks.clear()
    fleet.add("load", "*/10 * * * *")
    await fleet.replica().send()
    await until(minutes=35)
    replica = fleet.replica()
    assert [each.kind for each in (await replica.handler.health()).problems] == ["overdue"]
    await replica.send()
    assert (fleet.ran("load"), fleet.news) == ([0, 30], [("load", 20, "missed", 2)])


@virtual
async def test_a_task_that_runs_though_one_dependency_is_paused_can_be_failing():
    tasks = {"a": Task(noop, HOURLY), "b": Task(noop, HOURLY)}
    tasks["clean"] = Task(boom, after=["a", "b"], run_if="ended")
    handler = CronHandler(tasks, store=MemoryStore())
    await handler.pause("a")
    await report_of(handler(tick()))
    assert [(p.task, p.kind) for p in (await handler.health()).problems] == [("clean", "failing")]


@virtual
async def test_a_follower_that_is_removed_fails_no_more_and_can_be_forgotten():
    handler = CronHandler({"a": Task(noop), "then": Task(boom, after="a")}, store=MemoryStore())
    await handler.schedules.put("a", "x", at())
    await report_of(handler(tick()))
    assert not (await handler.health()).ok
    handler.remove("then")
    assert (await handler.health()).ok
    await handler.forget("then")
    assert not [item for item in rows_of(handler.store).items() if "then" in str(item)]


@pytest.mark.parametrize("is_stored", [False, True])
@virtual
async def test_runs_that_wait_for_a_key_hold_no_place(is_stored):
    fleet = Fleet(concurrency=4, middleware=[with_lock(own_link, wait="1h")])
    fleet.add("hangs", None if is_stored else MINUTELY, takes=10**6)
    fleet.add("other", MINUTELY)
    replica = fleet.serve(grace=0)
    if is_stored:
        await replica.handler.schedules.put("hangs", "x", MINUTELY)
    await until(minutes=10.5)
    began = [call.began for call in fleet.calls if call.task == "other"]
    assert began == pytest.approx(list(range(60, 601, 60)), abs=0.1)


@pytest.mark.parametrize("waits_for", ["its claim", "its dependency's place"])
@virtual
async def test_a_sync_task_that_gets_no_thread_is_overdue(waits_for):
    fleet = Fleet()
    for n in range(32):
        fleet.add(f"hangs {n}", "1 * * * *", sync=True, takes=400)
    if waits_for == "its claim":
        fleet.add("starved", "2 * * * *", sync=True)
    else:
        fleet.add("first", "2 * * * *")
        fleet.add("starved", after="first", sync=True)
    handler = fleet.serve().handler
    await until(minutes=5)
    assert [(p.task, p.kind) for p in (await handler.health()).problems] == [("starved", "overdue")]
    await until(minutes=9)
    assert (fleet.ran("starved"), (await handler.health()).ok) == ([2], True)


@pytest.mark.parametrize("has_peer", [False, True])
@virtual
async def test_what_is_announced_as_lost_does_not_run_afterwards(has_peer):
    fleet = Fleet()
    fleet.add("a")
    replica = fleet.replica()
    items = [{"id": n, "schedule": at(seconds=5)} for n in range(100)]
    await replica.handler.schedules.put_many("a", items)
    replica.serve()
    await until(seconds=4.5)
    replica.link.down_after_write = True
    await until(seconds=6)
    if has_peer:
        fleet.serve()
    await until(seconds=45)
    replica.link.down = False
    await until(minutes=3)
    lost = sum(status == "lost" for _, _, status, _ in fleet.news)
    assert (lost, len(fleet.calls)) == ((100, 0) if has_peer else (0, 100))


@pytest.mark.parametrize("coalesce", [True, False])
@pytest.mark.parametrize("replicas", [1, 3])
@virtual
async def test_a_restored_dump_repeats_nothing_and_announces_nothing(replicas, coalesce, caplog):
    fleet = Fleet()
    fleet.add("code", "* * * * * *", coalesce=coalesce)
    fleet.add("stored", coalesce=coalesce)
    await fleet.replica().handler.schedules.put("stored", "x", "* * * * * *")
    for _ in range(replicas):
        fleet.serve()
    await until(seconds=10.5)
    dump = MemoryStore()
    dump._rows = dict(fleet.store._rows)
    dump._folders = {name: list(keys) for name, keys in fleet.store._folders.items()}
    await until(seconds=25.5)
    vars(fleet.store).update(vars(dump))
    await until(seconds=40.5)
    for task in fleet.tasks:
        assert [round(minute * 60) for minute in fleet.ran(task)] == list(range(1, 41))
    assert fleet.news == []
    assert "lost data" in caplog.text


@virtual
async def test_a_later_releases_members_are_kept():
    handler = CronHandler({"a": Task(noop, MINUTELY)}, store=(store := MemoryStore()))
    await handler(tick())
    later = {"from the future": [1, {"a": None}]}
    store._rows["key:a/state"] = json.dumps(json.loads(store._rows["key:a/state"]) | later)
    await handler(tick(minutes=1))
    await handler.pause("a")
    await handler.resume("a")
    assert json.loads(store._rows["key:a/state"]).items() >= later.items()


ZONE_APP = """
    import asyncio, json, pathlib, sys
    from datetime import UTC, datetime, timedelta
    from cronroute import CronHandler, Tick
    from cronroute.stores import Change, MemoryStore
    from cronroute.testing.virtual_time import run_virtual

    handler = CronHandler(timezone="America/Vancouver", store=MemoryStore())
    saved = pathlib.Path("rows.json")

    @handler.task()
    async def report(ctx):
        began = Tick().at + timedelta(seconds=1)
        print(ctx.schedule_id, f"{ctx.scheduled_at:%H:%M} {began:%H:%M}")

    async def put():
        await handler.schedules.put("report", "monthly", "0 9 5 * *")
        await handler.schedules.put("report", "utc", datetime(2027, 2, 5, 16, 5, tzinfo=UTC))
        saved.write_text(json.dumps(handler.store._rows))

    async def ticks():
        for _ in range(9):
            await handler(Tick())
            await asyncio.sleep(60)

    async def serve():
        await handler.serve(until=datetime(2027, 2, 5, 16, 6))

    if saved.exists():
        asyncio.run(handler.store.write([Change({}, json.loads(saved.read_text()), {})]))
    start = datetime(2027, 1, 20) if sys.argv[1] == "put" else datetime(2027, 2, 5, 15, 58)
    run_virtual(globals()[sys.argv[1]](), start)
"""


@pytest.mark.parametrize("mode", ["serve", "ticks"])
def test_new_zone_rules_move_a_stored_schedule_but_not_a_one_off_in_utc(mode, tmp_path):
    app = script(tmp_path, ZONE_APP)

    def run(command, rules):
        folder = tmp_path / command
        (folder / "America").mkdir(parents=True)
        zone = files("tzdata").joinpath("zoneinfo", "America", rules).read_bytes()
        (folder / "America" / "Vancouver").write_bytes(zone)
        return python(app, command, env=os.environ | {"PYTHONTZPATH": str(folder)}).communicate()[0]

    run("put", "Los_Angeles")  # 09:00 is 17:00Z in winter
    assert run(mode, "Phoenix").splitlines() == ["monthly 16:00 16:00", "utc 16:05 16:05"]
