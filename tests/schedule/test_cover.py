import random
from datetime import UTC, datetime
from itertools import islice

import pytest

from cronroute.errors import ValidationError
from cronroute.schedule import is_valid_cron, parse_cron
from cronroute.schedule.compare import first_uncovered, propose_triggers
from cronroute.schedule.parse.dialects import DIALECTS
from cronroute.schedule.search.changes import year_start
from tests.schedule import oracle

BERLIN = "TZ=Europe/Berlin "
ZONES = ["UTC", "Asia/Tokyo", "Asia/Kathmandu", "Asia/Gaza", *oracle.AWKWARD_ZONES]


@pytest.mark.parametrize(
    ("texts", "limit", "expected"),
    [
        ([], 3, []),
        (["0 9 * * 1-5"], None, ["0 9 * * MON-FRI"]),
        (["0 8 * * 5#3"], None, ["0 8 * * FRI#3"]),
        (["0 0 1 * MON"], None, ["0 0 * * MON", "0 0 1 * *"]),
        (["0 9 * * *", "0 17 * * *"], None, ["0 9,17 * * *"]),
        ([BERLIN + "*/5 * * * *", "0 9 * * MON"], None, ["*/5 * * * *"]),
        (["TZ=Asia/Tokyo 0 8 * * MON"], None, ["0 23 * * SUN"]),
        (["TZ=Asia/Tokyo 0 0 1 * *"], None, ["0 15 L * *"]),
        ([BERLIN + "0 9 * * 1-5"], 1, ["0 7,8 * * MON-FRI"]),
        ([BERLIN + "30 2 * * *"], 3, ["30 0 * 3-10 *", "30 1 * 1-3,10-12 *", "0 1 * 3 SUNL"]),
        (["*/10 * * * *", "5 3 * * *", "5 4 * * SUN"], 2, ["*/10 * * * *", "5 3,4 * * *"]),
    ],
)
def test_proposals(texts, limit, expected):
    assert propose_triggers(map(parse_cron, texts), "cloudflare", limit) == expected


def test_they_are_in_the_platforms_spelling():
    assert propose_triggers([parse_cron("0 9 * * 1")], "aws", 1) == ["cron(0 9 ? * MON *)"]
    assert propose_triggers([parse_cron("*/20 0 9 * * *")], "quartz", 1) == ["*/20 0 9 * * ?"]
    assert propose_triggers([parse_cron("0 0 L * *")], "crontab", 1) == ["0 0 28-31 * *"]


def assert_covered(schedules, dialect, limit):
    texts = propose_triggers(schedules, dialect, limit)
    assert limit is None or len(texts) <= limit
    drivers = [parse_cron(text, dialect=dialect) for text in texts]
    for schedule in schedules:
        for year in (2026, 2070):
            assert first_uncovered(schedule, drivers, year_start(year)) is None, schedule
        for run in islice(schedule.iter(datetime(2027, 3, 27, tzinfo=UTC)), 20):
            assert any(driver.matches(run.astimezone(UTC)) for driver in drivers), schedule
    return texts


@pytest.mark.parametrize("dialect", DIALECTS)
def test_three_triggers_cover_fifty_schedules_in_mixed_zones(dialect):
    rng, schedules = random.Random(dialect), []
    while len(schedules) < 50:
        dates = " ".join(oracle.random_expression(rng).split()[-3:])
        text = f"{rng.choice([0, 0, 15, 30, '*/20'])} {rng.choice([0, 1, 2, 3, 9, 23])} {dates}"
        if is_valid_cron(text):
            schedules.append(parse_cron(text, timezone=rng.choice(ZONES)))
    texts = assert_covered(schedules, dialect, 3)
    assert propose_triggers(schedules[::-1], dialect, 3) == texts


@pytest.mark.parametrize("limit", [None, 1, 2])
def test_each_schedule_alone_is_covered(limit):
    rng = random.Random(limit or 0)
    for text in filter(is_valid_cron, (oracle.random_expression(rng) for _ in range(25))):
        schedule = parse_cron(text, timezone=rng.choice(ZONES))
        dialects = (
            list(DIALECTS) if schedule.seconds == (0,) else ["standard", "quartz", "croniter"]
        )
        assert_covered([schedule], rng.choice(dialects), limit)


def test_more_schedules_than_can_be_paired():
    texts = [f"{n % 60} {n % 23} {n % 28 + 1} {n % 11 + 1} *" for n in range(600)]
    assert_covered([parse_cron(text) for text in texts], "aws", 5)


@pytest.mark.parametrize("limit", [0, -1, 1.5, "3", True])
def test_a_bad_limit(limit):
    with pytest.raises(ValidationError, match="limit is a whole number"):
        propose_triggers([], "aws", limit)


def test_seconds_need_a_dialect_that_has_them():
    with pytest.raises(ValidationError, match=r"\*/30 \* .*cloudflare triggers have no seconds"):
        propose_triggers([parse_cron("*/30 * * * * *")], "cloudflare", 3)
