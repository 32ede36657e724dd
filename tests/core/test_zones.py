"""Tasks whose zones agree on one date, and not on another."""

from datetime import UTC, datetime, timedelta

import pytest

from cronroute import CronHandler, Task, ValidationError
from cronroute.testing import simulate
from cronroute.testing.virtual_time import run_virtual
from tests.support import noop


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("0 2 * * *", "CRON_TZ=Europe/London 0 2 * * *"),
        ("CRON_TZ=America/New_York 0 3 * * *", "CRON_TZ=Europe/Berlin 0 9 * * *"),
        ("CRON_TZ=Europe/London 0 2 * * MON", "0 1 * * *"),
    ],
)
@pytest.mark.parametrize("how", ["after", "join"])
def test_tasks_that_coincide_for_only_part_of_the_year_cannot_be_joined(how, first, second):
    tasks = {"extract": Task(noop, first), "load": Task(noop, second, after="extract")}
    if how == "join":
        tasks |= {"load": Task(noop, second), "join": Task(noop, after=["extract", "load"])}
    with pytest.raises(ValidationError, match="only part of the year"):
        CronHandler(tasks)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("CRON_TZ=Europe/Berlin 0 9 * * *", "CRON_TZ=Europe/London 0 8 * * *"),
        ("0 * * * *", "CRON_TZ=Europe/London 0 9 * * *"),
        ("0 2 * * *", "0 2 * JAN *"),
    ],
)
def test_tasks_whose_zones_never_part_them_can(first, second):
    tasks = {"extract": Task(noop, first), "load": Task(noop, second, after="extract")}
    assert list(CronHandler(tasks).tasks) == ["extract", "load"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_simulation_of_the_past_uses_the_zones_rules_of_that_time(order):
    mexico = Task(noop, "0 9 * * *", timezone="America/Mexico_City")
    handler = CronHandler([("utc", Task(noop, "0 15 * * *")), ("mexico", mexico)][::order])
    runs = simulate(handler, datetime(2021, 7, 1), datetime(2021, 7, 2))
    assert [(run.task, run.scheduled_at.hour) for run in runs] == [("mexico", 14), ("utc", 15)]


@pytest.mark.parametrize("seconds", [0, 0.001, 1, 3600, 86400])
def test_driven_by_is_checked_for_today_while_a_workers_clock_says_1970(seconds):
    async def build(driver):
        # In 1970 Singapore was 7.5 hours ahead of UTC. It is 8 now.
        tasks = {"a": Task(noop, "0 9 * * *", timezone="Asia/Singapore")}
        return CronHandler(tasks, driven_by=[driver])

    during_imports = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)
    assert list(run_virtual(build("0 1 * * *"), during_imports).tasks) == ["a"]
    with pytest.raises(ValidationError, match="doesn't cover"):
        run_virtual(build("30 1 * * *"), during_imports)


@pytest.mark.parametrize("seconds", [0, 1])
def test_triggers_are_proposed_for_today_while_a_workers_clock_says_1970(seconds):
    async def propose():
        tasks = {"a": Task(noop, "0 9 * * *", timezone="Asia/Singapore")}
        return CronHandler(tasks).triggers("cloudflare")

    assert run_virtual(propose(), datetime.fromtimestamp(seconds, UTC)) == ["0 1 * * *"]
