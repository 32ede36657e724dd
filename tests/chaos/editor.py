"""Puts, edits, pauses and deletes stored schedules while the faults strike, as an app would."""

import asyncio
import math
import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime

from cronroute import CronHandler, StoreUnavailable, Task
from tests.chaos.evidence import Edit, OneOff
from tests.chaos.replica import open_store
from tests.chaos.workload import FOLLOWER, RETRIED, STORED, name_of

EDIT_EVERY = 6  # seconds between one schedule's edits, on average
READ_EVERY = 3


class Editor:
    def __init__(self, fleet, target, schedules):
        tasks = {STORED: Task(lambda: None), FOLLOWER: Task(lambda: None, after=[STORED])}
        tasks[RETRIED] = Task(lambda: None)
        self._handler = CronHandler(tasks, store=open_store(target))
        self._now, self._evidence = fleet.now, fleet.evidence
        self._ids = [f"s{n}" for n in range(schedules)]
        self._chance = random.Random(schedules)
        self._stored, self._paused = set(), set()
        self._records = defaultdict(dict)  # by id, then by task and instant
        self._is_stopping = False

    @contextmanager
    def at_work(self):
        with ThreadPoolExecutor(1) as thread:
            work = thread.submit(asyncio.run, self._work())
            try:
                yield
            finally:
                self._is_stopping = True
        work.result()

    def add_histories(self):
        """Once the replicas have stopped. A schedule's runs go under the name "task/id"."""
        asyncio.run(self._read(*self._stored))
        for records in self._records.values():
            self._evidence.history += records.values()

    async def _work(self):
        for id in self._ids:
            await self._put(id)
        read_at = self._now()
        while not self._is_stopping:
            await asyncio.sleep(self._chance.uniform(0, 2 * EDIT_EVERY / len(self._ids)))
            if self._now() < self._evidence.calm_from:
                await self._edit(self._chance.choice(self._ids))
            if self._now() > read_at + READ_EVERY:  # a schedule keeps only its latest runs
                await self._read(*self._stored.intersection(self._ids))
                read_at = self._now()
                if read_at < self._evidence.calm_from:
                    await self._put_retried()

    async def _put_retried(self):
        """So that every fault finds a run that is between attempts."""
        instant = math.ceil(self._now()) + 1
        id, at = f"r{instant}", datetime.fromtimestamp(instant, UTC)
        await self._insist(self._put_for_all, RETRIED, id, at)
        self._evidence.one_offs.append(OneOff(name_of(RETRIED, id), instant, self._now()))

    async def _edit(self, id):
        choice = self._chance.choice(["put", "put", "pause", "delete", "renew", "one-off"])
        if id not in self._stored or choice == "put":
            await self._put(id)
        elif id in self._paused and choice != "delete":
            await self._make(Edit(id, "resume"), self._handler.resume, schedule_id=id)
            self._paused.remove(id)
        elif choice == "pause":
            await self._make(Edit(id, "pause"), self._handler.pause, schedule_id=id)
            self._paused.add(id)
        elif choice == "one-off":
            await self._put(f"once{len(self._evidence.edits)}", math.ceil(self._now()) + 3)
        else:
            await self._read(id)  # its history goes with it
            await self._make(Edit(id, "delete"), self._handler.schedules.delete, id)
            self._forget_what_is_ahead(id)
            self._stored.remove(id)
            self._paused.discard(id)
            if choice == "renew":
                await self._put(id)

    async def _put(self, id, once=None):
        step = self._chance.choice([1, 2, 3])
        edit = Edit(id, "put", step=step, offset=self._chance.randrange(step), once=once)
        cron = f"{edit.offset}-59/{step} * * * * *"
        schedule = datetime.fromtimestamp(once, UTC) if once else cron
        seconds = self._chance.choice([0.1, 0.1, 0.3, 1.5])  # the last can outlast a step
        payload = {"edit": len(self._evidence.edits), "seconds": seconds}
        await self._make(edit, self._put_for_all, id, schedule, payload=payload)
        self._stored.add(id)

    async def _put_for_all(self, task, id, schedule, **options):
        await self._handler.schedules.put(task, id, schedule, **options)
        if self._evidence.released and self._evidence.upgraded_at == -math.inf:
            # On PostgreSQL, release 0.2 sees a `put` only once this release has read it.
            await self._handler.schedules.get(task, id)

    async def _make(self, edit, method, *arguments, **options):
        edit.began = self._now()
        await self._insist(method, STORED, *arguments, **options)
        edit.ended = self._now()
        self._evidence.edits.append(edit)

    async def _read(self, *ids):
        for id in ids:
            self._forget_what_is_ahead(id)
            for task in (STORED, FOLLOWER):
                for run in await self._insist(self._handler.history, task, schedule_id=id):
                    self._records[id][task, run.scheduled_at] = replace(run, task=name_of(task, id))

    def _forget_what_is_ahead(self, id):
        """What a wrong clock left open in the future may be dropped before it is read again."""
        self._records[id] = {
            key: run
            for key, run in self._records[id].items()
            if run.status not in ("running", "missed")
            or run.scheduled_at.timestamp() < self._now() + 60
        }

    async def _insist(self, method, *arguments, **options):
        async with asyncio.timeout(60):
            while True:
                with suppress(StoreUnavailable):
                    return await method(*arguments, **options)
                await asyncio.sleep(0.1)
