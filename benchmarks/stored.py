"""Stored schedules on one PostgreSQL, beside APScheduler 3 and DBOS. Commits wait for the disk.

Storing: cronroute's `put_many` is timed for all of them. Each peer is timed for a sample, through
its fastest public call, and that is scaled up. Its other rows are copied in by SQL.

A burst: from the instant until the last task starts, in one process that was already serving. It is
each schedule's first run. APScheduler makes no claim and keeps no record.

Start-up and idle cost are the CPU time of the app's process, without the server's. DBOS holds every
schedule in memory, so it is measured with 100,000 and not with a million.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from random import Random
from typing import Any

from benchmarks.measure import Row
from tests.servers import Postgres, postgres_server

FEW, STORED, MANY = 1000, 100_000, 1_000_000
DUE = 10_000
SAMPLE = 5000
LEAD = 5  # seconds to spare between getting ready for a burst and its instant


@dataclass
class App:
    """One library with a database of its own."""

    library: str
    url: str

    def __call__(self, job: str, *arguments: object) -> Any:
        command = [sys.executable, "-m", "benchmarks.stored_apps", self.library, self.url, job]
        output = subprocess.check_output([*command, *map(json.dumps, arguments)])
        return json.loads(output.splitlines()[-1])


def rows(chance: Random) -> Iterator[Row]:
    with postgres_server("fsync=on") as server:
        ours, apscheduler, dbos = (
            App(library, server.new_database()) for library in ("Cronroute", "APScheduler", "Dbos")
        )
        peers = {"APScheduler": apscheduler, "DBOS": dbos}
        scaled = {name: app("store", 0, SAMPLE) * STORED / SAMPLE for name, app in peers.items()}
        storing = ours("store", 0, STORED)
        yield Row(f"Store {STORED:,} schedules", storing, scaled, target=5)
        apscheduler("fill", STORED - SAMPLE - DUE)  # a burst adds its own
        dbos("fill", STORED // SAMPLE - 1)
        dbos_footprint = dbos("footprint")

        lead = LEAD + storing / 2  # a slower machine gets longer
        for kind in ("async", "sync"):
            work = f"{DUE:,} {kind} of {STORED:,} stored are due: until the last starts"
            seconds = ours("burst", kind, DUE, lead)
            yield Row(work, seconds, {"APScheduler": apscheduler("burst", kind, DUE, lead)}, 4)
            dbos_lead = 2 * lead + 2 * dbos_footprint["start-up"]
            yield Row(work, seconds, {"DBOS": dbos("burst", kind, DUE, dbos_lead)}, 6)

        for first in range(STORED, MANY, STORED):
            ours("store", first, STORED)
        yield from by_size(server, ours, dbos_footprint)


def by_size(server: Postgres, ours: App, dbos_footprint: dict[str, float]) -> Iterator[Row]:
    """Each cost with few schedules stored, and with many."""
    small, small_dbos = (App(library, server.new_database()) for library in ("Cronroute", "Dbos"))
    small("store", 0, FEW)
    small_dbos("store", 0, FEW)
    with ThreadPoolExecutor() as pool:  # they mostly sleep
        few, many, dbos_few = pool.map(lambda app: app("footprint"), (small, ours, small_dbos))
    for size, own, peer, theirs in (
        (FEW, few, "DBOS", dbos_few),
        (MANY, many, f"DBOS with {STORED:,}", dbos_footprint),
    ):
        yield Row(f"Start-up CPU, {size:,} stored", own["start-up"], {peer: theirs["start-up"]})
        megabytes = own["memory"] / 1e6, {peer: theirs["memory"] / 1e6}
        yield Row(f"Memory, {size:,} stored", *megabytes, unit="MB")
        yield Row(f"CPU for an idle second, {size:,} stored", own["idle"], {peer: theirs["idle"]})
    with_few = small("calls")
    for call, seconds in ours("calls").items():
        yield Row(f"One `{call}`, {MANY:,} stored", seconds, {f"with {FEW:,}": with_few[call]})
