from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cronroute import CronHandler, Task, Tick, UnroutedTick, ValidationError, parse_cron
from cronroute.testing import awkward_instants, schedules
from tests.support import HOURLY, MINUTELY, START, at, noop, statuses, tick, virtual


def handler_of(schedules, **options):
    return CronHandler({name: Task(noop, s) for name, s in schedules.items()}, **options)


@virtual
async def test_a_tick_runs_the_tasks_that_mean_the_same():
    handler = handler_of({"a": "*/15 * * * *", "b": "0,15,30,45 * * * *", "c": HOURLY})
    assert list(await handler(tick("0-59/15 * * * *"))) == ["a", "b"]
    assert list(await handler(tick("@hourly"))) == ["c"]
    assert sorted(await handler(tick())) == ["a", "b", "c"]
    assert len(await handler(tick(minutes=1))) == 0


@pytest.mark.parametrize(
    ("schedule", "cron", "seconds", "expected"),
    [
        (HOURLY, HOURLY, 1800, 0),
        (HOURLY, HOURLY, -5, 0),
        (HOURLY, HOURLY, -5.1, -3600),
        (MINUTELY, None, 54.9, 0),
        (MINUTELY, None, 55, 60),
        ("*/4 * * * * *", "*/4 * * * * *", 1.9, 0),
        ("*/4 * * * * *", "*/4 * * * * *", 2, 0),
        ("*/4 * * * * *", "*/4 * * * * *", 2.1, 4),
    ],
)
def test_a_ticks_instant(schedule, cron, seconds, expected):
    report = handler_of({"a": schedule}).run_sync(tick(cron, seconds=seconds))
    assert report["a"].scheduled_at == at(seconds=expected)


@virtual
async def test_a_tick_defaults_to_now_and_a_naive_time_is_utc():
    assert Tick().at == Tick(at=START.replace(tzinfo=None)).at == START


def test_a_minutes_tick_is_refused_when_a_task_needs_seconds():
    handler = handler_of({"fine": "*/10 * * * * *", "a": HOURLY})
    with pytest.raises(ValidationError, match="'fine' runs at"):
        handler.run_sync(tick())
    handler.remove("fine")
    assert list(handler.run_sync(tick())) == ["a"]


@pytest.mark.parametrize(
    ("task", "zone", "cron", "message"),
    [
        (HOURLY, "UTC", "5 * * * *", r"This handler has: '0 \* \* \* \*'"),
        ("0 9 * * *", "Europe/Berlin", "0 9 * * *", "spelled the same.*Europe/Berlin"),
        ("0 9 * * 1-5", "UTC", parse_cron("0 9 * * 1-5", dialect="cloudflare"), "Sunday as"),
        ("0 9 * * 5L", "UTC", parse_cron("0 9 * * 5L", dialect="cloudflare"), "Sunday as"),
        ("0 9 * * 7", "UTC", parse_cron("0 9 * * 7", dialect="cloudflare"), "Sunday as"),
    ],
)
def test_an_unknown_tick_is_explained(task, zone, cron, message):
    with pytest.raises(UnroutedTick, match=message):
        handler_of({"a": task}, timezone=zone).run_sync(tick(cron))


def test_on_no_match_takes_an_unknown_tick():
    seen = []

    async def note(unknown):
        seen.append(unknown.cron)

    for callback in (note, lambda unknown: seen.append(unknown.cron)):
        assert handler_of({"a": HOURLY}, on_no_match=callback).run_sync(tick(MINUTELY)).ok
    assert seen == [MINUTELY, MINUTELY]


def test_a_schedule_that_is_the_same_in_utc_takes_a_utc_tick():
    handler = handler_of({"a": "*/5 * * * *"}, timezone="Europe/Berlin")
    assert list(handler.run_sync(tick("*/5 * * * *"))) == ["a"]


