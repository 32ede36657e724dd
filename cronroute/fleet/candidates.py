"""What a family may have to run: its planned instants, and what its earlier runs have left."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cronroute.core.plan import Group, groups_of
from cronroute.fleet.format import NEVER, NOBODY, News, Record, session_key
from cronroute.fleet.plan import INTERRUPTED, plan
from cronroute.fleet.records import after_retry, end_and_tell, read_records
from cronroute.fleet.series import Family, Series
from cronroute.fleet.session import Session
from cronroute.fleet.transactions import Steps
from cronroute.stores.protocol import Change


class Left(NamedTuple):
    """A run that a process left behind when it stopped or died."""

    instant: int
    record: Record


class Unfinished:
    """Inside one attempt of a step. Each collection is by task."""

    def __init__(self, change: Change, session: Session) -> None:
        self.busy: set[str] = set()  # a live process has the task's latest run
        self.to_take_over: dict[str, Left] = {}  # it never started, or is idempotent
        self.retries: dict[str, Left] = {}  # it is between attempts
        self._change, self._session = change, session

    def look_at(self, series: Series, schedule_version: str) -> Steps[None]:
        name, claimed, retrying = series.node.name, series.cursor.claimed, series.state.retrying
        if retrying is None and claimed <= (series.state.succeeded or NEVER):
            return
        latest, retry = yield from self._read(series, claimed, retrying or claimed)
        if latest and latest.is_unfinished and latest.owner != NOBODY:
            self.busy.add(name)
        elif latest and _may_be_taken_over(latest, series.node.task.idempotent):
            self.to_take_over[name] = Left(claimed, latest)
        if not (retry and retry.is_unfinished):
            series.state = series.state._replace(retrying=None) if retrying else series.state
        elif retry.awaits_retry and retry.owner == NOBODY:
            self.retries[name] = Left(instant := retrying or claimed, retry)
            series.state = series.state._replace(retrying=instant)  # release 0.2 drops this
            is_overtaken = claimed > instant and latest is not None and latest.get("started")
            if is_overtaken or retry.get("schedule") != schedule_version:
                self.give_up_retry(series)

    def _read(self, series: Series, *instants: int) -> Steps[list[Record | None]]:
        change, keys = self._change, list(map(series.rows.run, instants))
        rows = zip(keys, (yield keys), strict=True)
        records = yield from read_records(change, rows, self._session.owns)
        # A run that has started can end at any time, and that must not make the step start again.
        for key, record in records.items():
            if key not in change.put and not (record.is_queued or record.awaits_retry):
                change.expect.pop(key, None)
            if record.is_unfinished and record.owner != NOBODY:
                change.expect.pop(session_key(record.owner), None)
        return list(map(records.get, keys))

    def retries_at(self, instant: int) -> dict[str, float]:
        """When the next attempt is due, of each run for this instant that is between attempts."""
        found = self.retries.items()
        return {
            name: each.record.get("retry_at") for name, each in found if each.instant == instant
        }

    def give_up_retry(self, series: Series) -> None:
        instant, record = self.retries.pop(series.node.name)
        end_and_tell(self._change, self._session, series.rows.run(instant), after_retry(record))
        series.state = series.state._replace(retrying=None)

    def pass_by(self, series: Series, until: int, claiming: int | None) -> int | None:
        """The cursor is moving to `until`. Returns the instant of a run that is thereby missed."""
        left = self.to_take_over.get(series.node.name)
        if not left or left.instant == claiming or left.instant > until:
            return None
        if left.record.is_behind_retry:
            if not self.retries_at(left.instant):
                key, skipped = series.rows.run(left.instant), str(after_retry(left.record))
                self._change.put[key] = skipped
                series.leave_news(self._change, self._session, [News(key, skipped, 0)])
            return None
        return left.instant if left.record.is_queued else None


def _may_be_taken_over(record: Record, is_idempotent: bool) -> bool:
    return record.is_handed_back or (is_idempotent and record.effective_status in INTERRUPTED)


Wanted = dict[str, bool]
"""The tasks with something to run at one instant, each with whether it needs its whole group."""


def candidates(
    family: Family,
    unfinished: Unfinished,
    now: int,
    earliest: Mapping[str, int],
    asked: Sequence[Group],
    asked_instant: int,
) -> list[tuple[int, Group]]:
    """The groups that may have to run, each with its instant, oldest first.

    `earliest` has the oldest instant that each series may still run. Those `asked` are always in.
    """
    wanted: dict[int, Wanted] = {}
    for name, series in family.items():
        for instant, needs_group in _wanted_by(series, unfinished, now, earliest[name]):
            wanted.setdefault(instant, {})[name] = needs_group
    for job in (job for group in asked for job in group):
        wanted.get(asked_instant, {}).pop(job.node.name, None)
    found = [(asked_instant, group) for group in asked]
    for instant, names in wanted.items():
        found += ((instant, group) for group in _groups_at(family, instant, names, earliest))
    return sorted(found, key=lambda each: each[0])


def _wanted_by(
    series: Series, unfinished: Unfinished, now: int, earliest: int
) -> Iterator[tuple[int, bool]]:
    if series.is_paused:
        return
    name, coalesce = series.node.name, series.node.coalesce
    if (instant := plan(series.unseen(now), coalesce, earliest)) is not None:
        yield instant, False
    if retry := unfinished.retries.get(name):
        yield retry.instant, True
        return
    left = unfinished.to_take_over.get(name)
    is_replaced = coalesce and instant is not None
    if left and left.instant >= earliest and not (is_replaced or left.record.is_behind_retry):
        yield left.instant, not left.record.is_queued  # an interrupted group runs again whole


def _groups_at(
    family: Family, instant: int, wanted: Wanted, earliest: Mapping[str, int]
) -> Iterator[Group]:
    """The wanted tasks, with the dependencies that were due with them, for their results."""
    due = {n: series.node for n, series in family.items() if n in wanted or series.has(instant)}
    for group in groups_of(due) if any(wanted.values()) else ():
        if any(wanted.get(job.node.name) for job in group):
            yield group
            for job in group:
                del due[job.node.name]
    in_time: set[str] = set()
    for name, node in due.items():
        has_dependencies = all(each in in_time for each in node.after if each in due)
        if has_dependencies and instant >= earliest[name]:
            in_time.add(name)
    needed = in_time.intersection(wanted)
    for name in reversed(due):
        if name in needed:
            needed.update(each for each in due[name].after if each in due)
    for name, node in due.items():  # a paused follower is skipped with its group
        if node.follows and family[name].is_paused and needed.issuperset(node.after):
            needed.add(name)
    yield from groups_of({name: node for name, node in due.items() if name in needed})
