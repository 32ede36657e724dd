"""Finds the schedules that are due at an instant, or that mean the same as a tick's."""

from datetime import UTC, datetime, tzinfo

from cronroute.core.node import Bucket, Node
from cronroute.errors import CronrouteError
from cronroute.schedule import Schedule

Minutes = tuple[int, ...]


class Index:
    """A handler's schedules, each with its tasks. The lookup tables are built on first use."""

    def __init__(self) -> None:
        self.buckets: dict[str, Bucket] = {}
        """By their text and zone: schedules that are equal today may have differed in the past."""
        self.finer: dict[Bucket, None] = {}
        """Those that whole minutes can't serve."""
        self._by_meaning: dict[Schedule, list[Bucket]] | None = None
        self._by_minute: dict[tzinfo, _Zone] | None = None

    def add(self, node: Node) -> None:
        if (schedule := node.task.schedule) is None:
            return
        key = str(schedule)
        if (bucket := self.buckets.get(key)) is None:
            bucket = self.buckets[key] = Bucket(key, schedule)
            if not schedule.on_whole_minutes:
                self.finer[bucket] = None
            self._by_meaning = None
            if self._by_minute is not None:
                self._file(self._by_minute, bucket)
        bucket.nodes[node.name] = node
        node.bucket = bucket

    def remove(self, node: Node) -> None:
        if (bucket := node.bucket) is None:
            return
        del bucket.nodes[node.name]
        if not bucket.nodes:
            del self.buckets[bucket.key]
            self.finer.pop(bucket, None)
            self._by_meaning = None
            if self._by_minute is not None:
                self._by_minute[bucket.schedule.timezone or UTC].remove(bucket)

    def meaning(self, schedule: Schedule) -> list[Bucket]:
        """The buckets whose schedule, or one of whose parts, gives the same instants as this."""
        if self._by_meaning is None:
            self._by_meaning = {}
            for bucket in self.buckets.values():
                for each in {bucket.schedule, *bucket.schedule.parts}:
                    self._by_meaning.setdefault(each, []).append(bucket)
        return self._by_meaning.get(schedule, [])

    def due(self, instant: int) -> list[Bucket]:
        if self._by_minute is None:
            self._by_minute = {}
            for bucket in self.buckets.values():
                self._file(self._by_minute, bucket)
        due = []
        for zone, table in self._by_minute.items():
            wall = datetime.fromtimestamp(instant, zone)
            # When the clock jumps, runs from the gap fall due, whatever their minute.
            jumped = wall.utcoffset() != datetime.fromtimestamp(instant - 1, zone).utcoffset()
            for buckets in table.by_minutes.values() if jumped else table.at_minute[wall.minute]:
                due += [each for each in buckets if each.schedule.matches_timestamp(instant)]
        return due

    @staticmethod
    def _file(zones: "dict[tzinfo, _Zone]", bucket: Bucket) -> None:
        zone = bucket.schedule.timezone or UTC
        (zones.get(zone) or zones.setdefault(zone, _Zone())).add(bucket)


class _Zone:
    """One zone's buckets by their minute field, so that a tick asks only a few of them."""

    def __init__(self) -> None:
        self.by_minutes: dict[Minutes, dict[Bucket, None]] = {}
        self.at_minute: list[list[dict[Bucket, None]]] = [[] for _ in range(60)]

    def add(self, bucket: Bucket) -> None:
        minutes = _minutes_of(bucket.schedule)
        if minutes not in self.by_minutes:
            buckets = self.by_minutes[minutes] = {}
            for minute in minutes:
                self.at_minute[minute].append(buckets)
        self.by_minutes[minutes][bucket] = None

    def remove(self, bucket: Bucket) -> None:
        minutes = _minutes_of(bucket.schedule)
        buckets = self.by_minutes[minutes]
        del buckets[bucket]
        if not buckets:
            del self.by_minutes[minutes]
            for minute in minutes:
                self.at_minute[minute].remove(buckets)


def _minutes_of(schedule: Schedule) -> Minutes:
    try:
        return schedule.minutes
    except CronrouteError:  # it has no fields, so it may be due at any minute
        return tuple(range(60))
