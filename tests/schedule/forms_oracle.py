"""Intervals, one-offs and lists by a walk along the clock. It shares no code with the engine."""

from bisect import bisect_left, bisect_right
from datetime import datetime, timedelta

from tests.schedule import oracle

KINDS = ("epoch", "elapsed", "calendar", "once", "list")
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def first_reached(wall, zone):
    """The first minute at which the clock shows this time or a later one."""
    instant = int((wall - datetime(1970, 1, 1)).total_seconds()) - 15 * 3600
    while datetime.fromtimestamp(instant, zone).replace(tzinfo=None) < wall:
        instant += 60
    return instant


def runs(text, zone, clock, start, end):
    """The runs with start <= t < end. `clock` is `oracle.read_clock` for that stretch."""
    found = {run for part in text.split("; ") for run in _part_runs(part, zone, clock, start, end)}
    return sorted(run for run in found if start <= run < end)


def _part_runs(text, zone, clock, start, end):
    words = text.split()
    if words[0] == "@at":
        return [first_reached(datetime.fromisoformat(words[1]), zone)]
    if words[0] != "@every":
        return oracle.Reference(text).runs(clock)
    period = int(words[1][:-1]) * SECONDS[words[1][-1]]
    if len(words) == 2:
        return range(start // period * period, end, period)
    wall = datetime.fromisoformat(words[3])
    if words[1][-1] in "smh":
        return range(first_reached(wall, zone), end, period)
    found = []
    while wall <= clock[-1][1]:
        if wall >= clock[0][1]:
            found.append(first_reached(wall, zone))
        wall += timedelta(seconds=period)
    return found


def form_near(rng, zone, change, kind):
    """Text of that kind, likely to name a time that the change skips or repeats."""
    wall = datetime.fromtimestamp(change - 60, zone).replace(tzinfo=None)
    wall += rng.choice([0, 1, rng.randint(-70, 70)]) * oracle.MINUTE
    length = rng.choice(["17m", "45m", "90m", "1h", "5h", "25h", "1001s"])
    if kind == "epoch":
        return f"@every {length}"
    if kind == "elapsed":
        return f"@every {length} from {wall - timedelta(rng.choice([0, 0, 3])):%Y-%m-%dT%H:%M}"
    if kind == "calendar":
        start = wall - timedelta(rng.choice([0, 1, 6, 42, 210]))
        return f"@every {rng.choice(['1d', '2d', '3d', '1w', '2w'])} from {start:%Y-%m-%dT%H:%M}"
    if kind == "once":
        return f"@at {wall:%Y-%m-%dT%H:%M}"
    parts = [oracle.expression_near(rng, zone, change) for _ in range(2)]
    return "; ".join([*parts, form_near(rng, zone, change, rng.choice(KINDS[:-1]))])


def miscounts(schedule, expected, rng, start, end, probes):
    """Where `count_timestamps` differs from `expected`, between some of the probes."""
    edges = sorted({p for p in probes if isinstance(p, int) and start <= p < end} | {*expected[:3]})
    pairs = [(start, end - 1), *(rng.choices(edges, k=2) for _ in range(5))]
    return [
        ("count", first, last, got, wanted)
        for first, last in pairs
        if (got := schedule.count_timestamps(first, last))
        != (wanted := max(0, bisect_right(expected, last) - bisect_left(expected, first)))
    ]
