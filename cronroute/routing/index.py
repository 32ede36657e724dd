"""Finds the schedules that are due at an instant without looking at the others."""

from collections.abc import Iterator
from datetime import UTC, datetime, tzinfo
from itertools import product

from cronroute.routing.node import Bucket

MOST_PLACES = 8  # a schedule is filed under this many keys at most

Key = tuple[int | None, ...]  # minute, hour, day, month, second; None stands for any
Shape = tuple[bool, ...]


class Index:
    def __init__(self) -> None:
        self._zones: dict[tzinfo, dict[Shape, dict[Key, list[Bucket]]]] = {}

    def add(self, bucket: Bucket) -> None:
        for table, key in self._places(bucket):
            table.setdefault(key, []).append(bucket)

    def remove(self, bucket: Bucket) -> None:
        for table, key in self._places(bucket):
            table[key].remove(bucket)
            if not table[key]:
                del table[key]

    def _places(self, bucket: Bucket) -> Iterator[tuple[dict[Key, list[Bucket]], Key]]:
        s = bucket.schedule
        dates = () if s.either_day or isinstance(s.days[-1], str) else s.days
        choices: list[tuple[object, ...]] = []
        places = 1
        for values in (s.minutes, s.hours, dates, s.months, s.seconds):
            keyed = 0 < places * len(values) <= MOST_PLACES
            places *= len(values) if keyed else 1
            choices.append(values if keyed else (None,))
        shape = tuple(values[0] is not None for values in choices)
        table = self._zones.setdefault(s.timezone or UTC, {}).setdefault(shape, {})
        for key in product(*choices):
            yield table, key  # type: ignore[misc]

    def due(self, instant: int) -> list[Bucket]:
        candidates: list[Bucket] = []
        for zone, tables in self._zones.items():
            wall = datetime.fromtimestamp(instant, zone)
            if wall.utcoffset() != datetime.fromtimestamp(instant - 1, zone).utcoffset():
                # The clock has just jumped, and runs from the gap fall due now.
                filed = (b for table in tables.values() for bs in table.values() for b in bs)
                candidates += dict.fromkeys(filed)
                continue
            fields = (wall.minute, wall.hour, wall.day, wall.month, wall.second)
            for shape, table in tables.items():
                key = tuple([v if keyed else None for v, keyed in zip(fields, shape, strict=True)])
                candidates += table.get(key, ())
        return [bucket for bucket in candidates if bucket.schedule.matches_timestamp(instant)]
