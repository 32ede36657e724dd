"""One rule, under a seeded mix of hangs, pauses, held keys, retries, edits, renames and crashes.

Every instant that fell due ran, was skipped on purpose, or was announced. And `health()` is not ok
while a series can't do its work.
"""

import asyncio
import logging
import os
from collections import Counter, defaultdict
from random import Random

import pytest

from cronroute import RunIncomplete, Task, acquire_lock, with_lock, with_retry
from cronroute.fleet import ledger, series
from tests.support import Fleet, at, elapsed, offset_of, own_link, until, virtual

SEEDS = range(int(os.environ.get("CRONROUTE_SEEDS", "6")))  # raise it for a longer search
STUCK_AFTER = 4  # minutes
TROUBLES = "hang", "pause", "held key", "failures", "edit", "rename", "crash", "deploy", "outage"
CUT_SHORT = "lost", "cancelled"


class Trial:
    """Three series and some one-offs. Times are in minutes since START."""

    SERIES = ("code", None), ("every", None), ("stored", "x")

    def __init__(self, seed):
        self.chance = Random(seed)
        self.fleet = Fleet(concurrency=self.chance.choice([None, 4]))
        self.replicas = []
        self.attempts = Counter()  # by task, stored schedule, instant and attempt
        self.pauses = defaultdict(list)
        self.one_offs = {}
        self.hangs = self.fails = None
        self.blind_spots = []  # when health() was ok, though it shouldn't have been
        self.stored_task, self.expression = "stored", "*/2 * * * *"

    async def work(self, ctx):
        if not ctx.env.is_dead:
            self.attempts[ctx.task, ctx.schedule_id, offset_of(ctx.scheduled_at), ctx.attempt] += 1
        while ctx.task == self.hangs:
            await asyncio.sleep(5)
        await asyncio.sleep(self.chance.choice([0, 1, 10]))
        assert ctx.task != self.fails

    def start_replicas(self):
        def task(schedule, key, **options):
            middleware = [with_lock(own_link, key=key), with_retry(2, delay=20)]
            stuck_after = STUCK_AFTER * 60
            return Task(
                self.work, schedule, middleware=middleware, stuck_after=stuck_after, **options
            )

        self.fleet.tasks = {
            "code": task(self.expression, "code key", catch_up="5m"),
            "every": task("*/2 * * * *", "every key", coalesce=False, catch_up="10m"),
            self.stored_task: task(None, "stored key", catch_up="5m"),
            "once": task(None, "once key"),
        }
        self.admin = self.fleet.replica().handler
        self.replicas = [self.fleet.serve(grace=5) for _ in range(2)]

    async def end_replicas(self, how):
        await asyncio.gather(*(getattr(replica, how)() for replica in self.replicas))

    async def stays_unwell(self, task, trouble):
        """The trouble goes on for long enough that health() must show it."""
        await asyncio.sleep((STUCK_AFTER + 5) * 60)
        if task not in {problem.task for problem in (await self.admin.health()).problems}:
            self.blind_spots.append((task, trouble, elapsed() / 60))

    async def make_trouble(self, trouble):
        task, id = self.chance.choice(self.SERIES)
        if trouble in ("hang", "failures"):
            self.hangs, self.fails = (task, None) if trouble == "hang" else (None, task)
            await self.stays_unwell(task, trouble)
            if self.chance.random() < 0.5:
                await self.make_trouble(self.chance.choice(["crash", "deploy"]))
            self.hangs = self.fails = None
        elif trouble == "pause":
            began = elapsed() / 60
            for name, schedule_id in ((task, self.chance.choice([id, None])), ("once", None)):
                await self.admin.pause(name, schedule_id=schedule_id)
            await asyncio.sleep(self.chance.choice([1, 100, 400]))
            for name, schedule_id in ((task, id), (task, None), ("once", None)):
                await self.admin.resume(name, schedule_id=schedule_id)
            self.pauses[task].append((began, elapsed() / 60))
        elif trouble == "held key":
            async with (
                acquire_lock(self.fleet.store, "once key", wait="1h"),
                acquire_lock(self.fleet.store, f"{task} key", wait="1h"),
            ):
                await self.stays_unwell(task, trouble)
        elif trouble == "rename":
            await self.end_replicas("stop")
            self.stored_task = "renamed"
            self.start_replicas()
            await self.stays_unwell("stored", trouble)
            self.stored_task = "stored"
            await self.make_trouble("deploy")
        else:
            await self.end_replicas("kill" if trouble == "crash" else "stop")
            await asyncio.sleep(self.chance.choice([1, 50, 130]))
            if trouble == "outage":
                await self.stays_unwell(task, trouble)
            if trouble == "edit":  # the same instants, in other words
                self.expression = self.chance.choice(["0-59/2 * * * *; 0 0 1 1 *", "*/2 * * * *"])
                await self.admin.schedules.put("stored", "x", self.expression)
            self.start_replicas()

    async def run(self, troubles):
        await until(minutes=0.5)
        self.start_replicas()
        await self.admin.schedules.put("stored", "x", self.expression)
        for trouble in troubles:
            await asyncio.sleep(self.chance.uniform(30, 200))
            for _ in range(3):
                id, second = str(len(self.one_offs)), int(elapsed() + self.chance.uniform(0, 90))
                self.one_offs[id] = second / 60
                await self.admin.schedules.put("once", id, at(seconds=second))
            await self.make_trouble(trouble)
        self.end = elapsed() / 60
        await asyncio.sleep(10 * 60)
        # A one-off that was cut short stays a problem, as no later run can put it right.
        problems = (await self.admin.health()).problems
        self.is_well = all(p.task == "once" and p.detail.startswith(CUT_SHORT) for p in problems)
        await self.end_replicas("stop")

    def silent_instants(self):
        """How many of each task's instants didn't run, weren't skipped, and weren't announced."""
        began = {(task, id, instant) for task, id, instant, _ in self.attempts}
        silent = Counter()
        for task, id in self.SERIES:
            for instant in range(2, int(self.end), 2):
                is_paused = any(a - 0.02 <= instant <= b for a, b in self.pauses[task])
                is_skipped = (task, instant) in self.skips
                silent[task] += not ((task, id, instant) in began or is_paused or is_skipped)
        silent["once"] = sum(("once", *each) not in began for each in self.one_offs.items())
        for task, error, _ in self.fleet.heard:
            if isinstance(error, RunIncomplete):
                run = error.run
                has_begun = (task, run.schedule_id, offset_of(run.scheduled_at)) in began
                silent[task] -= error.count * (not has_begun)
        return +silent

    async def live(self, troubles, caplog):
        caplog.set_level(logging.WARNING)
        await self.run(troubles)
        runs = (getattr(record, "run", None) for record in caplog.records)
        self.skips = {
            (r.task, offset_of(r.scheduled_at)) for r in runs if r and r.status == "skipped"
        }
        return self


