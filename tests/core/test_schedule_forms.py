"""Lists, `@every`, `@at` and `H`, through the handler, in every way that it can be driven."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from cronroute import (
    CronHandler,
    NoMoreRuns,
    Task,
    Tick,
    UnroutedTick,
    ValidationError,
    cron,
    parse_cron,
)
from cronroute.stores import MemoryStore
from cronroute.testing import simulate
from cronroute.testing.virtual_time import run_virtual
from tests.support import Fleet, noop, statuses, tick, until, virtual

OK, SKIPPED = "succeeded", "skipped"
BERLIN = ZoneInfo("Europe/Berlin")
SPRING, AUTUMN = datetime(2027, 3, 27, 22, tzinfo=UTC), datetime(2027, 10, 30, 22, tzinfo=UTC)
SPAN = timedelta(hours=6)  # Berlin's clocks change three hours in, at 01:00 UTC

TASKS = {
    "list": ["30 1 * * *", "0,30 2 * * *", "0 5 * * *"],
    "real time": "@every 90m",
    "anchored": "@every 100m from 2027-03-27T23:10",
    "wall time": "@every 7d from 2027-03-21T02:30",
    "once": "@at 2027-03-28T02:30; @at 2027-10-31T02:30",
    "hashed": "H 4 * * *",
}
HASHED = parse_cron("H 4 * * *", seed="hashed").next(SPRING).minute

# In minutes from the start, worked out by hand. Berlin is then at 23:00 in spring, 00:00 in autumn.
EXPECTED = {
    SPRING: {
        "list": [150, 180, 300],
        "real time": [30, 120, 210, 300],
        "anchored": [10, 110, 210, 310],
        "wall time": [180],
        "once": [180],
        "hashed": [240 + HASHED],
    },
    AUTUMN: {
        "list": [90, 120, 150],
        "real time": [30, 120, 210, 300],
        "anchored": [30, 130, 230, 330],
        "wall time": [150],
        "once": [150],
        "hashed": [300 + HASHED],
    },
}


def handler_of(names=TASKS, **options):
    return CronHandler({n: Task(noop, TASKS[n]) for n in names}, timezone=BERLIN, **options)


def minutes_by_task(runs, start):
    found = {}
    for run in sorted(runs, key=lambda run: run.scheduled_at):
        if run.status == OK:
            found.setdefault(run.task, []).append((run.scheduled_at - start).total_seconds() / 60)
    return found


def instants(schedule, start):
    moment = start - timedelta(seconds=1)
    try:
        while (moment := schedule.next(moment).astimezone(UTC)) < start + SPAN:
            yield moment
    except NoMoreRuns:
        return


async def runs_of(handler, ticks):
    return [run for each in ticks for run in (await handler(each)).all_runs()]


SEASONS = pytest.mark.parametrize("start", [SPRING, AUTUMN], ids=["spring", "autumn"])


@SEASONS
def test_simulated(start):
    assert minutes_by_task(simulate(handler_of(), start, start + SPAN), start) == EXPECTED[start]


@SEASONS
def test_served_by_three_replicas(start):
    async def serve():
        fleet = Fleet(timezone=BERLIN)
        for name, schedule in TASKS.items():
            fleet.add(name, schedule)
        replica, *_ = [fleet.serve() for _ in range(2)]
        await until(seconds=SPAN.total_seconds() - 1)
        assert len(fleet.calls) == sum(map(len, EXPECTED[start].values()))
        return await replica.handler.history()

    assert minutes_by_task(run_virtual(serve(), start), start) == EXPECTED[start]


@SEASONS
def test_under_ticks_without_cron(start):
    ticks = [Tick(at=start + timedelta(minutes=n)) for n in range(360)]
    runs = run_virtual(runs_of(handler_of(), ticks), start)
    assert minutes_by_task(runs, start) == EXPECTED[start]


@SEASONS
@pytest.mark.parametrize("name", TASKS)
def test_under_the_ticks_of_its_own_parts(name, start):
    handler = handler_of([name])
    parts = handler.tasks[name].schedule.parts
    ticks = [Tick(at=at, cron=part) for part in parts for at in instants(part, start)]
    runs = run_virtual(runs_of(handler, ticks), start)
    assert minutes_by_task(runs, start) == {name: EXPECTED[start][name]}


@SEASONS
@pytest.mark.parametrize(("dialect", "limit"), [("standard", None), ("cloudflare", 3)])
@pytest.mark.parametrize("names", [list(TASKS), ["real time"], ["once", "wall time"]], ids=str)
def test_driven_by_the_triggers_that_it_proposes(names, dialect, limit, start):
    async def drive():
        drivers = [
            parse_cron(t, dialect=dialect) for t in handler_of(names).triggers(dialect, limit)
        ]
        assert len(drivers) <= (limit or 100)
        ticks = [Tick(at=at, cron=each) for each in drivers for at in instants(each, start)]
        return await runs_of(handler_of(names, driven_by=drivers), ticks)

    runs = run_virtual(drive(), SPRING - timedelta(days=30))
    assert minutes_by_task(runs, start) == {name: EXPECTED[start][name] for name in names}


@SEASONS
@pytest.mark.parametrize("coalesce", [True, False])
def test_caught_up(coalesce, start):
    async def wake_up_late():
        tasks = {n: Task(noop, s, catch_up="1d", coalesce=coalesce) for n, s in TASKS.items()}
        handler = CronHandler(tasks, timezone=BERLIN, store=MemoryStore())
        await handler(Tick())
        await until(minutes=359)
        return (await handler(Tick())).all_runs()

    expected = {name: times[-1:] if coalesce else times for name, times in EXPECTED[start].items()}
    assert minutes_by_task(run_virtual(wake_up_late(), start), start) == expected


def stacked(*schedules, **options):
    handler = CronHandler(**options)
    for schedule in reversed(schedules):
        handler.task(schedule, name="a")(noop)
    return handler


@pytest.mark.parametrize(
    "make",
    [
        lambda *parts: CronHandler({"a": Task(noop, list(parts))}),
        lambda *parts: CronHandler({"a": Task(noop, "; ".join(parts))}),
        stacked,
    ],
    ids=["list", "text", "decorators"],
)
@virtual
async def test_each_parts_tick_runs_it_and_the_first_owns_a_shared_instant(make):
    first, second = "*/20 * * * *", "*/15 * * * *"
    handler = make(first, second)
    handler.add("b", Task(noop, after="a"))
    for part, minute, status in [
        (first, 20, OK),
        (second, 15, OK),
        (first, 0, OK),
        (second, 0, SKIPPED),
        (f"{first}; {second}", 0, OK),
    ]:
        assert statuses(await handler(tick(part, minutes=minute))) == {"a": status, "b": status}
    with pytest.raises(UnroutedTick):
        await handler(tick("*/5 * * * *"))


@virtual
async def test_a_parts_tick_also_runs_the_tasks_that_have_only_that_part():
    handler = stacked("*/20 * * * *", "*/15 * * * *")
    handler.add("plain", Task(noop, "0,15,30,45 * * * *"))
    assert statuses(await handler(tick("*/15 * * * *"))) == {"a": SKIPPED, "plain": OK}


@virtual
async def test_an_interval_that_cron_can_say_takes_that_expressions_tick():
    handler = CronHandler({"a": Task(noop, "@every 15m"), "b": Task(noop, "*/15 * * * *")})
    assert statuses(await handler(tick("*/15 * * * *"))) == {"a": OK, "b": OK}


@pytest.mark.parametrize(
    "schedule",
    ["H H * * *", ["H 3 * * *", "H(0-29) 15 * * *"], cron().every().hour().spread()],
    ids=str,
)
def test_a_tasks_name_is_its_seed(schedule):
    task = Task(noop, schedule, timezone="Europe/Berlin")
    handler = CronHandler({f"t{n}": task for n in range(20)})
    handler.task(schedule, name="decorated", timezone="Europe/Berlin")(lambda: None)
    handler.replace("t0", handler.tasks["t1"])
    for name, bound in handler.tasks.items():
        assert bound.schedule == parse_cron(schedule, seed=name, timezone="Europe/Berlin")
    assert len({bound.schedule for bound in handler.tasks.values()}) > 10


def test_stacked_decorators_seed_each_part_with_the_name():
    parts = ["H 3 * * *", "H 15 * * *"]
    assert stacked(*parts).tasks["a"].schedule == parse_cron(parts, seed="a", timezone="UTC")


def test_stacked_decorators_share_a_zone_that_one_of_them_gives():
    for zones in ([{"timezone": BERLIN}, {}], [{}, {"timezone": BERLIN}]):
        handler = CronHandler()
        handler.task("0 9 * * *", **zones[0])(handler.task("0 17 * * *", **zones[1])(noop))
        assert str(handler.tasks["noop"].schedule) == "CRON_TZ=Europe/Berlin 0 9 * * *; 0 17 * * *"


@virtual
async def test_a_one_off_runs_once_and_a_past_one_never():
    fleet = Fleet()
    fleet.add("soon", "@at 2027-01-04T10:02")
    fleet.add("then", after="soon")
    fleet.add("past", "@at 2027-01-04T09:59")
    for minute in (3, 6):
        replica = fleet.serve()
        await until(minutes=minute)
        await replica.stop()
    assert [(call.task, call.minute) for call in fleet.calls] == [("soon", 2), ("then", 2)]
    assert fleet.heard == []


@virtual
async def test_after_joins_forms_at_the_instants_that_they_share():
    handler = CronHandler({"a": Task(noop, "@every 90m"), "b": Task(noop, "@every 2h", after="a")})
    handler.add("join", Task(noop, after=["a", "b"]))
    assert [list(await handler(tick(minutes=n))) for n in (0, 30, 120)] == [
        ["b"],
        ["a"],
        ["a", "b", "join"],
    ]
    with pytest.raises(ValidationError, match="never due together"):
        handler.add("c", Task(noop, "@at 2027-01-04T10:31", after="a"))


@pytest.mark.parametrize(
    "schedule", ["@every 90s", "@at 2027-01-04T10:00:30", "0 9 * * *; @every 7s"]
)
@virtual
async def test_a_form_that_needs_seconds_is_not_silently_dropped_by_a_minutes_tick(schedule):
    with pytest.raises(ValidationError, match="whole minute"):
        await CronHandler({"a": Task(noop, schedule)})(tick())


@pytest.mark.parametrize(
    "schedule", ["@every 45m", "@at 2027-06-01T09:10", "0 9 * * *; 10 9 * * *", "H(1-29) * * * *"]
)
@virtual
async def test_a_form_that_the_drivers_miss_is_refused(schedule):
    with pytest.raises(ValidationError, match="doesn't cover"):
        CronHandler({"a": Task(noop, schedule)}, driven_by=["*/30 * * * *"])
