"""Three replicas in virtual time, under seeded outages, lost replies and restarts."""

import asyncio
import logging
import os
import random
from collections import Counter
from itertools import compress

import pytest

from cronroute import CronHandler, Event, LockLost, RunIncomplete, Task, with_jitter, with_lock
from cronroute.fleet.format import TaskRows
from cronroute.stores import MemoryStore
from tests.support import (
    STALLS,
    START,
    Fleet,
    Link,
    cancel,
    elapsed,
    leftovers,
    offset_of,
    own_link,
    stall,
    tick,
    until,
    virtual,
)

PERIOD, END = 20, 1200
SEEDS = range(int(os.environ.get("CRONROUTE_SEEDS", "4")))  # raise it for a longer search


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
@virtual
async def test_the_promises_hold(seed, idempotent, caplog):
    caplog.set_level(logging.CRITICAL)
    chance, store = random.Random(seed), MemoryStore()
    began, ended, running, faults = Counter(), set(), set(), []

    async def work(ctx):
        run = ctx.task, (ctx.scheduled_at - START).total_seconds()
        if ctx.task in running or any((name, run[1]) not in ended for name in ctx.results):
            faults.append(run)
        began[run] += 1
        running.add(ctx.task)
        try:
            await asyncio.sleep(chance.choice([0, 1, 5, 25]))
            ended.add(run)
        finally:
            running.remove(ctx.task)

    def handler(link):
        tasks = {name: Task(work, f"*/{PERIOD} * * * * *", idempotent=idempotent) for name in "ab"}
        tasks["join"] = Task(work, after=["a", "b"], idempotent=idempotent)
        return CronHandler(tasks, store=link)

    async def replica():
        link = Link(store)
        server = asyncio.create_task(handler(link).serve(grace=2))
        for _ in range(10):
            await asyncio.sleep(chance.uniform(5, 50))
            fault = chance.choice(["down", "hangs", "down_after_write", "restart"])
            if fault == "restart":
                await cancel(server)
            else:
                setattr(link, fault, True)
            await asyncio.sleep(chance.uniform(1, 50))
            link.down = link.hangs = link.down_after_write = False
            if server.done():
                server = asyncio.create_task(handler(link).serve(grace=2))
        return server

    calm = asyncio.create_task(asyncio.sleep(END + 5))
    servers = await asyncio.gather(*(replica() for _ in range(3)))
    await calm
    for server in servers:
        await cancel(server)

    runs = await handler(store).history(limit=1000)
    recorded = {(run.task, (run.scheduled_at - START).total_seconds()): run.status for run in runs}
    assert faults == []
    assert idempotent or max(began.values()) == 1
    instants = range(PERIOD, END + 1, PERIOD)
    assert set(recorded) == {(name, at) for name in ("a", "b", "join") for at in instants}
    assert {run for run, status in recorded.items() if status == "succeeded"} <= ended
    assert not {run for run, status in recorded.items() if status in ("missed", "skipped")} & ended
    assert Counter(recorded.values())["succeeded"] > 40


