import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from cronroute.schedule import is_valid_cron, parse_cron
from cronroute.schedule.bits import members
from cronroute.schedule.compare import (
    ever_together,
    first_uncovered,
    overlap,
    together_only_part_of_year,
)
from cronroute.schedule.search.changes import year_start
from cronroute.schedule.timetable import timetable
from tests.schedule import oracle
from tests.schedule.sizes import size

BERLIN = "TZ=Europe/Berlin "
NOW = year_start(2027)


def runs_in(schedule, year):
    start, end = datetime(year, 1, 1, tzinfo=UTC), datetime(year + 1, 1, 1, tzinfo=UTC)
    return [int(run.timestamp()) for run in parse_cron(schedule).between(start, end)]


@pytest.mark.parametrize("name", oracle.AWKWARD_ZONES)
@pytest.mark.parametrize("year", [2011, 2027])
def test_a_timetable_holds_the_runs_that_a_search_finds(name, year):
    zone, rng = ZoneInfo(name), random.Random(name)
    for change in oracle.clock_changes(zone, year, year) * size(quick=1, full=4):
        schedule = parse_cron(oracle.expression_near(rng, zone, change), timezone=zone)
        unit = 60 if schedule.seconds == (0,) else 1
        listed = {
            year_start(year - 1) + day * 86400 + time
            for times, days in timetable(
                schedule._form, zone, range(year - 1, year + 2), unit
            ).items()
            for seconds in [[n * unit for n in members(times)]]
            for day in members(days >> 360 << 360 & (1 << 735) - 1)
            for time in seconds
        }
        inside = sorted(t for t in listed if year_start(year) <= t < year_start(year + 1))
        assert inside == runs_in(schedule, year), schedule


@pytest.mark.parametrize(
    ("texts", "together"),
    [
        (["0 * * * *", "30 * * * *"], False),
        (["0 * * * *", "*/15 9 * * MON"], True),
        (["*/2 * * * * *", "1/2 * * * * *"], False),
        (["*/2 * * * * *", "1/3 * * * * *"], True),
        ([BERLIN + "0 12 * * MON", "TZ=America/New_York 0 * * * TUE"], False),
        (["TZ=Asia/Tokyo 0 8 * * TUE", "0 23 * * MON"], True),
        ([BERLIN + "0 14 * * *", "TZ=America/New_York 0 9 * * *"], True),  # some weeks in March
        ([BERLIN + "0 14 * 7 *", "TZ=America/New_York 0 9 * * *"], False),
        ([BERLIN + "30 2 * * *", "0 * * * *"], True),  # when the gap moves it
        ([BERLIN + "30 */2 * * *", "0 * * * *"], False),
        (["0 0 29 2 *", "0 0 * * MON"], True),
        (["0 0 * * 1,2", "0 0 * * 2,3", "0 0 * * 1,3"], False),
        (["0 0 0 * * * 2150", "0 0 13 * +FRI"], True),
        (["0 0 0 * * * 2020", "@daily"], True),
        (["0 0 0 * * * 2030", "0 0 0 * * * 2031"], False),
        (["0 0 0 * * * 2027", "0 0 29 2 *"], False),
        (["0 0 0 * * * 2030", "TZ=Asia/Tokyo 0 0 8 1 1 * 2031"], False),
        (["0 0 23 * * * 2030", "TZ=Asia/Tokyo 0 0 8 1 1 * 2031"], True),
        (["@daily"], True),
        (["@every 3601s", "@every 3607s"], True),
        (["@every 3602s", "@every 3606s from 2027-01-01T00:00:01"], False),  # even and odd
        (["@every 3602s; 1 0 9 * * *", "@every 3606s from 2027-01-01T00:00:01"], True),
        (["@every 97s", "@every 89s", "@every 83s"], True),
    ],
)
def test_ever_together(texts, together):
    schedules = [parse_cron(text) for text in texts]
    assert ever_together(schedules) is ever_together(schedules[::-1]) is together


@pytest.mark.parametrize(
    ("text", "drivers", "expected"),
    [
        ("*/15 * * * *", ["*/5 * * * *"], None),
        ("@every 7202s", ["@every 3601s"], None),
        ("*/15 * * * *", ["0,30 * * * *", "15,45 * * * *"], None),
        ("*/15 * * * *", ["0,15,30 * * * *"], "2027-01-01T00:45"),
        ("@daily", [], "2027-01-02T00:00"),
        ("*/30 * * * * *", ["* * * * *"], "2027-01-01T00:00:30"),
        (BERLIN + "0 9 * * *", ["0 8 * * *"], "2027-03-28T07:00"),
        (BERLIN + "30 2 * * *", ["30 * * * *"], "2027-03-28T01:00"),
        (BERLIN + "30 2 * * *", [BERLIN + "30 2 * * *"], None),
        ("0 * * * *", [BERLIN + "0 0-23 * * *"], "2027-10-31T01:00"),
        ("0 0 29 2 *", ["0 0 * * 0,2-6"], "2044-02-29T00:00"),
        ("@yearly", ["0 0 0 * * * 2027-2150"], "2151-01-01T00:00"),
        ("0 0 0 1 1 * 2190", ["@hourly"], None),
        ("0 5 0 1 1 * 2190", ["@hourly"], "2190-01-01T00:05"),
        ("0 5 0 1 1 * 2020", ["@hourly"], None),
    ],
)
def test_first_uncovered(text, drivers, expected):
    found = first_uncovered(parse_cron(text), [parse_cron(driver) for driver in drivers], NOW)
    assert found == (expected and datetime.fromisoformat(expected + "Z").timestamp())


def test_both_agree_with_a_walk_over_runs():
    rng = random.Random(1)
    zones = ["UTC", "Asia/Kathmandu", *oracle.AWKWARD_ZONES]
    for _ in range(size(quick=15, full=120)):
        texts = [oracle.random_expression(rng, seconds=False) for _ in range(3)]
        first, *others = (
            parse_cron(text, timezone=rng.choice(zones)) for text in filter(is_valid_cron, texts)
        )
        after = NOW + rng.randrange(10**7)
        start = datetime.fromtimestamp(after + 1, UTC)
        runs = [int(run.timestamp()) for run in first.between(start, start + timedelta(10))]
        due = [[other.matches_timestamp(run) for other in others] for run in runs]
        alone = [run for run, flags in zip(runs, due, strict=True) if not any(flags)]
        found = first_uncovered(first, others, after)
        assert found == alone[0] if alone else found is None or found > after + 10 * 86400
        assert ever_together([first, *others]) or not any(map(all, due))


@pytest.mark.parametrize(
    ("texts", "part_of_year"),
    [
        (["@every 24h", "TZ=Europe/London 0 0 * * *"], True),
        (["@every 2h", BERLIN + "0 9 * * *"], True),
        (["@every 7h", BERLIN + "0 9 * * *"], False),
        (["@every 90m; 5 4 * * *", "@every 7m", BERLIN + "0 * * * *"], False),
    ],
)
def test_a_walk_over_days_agrees_with_the_timetables(texts, part_of_year, monkeypatch):
    first, *others = schedules = [parse_cron(text) for text in texts]

    def answers():
        gaps = [first_uncovered(first, others, NOW + later) for later in (0, 86399, 10**7)]
        return together_only_part_of_year(schedules), ever_together(schedules), gaps

    by_timetable = answers()
    monkeypatch.setattr(overlap, "has_large_timetable", lambda form: True)
    assert answers() == by_timetable
    assert by_timetable[:2] == (part_of_year, True)
