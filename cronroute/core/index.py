"""Finds the schedules that are due at an instant without looking at the others.

Each value of each field has one integer, with a bit for every schedule that allows it. The AND of
an instant's six integers leaves the few schedules that are worth asking.
"""

from collections.abc import Iterable
from datetime import UTC, datetime, tzinfo
from functools import lru_cache

from cronroute.core.node import Bucket

SIZES = (60, 60, 24, 32, 13, 7)  # second, minute, hour, day, month, weekday
STARTS = tuple(sum(SIZES[:field]) for field in range(len(SIZES)))
WIDTH = sum(SIZES)


class Index:
    def __init__(self, buckets: Iterable[Bucket]) -> None:
        by_zone: dict[tzinfo, list[Bucket]] = {}
        for bucket in buckets:
            by_zone.setdefault(bucket.schedule.timezone or UTC, []).append(bucket)
        self._zones = {zone: _Table(members) for zone, members in by_zone.items()}

    def add(self, bucket: Bucket) -> None:
        self._zones.setdefault(bucket.schedule.timezone or UTC, _Table([])).add(bucket)

    def remove(self, bucket: Bucket) -> None:
        self._zones[bucket.schedule.timezone or UTC].remove(bucket)

    def due(self, instant: int) -> list[Bucket]:
        due = []
        for zone, table in self._zones.items():
            wall = datetime.fromtimestamp(instant, zone)
            # When the clock jumps, runs from the gap fall due, whatever their fields say.
            jumped = wall.utcoffset() != datetime.fromtimestamp(instant - 1, zone).utcoffset()
            candidates = table.places if jumped else table.allowing(wall)
            due += [each for each in candidates if each.schedule.matches_timestamp(instant)]
        return due


class _Table:
    def __init__(self, buckets: list[Bucket]) -> None:
        self.places = {bucket: place for place, bucket in enumerate(buckets)}
        self._buckets = buckets
        self._free: list[int] = []
        rows = "".join(map(_row, reversed(buckets)))
        self._columns = [int(rows[value::WIDTH] or "0", 2) for value in range(WIDTH)]

    def add(self, bucket: Bucket) -> None:
        place = self.places[bucket] = self._free.pop() if self._free else len(self._buckets)
        self._buckets[place : place + 1] = [bucket]
        self._toggle(bucket, place)

    def remove(self, bucket: Bucket) -> None:
        self._free.append(place := self.places.pop(bucket))
        self._toggle(bucket, place)

    def _toggle(self, bucket: Bucket, place: int) -> None:
        bit = 1 << place
        for value, allowed in enumerate(_row(bucket)):
            if allowed == "1":
                self._columns[value] ^= bit

    def allowing(self, wall: datetime) -> list[Bucket]:
        values = wall.second, wall.minute, wall.hour, wall.day, wall.month, wall.isoweekday() % 7
        bits = -1
        for start, value in zip(STARTS, values, strict=True):
            bits &= self._columns[start + value]
        found = []
        while bits:
            place = bits.bit_length() - 1
            bits ^= 1 << place
            found.append(self._buckets[place])
        return found[::-1]


def _row(bucket: Bucket) -> str:
    s = bucket.schedule
    days, weekdays = (None, None) if s.either_day else (s.days, s.weekdays)
    return "".join(map(_digits, (s.seconds, s.minutes, s.hours, days, s.months, weekdays), SIZES))


@lru_cache(4096)
def _digits(values: tuple[int | str, ...] | None, size: int) -> str:
    if values is None or isinstance(values[-1], str):  # a calendar term could be any day
        return "1" * size
    return "".join("01"[value in values] for value in range(size))
