"""A slow second opinion that shares no code with the engine: it walks UTC minute by minute."""

import calendar
from bisect import bisect_left, bisect_right
from datetime import UTC, date, datetime, timedelta
from functools import cache

from cronroute import NoMoreRuns

MINUTE = timedelta(minutes=1)
WEEKDAYS = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"]
AWKWARD_ZONES = [
    "Europe/Berlin",
    "America/New_York",
    "Australia/Lord_Howe",  # half an hour
    "Pacific/Chatham",  # at 02:45
    "America/Santiago",  # repeats the day's last hour
    "America/Havana",  # two midnights
    "America/Nuuk",  # skips the day's last hour
    "Europe/Dublin",  # negative DST
    "Africa/Casablanca",  # follows Ramadan
    "Antarctica/Troll",  # two hours
    "Pacific/Apia",  # skipped a day
    "America/St_Johns",  # changed at 00:01
]


@cache
def values(field, low, high):
    found = set()
    for item in field.split(","):
        base, _, step = item.partition("/")
        ends = [low, high] if base == "*" else [int(end) for end in base.split("-")]
        last = high if step and len(ends) == 1 else ends[-1]
        found.update(range(ends[0], last + 1, int(step or 1)))
    return found


def day_holds(item, day):
    length = calendar.monthrange(day.year, day.month)[1]
    if "L" not in item and "W" not in item:
        return day.day in values(item, 1, 31)
    base = item.removesuffix("W")
    target = length + int(base[1:] or 0) if base[0] == "L" else int(base)
    if base == item or not 1 <= target <= length:
        return day.day == target
    working = [n for n in range(1, length + 1) if day.replace(day=n).weekday() < 5]
    return day.day == min(working, key=lambda n: abs(n - target))


def weekday_holds(item, day):
    weekday = day.isoweekday() % 7
    if item[-1] == "L":
        return weekday == int(item[0]) % 7 and (day + timedelta(7)).month != day.month
    if "#" in item:
        return weekday == int(item[0]) % 7 and (day.day + 6) // 7 == int(item[2])
    return weekday in {value % 7 for value in values(item, 0, 7)}


class Reference:
    """A numeric expression of the standard dialect."""

    def __init__(self, text):
        words = text.split()
        words = ["0", *words] if len(words) == 5 else words
        second, minute, hour, self.day, month, self.weekday, *year = words
        self.seconds = sorted(values(second, 0, 59))
        self.minutes, self.hours = values(minute, 0, 59), values(hour, 0, 23)
        self.months = values(month, 1, 12)
        self.years = values(year[0], 1970, 2199) if year and year != ["*"] else range(10000)
        self.real_time = minute[0] == "*" or hour[0] == "*"
        self.on = cache(self.on)

    def on(self, day):
        if day.month not in self.months or day.year not in self.years:
            return False
        by_date = any(day_holds(item, day) for item in self.day.split(","))
        by_weekday = any(weekday_holds(item, day) for item in self.weekday.lstrip("+").split(","))
        if "*" in (self.day, self.weekday) or self.weekday[0] == "+":
            return by_date and by_weekday
        return by_date or by_weekday

    def names(self, wall):
        return wall.minute in self.minutes and wall.hour in self.hours and self.on(wall.date())

    def dates(self, first_year, last_year):
        first, last = date(first_year, 1, 1).toordinal(), date(last_year, 12, 31).toordinal()
        return [day for day in map(date.fromordinal, range(first, last + 1)) if self.on(day)]

    def runs(self, clock):
        """Its runs, as timestamps, while `read_clock` was watching."""
        found = set()
        for instant, wall, is_new, skipped in clock:
            if (is_new or self.real_time) and self.names(wall):
                found.update(instant + second for second in self.seconds)
            if skipped and not self.real_time and any(map(self.names, skipped)):
                found.add(instant)
        return sorted(found)


