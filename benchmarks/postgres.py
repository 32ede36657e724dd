"""Claiming, running and recording due tasks on PostgreSQL, beside DBOS on the same server.

Each side is timed from the instant until the server has every outcome, in one process, with
commits that wait for the disk. DBOS runs real schedules. Its default queue looks for work once a
second, so it gets one that looks every 20 ms, and the time isn't spent waiting.
"""

import math
import threading
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import count
from random import Random

import psycopg
from dbos import DBOS

from benchmarks.measure import Contender, Row, Work, race
from benchmarks.ticks import flat, noop, sync_noop, ticking
from cronroute.stores import PostgresStore
from tests.servers import postgres_server

SIZE = 1000
RELOAD = 4  # seconds between DBOS's looks for changed schedules
LEAD = 15  # seconds for it to store the schedules and load them
PATIENCE = 120
SUCCEEDED = "SELECT count(*) FROM dbos.workflow_status WHERE status = 'SUCCESS'"

last_has_run = threading.Event()
runs = count(1)


def count_run() -> None:
    if next(runs) % SIZE == 0:
        last_has_run.set()


@DBOS.workflow()
async def async_workflow(at: datetime, context: object) -> None:
    count_run()


@DBOS.workflow()
def sync_workflow(at: datetime, context: object) -> None:
    count_run()


def dbos(workflow: object, connection: psycopg.Connection) -> Contender:
    def succeeded() -> int:
        return connection.execute(SUCCEEDED).fetchone()[0]

    def set_up() -> Work:
        instant = math.ceil(time.time()) + LEAD
        cron = f"{datetime.fromtimestamp(instant, UTC):%S %M %H} * * *"
        shared = {"workflow_fn": workflow, "schedule": cron, "queue_name": "prompt"}
        DBOS.apply_schedules([{"schedule_name": f"task{n}", **shared} for n in range(SIZE)])
        goal = succeeded() + SIZE
        last_has_run.clear()
        assert instant - time.time() > RELOAD + 1, "DBOS has no time left to load its schedules."
        time.sleep(instant - time.time())

        def wait() -> None:
            assert last_has_run.wait(PATIENCE), "DBOS didn't run every schedule."
            while succeeded() < goal:
                time.sleep(0.005)

        return wait

    return set_up


def rows(chance: Random) -> Iterator[Row]:
    with postgres_server("fsync=on") as server:
        url = server.new_database()
        config = {"name": "bench", "system_database_url": url, "log_level": "ERROR"}
        DBOS(config={**config, "scheduler_polling_interval_sec": RELOAD})
        DBOS.launch()
        try:
            DBOS.register_queue("prompt", polling_interval_sec=0.02)
            with psycopg.connect(url, autocommit=True) as connection:
                for kind, fn, workflow in (
                    ("async", noop, async_workflow),
                    ("sync", sync_noop, sync_workflow),
                ):
                    store = PostgresStore(server.url, namespace=kind)
                    yield race(
                        f"{SIZE:,} due {kind} tasks with `PostgresStore`",
                        ticking(flat(SIZE, fn), store=store),
                        {"DBOS": dbos(workflow, connection)},
                        target=5,
                        rounds=3,
                    )
                    store.close()
        finally:
            DBOS.destroy()
