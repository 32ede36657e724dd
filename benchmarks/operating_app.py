"""The app that `benchmarks.operating` steers. It has $TASKS tasks, and its store is in $STORE."""

import os

from cronroute import CronHandler, Task
from cronroute.stores import SQLiteStore

ZONES = ("UTC", "Europe/Berlin", "America/New_York", "Asia/Kolkata")


async def nothing() -> None:
    pass


def build(tasks: int, path: str) -> CronHandler:
    """Daily tasks at many times and in four zones, an hourly one, and one for stored schedules."""
    handler = CronHandler(store=SQLiteStore(path, keep=10_000))
    for n in range(tasks - 2):
        daily = f"{n % 60} {n // 60 % 24} * * *"
        handler.add(f"tenant-{n}", Task(nothing, daily, timezone=ZONES[n // 7 % 4]))
    handler.add("hourly", Task(nothing, "0 * * * *"))
    handler.add("report", Task(nothing))
    return handler


def __getattr__(name: str) -> CronHandler:
    if name != "handler":
        raise AttributeError(name)
    return build(int(os.environ["TASKS"]), os.environ["STORE"])
