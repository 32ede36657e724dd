"""What the builder makes, checked by its runs and not by its text."""

import random
from datetime import UTC, date, datetime, time, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

import pytest

from cronroute import cron, parse_cron

FRIDAY = datetime(2027, 1, 1, tzinfo=UTC)
BERLIN = ZoneInfo("Europe/Berlin")
every, on = cron().every, cron().on


@pytest.mark.parametrize(
    ("builder", "runs"),
    [
        (every(90).minutes(), "01-01 01:30, 01-01 03:00, 01-01 04:30"),
        (every(5).hours().starting("2027-01-04 21:00"), "01-04 21:00, 01-05 02:00, 01-05 07:00"),
        (every(2).days().at(9).starting("2027-01-30"), "01-30 09:00, 02-01 09:00, 02-03 09:00"),
        (every(2).days().starting(date(2027, 1, 30)).at(9), "01-30 09:00, 02-01 09:00"),
        (every(2).days().at(9, 30).starting("2027-01-30T10:00"), "02-01 09:30, 02-03 09:30"),
        (every(2).weeks().starting("2027-01-04T09:00"), "01-04 09:00, 01-18 09:00, 02-01 09:00"),
        (
            every(2).weeks().on().monday().friday().at(9).starting("2027-01-02"),
            "01-04 09:00, 01-08 09:00, 01-18 09:00, 01-22 09:00",
        ),
        (every().weekend().at(9).starting("2027-03-01"), "03-06 09:00, 03-07 09:00, 03-13 09:00"),
        (cron().at("17:00", "8:30").on_weekdays(), "01-01 08:30, 01-01 17:00, 01-04 08:30"),
        (cron().at(9, "17:15"), "01-01 09:00, 01-01 17:15, 01-02 09:00"),
        (every(15).minutes().at_minute(20), "01-01 00:05, 01-01 00:20, 01-01 00:35, 01-01 00:50"),
        (every().hour().at_minute(5, 20), "01-01 00:05, 01-01 00:20, 01-01 01:05"),
        (
            every(2).hours().at_minute(15).between("9:30", 13),
            "01-01 10:15, 01-01 12:15, 01-02 10:15",
        ),
        (
            every(4).hours().on_weekdays().between(22, 6),
            "01-01 02:00, 01-01 22:00, 01-02 02:00, 01-04 22:00",
        ),
        (on().first_weekday().in_months("may", "aug"), "05-03 00:00, 08-02 00:00"),
        (on().nearest_weekday(16), "01-15 00:00, 02-16 00:00"),
        (on().first("mondays").at(9), "01-04 09:00, 02-01 09:00, 03-01 09:00"),
        (on().day(15, "last"), "01-15 00:00, 01-31 00:00, 02-15 00:00, 02-28 00:00"),
        (on().days_before_end(3), "01-28 00:00, 02-25 00:00, 03-28 00:00, 04-27 00:00"),
        (every().quarter().at(6), "01-01 06:00, 04-01 06:00, 07-01 06:00"),
        (every().quarter().on().last("fri"), "03-26 00:00, 06-25 00:00, 09-24 00:00"),
        (every().year().on().last_day(), "12-31 00:00, 12-31 00:00"),
        (every().year().on().day(25).in_months("dec").at(8), "12-25 08:00, 12-25 08:00"),
        (cron(timezone="Asia/Tokyo").every().monday().at(9), "01-04 00:00, 01-11 00:00"),
        (
            every(2).weeks().starting(datetime(2027, 3, 15, 9, tzinfo=BERLIN)),
            "03-15 08:00, 03-29 07:00",
        ),
        (
            every(2).weeks().starting("2027-03-15T08:00Z").in_timezone(BERLIN),
            "03-15 08:00, 03-29 07:00",
        ),
    ],
)
def test_first_runs(builder, runs):
    expected = runs.split(", ")
    found = islice(parse_cron(builder).iter(FRIDAY), len(expected))
    assert [f"{run.astimezone(UTC):%m-%d %H:%M}" for run in found] == expected


@pytest.mark.parametrize(
    "builder",
    [
        cron().once("2027-06-01T09:00Z"),
        cron().once(" 2027-06-01 11:00+02:00 "),
        cron().once(date(2027, 6, 1)).at("11 am").in_timezone("Europe/Berlin"),
        cron().once(datetime(2027, 6, 1, 11, 0, 0, 999, tzinfo=BERLIN)),
    ],
)
def test_once(builder):
    assert list(parse_cron(builder).iter(FRIDAY)) == [datetime(2027, 6, 1, 9, tzinfo=UTC)]


def test_any_window_runs_as_a_walk_through_each_chosen_day_would():
    rng = random.Random(1)
    names = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
    week_end = FRIDAY + timedelta(days=7)
    for _ in range(300):
        step = rng.choice([5, 7, 15, 20, 30, 45, 60, 90, 120, 180, 300])
        start, end = rng.sample(range(0, 1440, rng.choice([1, 15, 60])), 2)
        inclusive, days = rng.random() < 0.5, rng.sample(names, rng.choice([1, 3, 7]))
        edges = time(*divmod(start, 60)), time(*divmod(end, 60))
        builder = every(step).minutes().between(*edges, inclusive=inclusive)
        if len(days) < 7:
            builder = builder.on_days(*days)
        midnights = [FRIDAY + timedelta(days=n) for n in range(-1, 7)]
        walked = [
            midnight + timedelta(minutes=minute)
            for midnight in midnights
            if names[midnight.weekday()] in days
            for minute in range(start, end + 1440 * (end < start) + inclusive, step)
        ]
        expected = [run for run in walked if FRIDAY <= run < week_end]
        assert list(parse_cron(builder).between(FRIDAY, week_end)) == expected, builder


def test_any_times_of_day_run_at_just_those():
    rng = random.Random(2)
    for _ in range(200):
        picks = range(rng.randint(1, 8))
        times = {time(rng.randrange(4), rng.randrange(3), rng.randrange(2)) for _ in picks}
        runs = parse_cron(cron().at(*times)).between(FRIDAY, FRIDAY + timedelta(days=1))
        assert [run.time() for run in runs] == sorted(times)


@pytest.mark.parametrize(
    ("builder", "gap"),
    [
        (every(10).seconds(), 10),
        (every().minute(), 60),
        (every(15).minutes(), 900),
        (every(2).hours(), 7200),
        (every().day().at(2), 86400),
        (every().week(), 7 * 86400),
    ],
)
def test_spread_keeps_the_interval_and_moves_with_the_seed(builder, gap):
    firsts = set()
    for seed in "abcdefgh":
        first, second = islice(parse_cron(builder.spread(), seed=seed).iter(FRIDAY), 2)
        assert (second - first).total_seconds() == gap
        firsts.add(first)
    assert len(firsts) >= 3