@virtual
async def test_one_tick_runs_joined_tasks_of_different_expressions():
    handler = CronHandler(
        {
            "z": Task(noop, HOURLY),
            "m": Task(noop, "*/30 * * * *"),
            "join": Task(noop, MINUTELY, after=["z", "m"]),
            "last": Task(noop, after="join"),
            "alone": Task(noop, MINUTELY),
        }
    )
    assert list(await handler(tick("*/30 * * * *"))) == ["m", "z", "join", "last"]
    assert statuses(await handler(tick(HOURLY))) == {"z": "skipped"}
    report = await handler(tick(MINUTELY))
    assert statuses(report) == {"alone": "succeeded", "join": "skipped", "last": "skipped"}
    assert report["join"].reason == "it runs with 'm', on the tick of '*/30 * * * *'"
    assert set(statuses(await handler(tick(MINUTELY, minutes=1))).values()) == {"succeeded"}


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(schedules(), min_size=1, max_size=6), awkward_instants())
def test_the_router_finds_exactly_what_is_due(found, moment):
    handler = handler_of({"gone": "7 7 * * *", "t0": found[0]})
    router = handler._dispatcher.router
    handler.remove("gone")
    for n, schedule in enumerate(found[1:], 1):
        handler.add(f"t{n}", Task(noop, schedule))
    for schedule in found:
        instant = schedule.next_timestamp(int(moment.timestamp()) - 1) or 0
        due = {name for bucket in router._due(instant) for name in bucket.nodes}
        assert due == {f"t{n}" for n, s in enumerate(found) if s.matches_timestamp(instant)}


def test_a_run_in_the_gap_comes_at_the_jump():
    handler = handler_of({"a": "30 2 * * *"}, timezone="Europe/Berlin")
    assert list(handler.run_sync(Tick(at=datetime(2027, 3, 28, 1, tzinfo=UTC)))) == ["a"]


@pytest.mark.parametrize("start", [datetime(2027, 3, 12), datetime(2027, 10, 29)])
@virtual
async def test_three_triggers_drive_fifty_tasks_once_each(start):
    zones = ["Europe/Berlin", "America/New_York", "Asia/Kolkata", "Australia/Lord_Howe", "UTC"]
    texts = ["30 2 * * *", "0 9 * * MON-FRI", "15 */6 * * *", "0 0 L * *", "45 1 * * SUN"]
    texts += ["0 * * * *", "0 3 1,15 * *", "30 1 * * *", "0 0 * * *", "10 23 * * SAT"]
    wanted = {f"{z} {t}": parse_cron(t, timezone=z) for z in zones for t in texts}
    proposed = handler_of(wanted).triggers("cloudflare", limit=3)
    drivers = [parse_cron(text, dialect="cloudflare") for text in proposed]
    assert len(drivers) <= 3
    handler = handler_of(wanted, driven_by=drivers)
    start = start.replace(tzinfo=UTC)
    end = start + timedelta(days=18)
    ran = Counter()
    for driver in drivers:
        for instant in driver.between(start, end):
            report = await handler(Tick(at=instant + timedelta(seconds=3), cron=driver))
            ran.update((r.task, r.scheduled_at) for r in report.values() if r.status == "succeeded")
    due = [(name, t.astimezone(UTC)) for name, s in wanted.items() for t in s.between(start, end)]
    assert ran == Counter(due)


@virtual
async def test_the_first_driver_owns_a_shared_instant():
    handler = handler_of({"a": HOURLY}, driven_by=["*/30 * * * *", HOURLY])
    assert statuses(await handler(tick("*/30 * * * *"))) == {"a": "succeeded"}
    assert statuses(await handler(tick(HOURLY))) == {"a": "skipped"}
    with pytest.raises(UnroutedTick, match="not in driven_by"):
        await handler(tick(MINUTELY))


@pytest.mark.parametrize("dialect", ["standard", "crontab", "quartz", "aws", "cloudflare"])
def test_driven_by_takes_what_triggers_gives(dialect):
    tasks = {"a": "0 9 * * MON"}
    handler = handler_of(tasks, driven_by=handler_of(tasks).triggers(dialect))
    assert list(handler.run_sync(tick("0 9 * * 1"))) == ["a"]


@virtual
async def test_a_task_that_no_driver_covers_is_refused():
    with pytest.raises(ValidationError, match=r"doesn't cover 'a'.*2027-01-05 03:30:00 UTC"):
        handler_of({"a": "0 9 * * *"}, timezone="Asia/Kolkata", driven_by=[HOURLY])
    handler = handler_of({"a": HOURLY}, driven_by=HOURLY)
    with pytest.raises(ValidationError, match="triggers"):
        handler.add("b", Task(noop, MINUTELY))
    assert list(handler.tasks) == ["a"]
