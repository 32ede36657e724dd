"""One small app for each library in `benchmarks.stored`.

Each job runs in a process of its own, which imports only its library:

    python -m benchmarks.stored_apps LIBRARY URL JOB [ARGUMENT ...]

It prints its figures as JSON.
"""

import asyncio
import json
import math
import os
import pickle
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import count
from typing import Any

import psutil

ZONES = ("UTC", "Europe/Berlin", "America/New_York", "Asia/Tokyo")
PATIENCE = 600
IDLE = 31  # seconds. DBOS reloads its schedules every 30.


def customers(first: int, size: int) -> Iterator[dict[str, Any]]:
    """Weekly schedules at 1,440 times of day, in four zones. None is due for two days."""
    weekday = ("thu", "fri", "sat", "sun", "mon", "tue", "wed")[datetime.now(UTC).weekday()]
    for n in range(first, first + size):
        yield {
            "id": f"customer-{n}",
            "schedule": f"{n % 60} {n // 60 % 24} * * {weekday}",
            "timezone": ZONES[n // 1440 % len(ZONES)],
            "payload": {"to": f"customer-{n}@example.com"},
        }


class Burst:
    """Many tasks that are due at one instant, `lead` seconds from now."""

    current: "Burst"

    def __init__(self, size: int, lead: float) -> None:
        self.instant = datetime.fromtimestamp(math.ceil(time.time() + lead), UTC)
        self.cron = f"{self.instant:%S %M %H} * * *"
        self._size, self._starts = size, count(1)
        self._last_has_started = threading.Event()
        Burst.current = self

    def note_start(self) -> None:
        if next(self._starts) == self._size:
            self._seconds = time.time() - self.instant.timestamp()
            self._last_has_started.set()

    def seconds_until_the_last_starts(self) -> float:
        assert datetime.now(UTC) < self.instant, "It wasn't ready in time: the machine is too busy."
        assert self._last_has_started.wait(PATIENCE), "Some tasks never started."
        return self._seconds


async def async_task() -> None:
    Burst.current.note_start()


def sync_task() -> None:
    Burst.current.note_start()


def footprint() -> dict[str, float]:
    """This process's costs. Call it as soon as the scheduler is able to run what is due."""
    start_up = time.process_time()
    time.sleep(IDLE)
    idle = (time.process_time() - start_up) / IDLE
    return {"start-up": start_up, "idle": idle, "memory": psutil.Process().memory_info().rss}


class Cronroute:
    def __init__(self, url: str) -> None:
        from cronroute import CronHandler, Task
        from cronroute.stores import PostgresStore

        self._task = Task
        self.handler = CronHandler(
            {"report": Task(async_task)}, store=PostgresStore(url, namespace="bench")
        )
        self.schedules = self.handler.schedules

    def store(self, first: int, size: int) -> float:
        items = list(customers(first, size))
        began = time.perf_counter()
        asyncio.run(self.schedules.put_many("report", items))
        return time.perf_counter() - began

    def burst(self, kind: str, size: int, lead: float) -> float:
        self.handler.replace("report", self._task(globals()[f"{kind}_task"]))
        burst = Burst(size, lead)
        due = {"schedule": burst.cron, "timezone": "UTC"}
        items = [each | due for each in customers(size * (kind == "sync"), size)]
        asyncio.run(self.schedules.put_many("report", items))
        with self.handler.serve_in_thread():
            return burst.seconds_until_the_last_starts()

    def footprint(self) -> dict[str, float]:
        has_run = threading.Event()
        self.handler.replace("report", self._task(lambda: has_run.set()))
        asyncio.run(self.schedules.put("report", "first", datetime.now(UTC)))
        with self.handler.serve_in_thread():
            assert has_run.wait(PATIENCE)
            return footprint()

    def calls(self) -> dict[str, float]:
        """The median time of each call."""
        schedules = self.schedules
        calls = {
            "put": lambda n: schedules.put("report", f"customer-{n}a", "@yearly", payload=n),
            "get": lambda n: schedules.get("report", f"customer-{n}a"),
            "delete": lambda n: schedules.delete("report", f"customer-{n}a"),
            "list": lambda n: schedules.list("report", after=f"customer-{n}"),
        }

        async def median(name: str) -> float:
            times = []
            # No page overlaps another, or a small store's would find their schedules already read.
            for n in range(100, 900, 100 if name == "list" else 8):
                began = time.perf_counter()
                await calls[name](n)
                times.append(time.perf_counter() - began)
            return statistics.median(times)

        return {name: asyncio.run(median(name)) for name in calls}


class APScheduler:
    def __init__(self, url: str) -> None:
        from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore

        self.jobs = SQLAlchemyJobStore(url.replace("postgresql:", "postgresql+psycopg:"))
        self.options = {
            "jobstores": {"default": self.jobs},
            "job_defaults": {"misfire_grace_time": None},  # or it drops most of a burst
            "timezone": UTC,
        }

    def _paused(self) -> Any:
        from apscheduler.schedulers.background import BackgroundScheduler

        scheduler = BackgroundScheduler(**self.options)
        scheduler.start(paused=True)  # so that it doesn't query the store after each add_job
        return scheduler

    def store(self, first: int, size: int) -> float:
        from apscheduler.triggers.cron import CronTrigger

        scheduler, items = self._paused(), list(customers(first, size))
        began = time.perf_counter()
        for each in items:
            trigger = CronTrigger.from_crontab(each["schedule"], each["timezone"])
            scheduler.add_job(print, trigger, id=each["id"], args=[each["payload"]])
        return time.perf_counter() - began

    def _fill(self, job: Any, prefix: str, size: int) -> None:
        """Store copies of a job, in one statement, as add_job would take minutes."""
        state, at = job.__getstate__(), job.next_run_time.timestamp()
        rows = [
            {"id": id, "next_run_time": at, "job_state": pickle.dumps(state | {"id": id})}
            for id in (f"{prefix}-{n}" for n in range(size))
        ]
        with self.jobs.engine.begin() as connection:
            connection.execute(self.jobs.jobs_t.insert(), rows)

    def fill(self, size: int) -> None:
        self._fill(self._paused().get_job("customer-0"), "copy", size)

    def burst(self, kind: str, size: int, lead: float) -> float:
        from apscheduler.executors.pool import ThreadPoolExecutor
        from apscheduler.schedulers.asyncio import AsyncIOScheduler
        from apscheduler.schedulers.background import BackgroundScheduler

        burst = Burst(size, lead)
        daily = {field: getattr(burst.instant, field) for field in ("hour", "minute", "second")}
        job = self._paused().add_job(f"__main__:{kind}_task", "cron", **daily)
        self._fill(job, kind, size - 1)
        if kind == "sync":
            executors = {"default": ThreadPoolExecutor(32)}
            BackgroundScheduler(executors=executors, **self.options).start()
            return burst.seconds_until_the_last_starts()

        async def serve() -> float:
            AsyncIOScheduler(**self.options).start()
            return await asyncio.to_thread(burst.seconds_until_the_last_starts)

        return asyncio.run(serve())


class Dbos:
    def __init__(self, url: str) -> None:
        from dbos import DBOS, _scheduler

        @DBOS.workflow(name="async")
        async def async_workflow(at: datetime, payload: object) -> None:
            Burst.current.note_start()

        @DBOS.workflow(name="sync")
        def sync_workflow(at: datetime, payload: object) -> None:
            Burst.current.note_start()

        # For its first minute DBOS reloads every schedule each second. Skip to its steady state.
        _scheduler._STARTUP_FAST_POLL_DURATION_SEC = 0
        load, self.has_loaded = _scheduler._Scheduler.poll, threading.Event()
        _scheduler._Scheduler.poll = lambda loop: (load(loop), self.has_loaded.set())
        self.url, self.dbos, self.workflow = url, DBOS, async_workflow

    def _launch(self, **config: object) -> None:
        config |= {"name": "bench", "application_version": "1", "log_level": "ERROR"}
        self.dbos(config={"system_database_url": self.url, **config})
        self.dbos.launch()
        assert self.has_loaded.wait(PATIENCE)

    def _sql(self, query: str, *values: object) -> None:
        import psycopg

        with psycopg.connect(self.url) as connection:
            connection.execute(query, values)

    def store(self, first: int, size: int) -> float:
        self._launch()
        items = [
            {
                "schedule_name": each["id"],
                "workflow_fn": self.workflow,
                "schedule": each["schedule"],
                "cron_timezone": each["timezone"],
                "context": each["payload"],
            }
            for each in customers(first, size)
        ]
        began = time.perf_counter()
        self.dbos.apply_schedules(items)
        return time.perf_counter() - began

    def fill(self, copies: int) -> None:
        """Store copies of every schedule, in one statement, as apply_schedules takes minutes."""
        self._sql(
            """INSERT INTO dbos.workflow_schedules
            SELECT copy.* FROM dbos.workflow_schedules AS original, generate_series(1, %s) AS n,
                json_populate_record(original, json_build_object(
                    'schedule_id', gen_random_uuid(), 'schedule_name', schedule_name || '-' || n
                )) AS copy""",
            copies,
        )

    def burst(self, kind: str, size: int, lead: float) -> float:
        burst = Burst(size, lead)
        self._sql(
            """UPDATE dbos.workflow_schedules
            SET schedule = %s, cron_timezone = 'UTC', workflow_name = %s, queue_name = 'prompt'
            WHERE schedule_id IN (
                SELECT schedule_id FROM dbos.workflow_schedules WHERE queue_name IS NULL LIMIT %s
            )""",
            *(burst.cron, kind, size),
        )
        self._launch(scheduler_polling_interval_sec=3600)  # so that no reload gets in its way
        self.dbos.register_queue("prompt", polling_interval_sec=0.02)
        seconds = burst.seconds_until_the_last_starts()
        self._sql("DELETE FROM dbos.workflow_status")  # or its next launch recovers the last few
        return seconds

    def footprint(self) -> dict[str, float]:
        self._launch()
        return footprint()


if __name__ == "__main__":
    library, url, job, *arguments = sys.argv[1:]
    figures = getattr(globals()[library](url), job)(*map(json.loads, arguments))
    print(json.dumps(figures), flush=True)
    os._exit(0)  # the peers' threads would keep it alive