@pytest.mark.parametrize("seed", SEEDS)
@virtual
async def test_no_instant_is_dropped_in_silence_and_health_shows_what_cannot_work(seed, caplog):
    trial = await Trial(seed).live(Random(seed).sample(TROUBLES, 6), caplog)
    assert (trial.silent_instants(), trial.blind_spots, trial.is_well) == ({}, [], True)
    assert set(trial.attempts.values()) == {1}


@virtual
async def test_the_trial_notices_a_fleet_that_keeps_quiet(monkeypatch, caplog):
    monkeypatch.setattr(series.Series, "leave_news", lambda *_: None)
    monkeypatch.setattr(ledger, "_flagging", lambda *_: (yield []))
    monkeypatch.setattr("cronroute.fleet.instants.with_block", lambda *args: args[3])
    trial = await Trial(0).live(["outage", "hang"], caplog)
    assert trial.silent_instants()
    assert [trouble for _, trouble, _ in trial.blind_spots] == ["hang"]


@virtual
async def test_a_healthy_fleet_with_slow_tasks_and_routine_overlaps_raises_no_alert():
    fleet = Fleet(concurrency=6)
    shared = [with_lock(own_link, key="db", wait="10m")]
    fleet.add("nightly", "30 10 * * *", takes=2 * 3600)
    fleet.add("after nightly", after="nightly", takes=1200)
    fleet.add("overlaps", "*/5 * * * *", takes=700)
    fleet.add("takes turns", "*/10 * * * *", takes=200, middleware=shared)
    fleet.add("takes turns too", "*/10 * * * *", takes=200, middleware=shared)
    replicas = [fleet.serve(), fleet.serve()]
    for minute in range(1, 180, 3):
        await until(minutes=minute)
        assert (await replicas[0].handler.health()).problems == []
    assert (fleet.heard, fleet.ran("after nightly")) == ([], [30])