def read_clock(zone, start, end):
    """For each minute: the wall time, whether it is the latest yet, and those jumped over."""
    readings, latest = [], None
    for instant in range(start // 60 * 60, end, 60):
        wall = datetime.fromtimestamp(instant, zone).replace(tzinfo=None)
        skipped = []
        while latest and latest + MINUTE < wall:
            latest += MINUTE
            skipped.append(latest)
        readings.append((instant, wall, not latest or wall > latest, skipped))
        latest = max(latest or wall, wall)
    return readings


@cache
def clock_changes(zone, first_year, last_year):
    def offset(instant):
        return datetime.fromtimestamp(instant, zone).utcoffset()

    start = int(datetime(first_year, 1, 1, tzinfo=UTC).timestamp())
    end = int(datetime(last_year + 1, 1, 1, tzinfo=UTC).timestamp())
    return [
        next(t for t in range(day, day + 86460, 60) if offset(t) != before)
        for day in range(start, end, 86400)
        if (before := offset(day)) != offset(day + 86400)
    ]


def or_none(search, moment):
    try:
        return search(moment)
    except NoMoreRuns:
        return None


def disagreements(schedule, expected, start, end, probes):
    """Where any way of asking differs from `expected`, all the runs in start <= t < end."""
    zone, faults = schedule.timezone, []

    def local(instant):
        return datetime.fromtimestamp(instant, zone)

    def inside(run):
        if isinstance(run, datetime):
            if run.isoformat() != local(run.timestamp()).isoformat():
                faults.append(("no such wall time", run))
            run = run.timestamp()
        return run if run is not None and start <= run < end else None

    def check(what, got, wanted):
        if got != wanted:
            faults.append((what, got, wanted))

    check("between", [*map(inside, schedule.between(local(start), local(end)))], expected)
    backward = schedule.iter(local(end), reverse=True)
    check("reverse", [*iter(lambda: inside(next(backward, None)), None)], expected[::-1])
    due = set(expected)
    for probe in probes:
        later, earlier = bisect_right(expected, probe), bisect_left(expected, probe)
        following = expected[later] if later < len(expected) else None
        preceding = expected[earlier - 1] if earlier else None
        moment = local(probe)
        check(("next", moment), inside(or_none(schedule.next, moment)), following)
        check(("previous", moment), inside(or_none(schedule.previous, moment)), preceding)
        check(("matches", moment), schedule.matches(moment), probe in due)
        if isinstance(probe, int):
            check(("next_timestamp", probe), inside(schedule.next_timestamp(probe)), following)
            check(
                ("previous_timestamp", probe), inside(schedule.previous_timestamp(probe)), preceding
            )
            check(("matches_timestamp", probe), schedule.matches_timestamp(probe), probe in due)
    return faults


def random_field(rng, low, high, star):
    def item():
        first, last = sorted(rng.sample(range(low, high + 1), 2))
        step = rng.randint(2, high - low)
        forms = [first, last, f"{first}-{last}", f"{first}-{last}/{step}", f"*/{step}"]
        return str(rng.choice(forms))

    return "*" if rng.random() < star else ",".join(item() for _ in range(rng.choice([1, 1, 2, 3])))


def random_expression(rng, *, terms=True, seconds=True):
    """Numeric, and nearly always valid: a few name dates that don't exist."""
    day, weekday = random_field(rng, 1, 31, 0.6), random_field(rng, 0, 6, 0.6)
    if terms and rng.random() < 0.2:
        back, date = rng.randint(1, 30), rng.choice([1, 2, 15, 28, 29, 30, 31])
        term = rng.choice(["L", "LW", f"L-{back}", f"L-{back}W", f"{date}W"])
        day = term if day == "*" else f"{day},{term}"
    if terms and rng.random() < 0.2:
        term = str(rng.randint(0, 7)) + rng.choice(["L", "#L", "#1", "#2", "#3", "#4", "#5"])
        weekday = term if weekday == "*" else f"{term},{weekday}"
    if terms and weekday != "*" and rng.random() < 0.2:
        weekday = "+" + weekday
    minute, hour = random_field(rng, 0, 59, 0.1), random_field(rng, 0, 23, 0.2)
    text = f"{minute} {hour} {day} {random_field(rng, 1, 12, 0.7)} {weekday}"
    return f"{random_field(rng, 0, 59, 0)} {text}" if seconds and rng.random() < 0.15 else text


def expression_near(rng, zone, change):
    """One that is likely to name the times that a change skips or repeats."""
    wall = datetime.fromtimestamp(change - 1, zone) + rng.randint(-70, 70) * MINUTE
    minute = rng.choice([wall.minute, 0, 30, "*/20", "0-59/15", "0,30,59"])
    hour = rng.choice([wall.hour, wall.hour, "*", "*/2", "0-23", "0-3,23"])
    day = rng.choice(["* * *", "* * *", f"{wall.day} * *", f"* * {wall.isoweekday()}"])
    return f"{rng.choice(['', '', '', '30 ', '0,59 '])}{minute} {hour} {day}"