class Trial:
    """A seeded mix of options and faults, and a log of what the tasks really did."""

    LENGTH, CALM, RARE = 400, 900, 300  # seconds: of faults, in all, and between rare instants
    DRIVER = "*/10 * * * * *"
    GROUP = ("a", "b", "join")

    def __init__(self, seed):
        random.seed(seed)  # for jitter
        self.chance = chance = random.Random(seed)
        self.loses_store = chance.random() < 0.5
        self.idempotent = chance.random() < 0.3
        self.is_ticked = seed % 3 == 2
        self.fleet = Fleet(concurrency=chance.choice([None, 1, 2, 4]), driven_by=[self.DRIVER])
        self.began, self.ended, self.running, self.overlaps = Counter(), Counter(), {}, []
        self.up, self.starts_on_record = [], set()
        self._write, self.fleet.store.write = self.fleet.store.write, self.write

        def add(name, every=None, middleware=(), **options):
            jitter = [with_jitter(8)] * (chance.random() < 0.4)
            schedule = every and f"@every {every}s"
            options |= {"idempotent": self.idempotent, "middleware": [*jitter, *middleware]}
            self.fleet.tasks[name] = Task(self.work, schedule, **options)

        coalesce = chance.random() < 0.7
        add("a", 60, coalesce=coalesce)
        add("b", 60, coalesce=coalesce)
        add("join", after=["a", "b"])
        add("often", 20)
        add("every", 30, coalesce=False)
        add("rare", self.RARE)
        for name in ("key1", "key2"):
            add(name, 60, [with_lock(own_link, key="key", wait=chance.choice([0, 40]))])

    async def write(self, changes):
        made = await self._write(changes)
        rows = (row for change in compress(changes, made) for row in change.put.items())
        self.starts_on_record.update(key for key, value in rows if '"started"' in (value or ""))
        return made

    async def work(self, ctx):
        is_event = isinstance(ctx.trigger, Event)
        run = ctx.task, ctx.trigger.id if is_event else offset_of(ctx.scheduled_at, 1)
        key = run if is_event else ctx.task.rstrip("12")
        if ctx.env.is_dead:
            return
        if key in self.running and not self.running[key].env.is_dead:
            self.overlaps.append((run, self.running[key], elapsed()))
        self.began[run] += 1
        self.running[key] = ctx
        try:
            await asyncio.sleep(self.chance.choice([0, 1, 1, 3, 3, 12]))
            self.ended[run] += 1
        finally:
            if self.running.get(key) is ctx:
                del self.running[key]

    def start_replica(self):
        replica = self.fleet.replica()

        @replica.handler.on("shop")
        async def ship(ctx):
            await self.work(ctx)

        self.up.append(replica if self.is_ticked else replica.serve(grace=2))
        return replica

    async def send_ticks(self):
        """As a platform does: each to any replica, some twice, and early on some not at all."""
        for second in range(0, self.CALM - 20, 10):
            await until(seconds=second)
            times = self.chance.choice([0, 1, 1, 2]) if 0 < second < self.LENGTH else 1
            for replica in self.chance.choices(self.up, k=times) if self.up else ():
                replica.send(tick(self.DRIVER, seconds=second))

    async def run_one_machine(self):
        faults = ["stop", "kill"]
        if self.loses_store:
            faults += ["down", "hangs", "down_after_write", *STALLS]
        replica = self.start_replica()
        while elapsed() < self.LENGTH:
            # Faults come mostly just after an instant, when there is work to lose.
            await asyncio.sleep(self.chance.choice([20, 60]) - elapsed() % 20)
            await asyncio.sleep(self.chance.uniform(0.01, 12))
            fault = self.chance.choice(faults)
            if fault in ("stop", "kill"):
                self.up.remove(replica)
                await getattr(replica, fault)()
            elif fault in STALLS:
                stall(replica.link, fault, self.chance.uniform(1, 50), self.chance.randint(1, 3))
            else:
                setattr(replica.link, fault, True)
            await asyncio.sleep(self.chance.uniform(1, 50))
            if replica in self.up:
                replica.link.down = replica.link.hangs = replica.link.down_after_write = False
            else:
                replica = self.start_replica()

    async def send_until_accepted(self, event):
        await asyncio.sleep(self.chance.uniform(1, self.LENGTH))
        while True:
            if self.up:
                await asyncio.wait([call := self.chance.choice(self.up).send(event)])
                if not call.cancelled() and call.result().ok and not call.result().deferred:
                    return
            await asyncio.sleep(self.chance.uniform(1, 20))

    async def run(self):
        events = [Event("shop", "paid", id=n) for n in range(10)] * 3
        machines = [self.run_one_machine() for _ in range(3)]
        machines += [self.send_ticks()] if self.is_ticked else []
        async with asyncio.timeout(self.CALM):
            await asyncio.gather(*machines, *map(self.send_until_accepted, events))
        await until(seconds=self.CALM - 1)
        await asyncio.gather(*(replica.stop() for replica in self.up))
        await asyncio.sleep(0.5)
        runs = await CronHandler(store=self.fleet.store).history(limit=10_000)
        self.recorded = {
            (run.task, run.event_id or offset_of(run.scheduled_at, 1)): run.status for run in runs
        }

    def with_status(self, *statuses):
        return {run for run, status in self.recorded.items() if status in statuses}

    def start_was_committed(self, run):
        return TaskRows(run[0]).run(int(START.timestamp() + run[1])) in self.starts_on_record

    def group_began(self, run):
        task, instant = run
        return any(self.began[name, instant] for name in ((task,), self.GROUP)[task in self.GROUP])


@pytest.mark.parametrize("seed", SEEDS)
@virtual
async def test_the_promises_hold_with_any_mix_of_options(seed, caplog):
    caplog.set_level(logging.CRITICAL)
    trial = Trial(seed)
    await trial.run()
    fleet, began, ended = trial.fleet, +trial.began, set(trial.ended)
    assert len(trial.with_status("succeeded")) > 40

    assert trial.overlaps == []
    twice = [run for run, times in began.items() if times > 1 and run[0] != "ship"]
    assert trial.idempotent or twice == []
    assert trial.with_status("succeeded") <= ended
    assert trial.idempotent or trial.with_status("missed", "skipped") & set(began) == set()
    assert {run for run in trial.with_status("succeeded") if run[0] == "ship"} == {
        ("ship", str(n)) for n in range(10)
    }

    # What never started is not lost. A start whose reply was lost or late does count as one.
    missed = trial.with_status("missed")
    owed = [run for run in missed if run[0] in ("rare", "every") and run[1] < trial.CALM - 120]
    assert [r for r in owed if not (trial.loses_store and trial.start_was_committed(r))] == []
    if not trial.loses_store:
        assert [r for r in trial.with_status("lost", "cancelled") if not trial.group_began(r)] == []
        assert [run for run, times in trial.ended.items() if times > 1 and run[0] == "ship"] == []

    announced, announced_missed = set(), Counter()
    for task, error, _ in fleet.heard:
        if isinstance(error, RunIncomplete) and error.run.status == "missed":
            announced_missed[task] += error.count
        elif isinstance(error, RunIncomplete):
            announced.add((task, offset_of(error.run.scheduled_at, 1)))
        elif isinstance(error, LockLost):
            announced.add((task, None))
    unheard = trial.with_status("lost", "cancelled") - announced
    assert [run for run in unheard if (run[0], None) not in announced] == []
    assert (
        Counter(task for task, instant in missed if instant < trial.CALM - 120) - announced_missed
        == {}
    )

    assert trial.with_status("running") == set()
    assert leftovers(fleet.store) == {}
