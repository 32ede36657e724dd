"""Reads the records of many tasks as one list, newest first."""

import math
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from cronroute.core.report import Run, Status
from cronroute.errors import ValidationError
from cronroute.fleet.format import (
    IDLE_TASKS,
    IN_FLIGHT,
    TASKS,
    Record,
    TaskRows,
    escape,
    event_name,
    instant_name,
    name_in_folder,
    read_in_flight,
    unescape,
    whole_folder,
)
from cronroute.fleet.records import read_records, run_of
from cronroute.fleet.transactions import Steps, Transactions
from cronroute.runtime.arguments import count
from cronroute.stores.protocol import Change, Scan

MOST_ROWS = 50_000  # in one call

Position = tuple[str, str]
"""A record's name and its task's, escaped. History is in this order."""


class Entry(NamedTuple):
    position: Position
    record: Record
    rows: TaskRows

    def run(self) -> Run:
        return run_of(self.position[0], self.record, self.rows)


class Query(NamedTuple):
    """The newest `limit` records of some tasks, among those that it `wants`."""

    tasks: Sequence[TaskRows]
    limit: int
    wants: Callable[[Record], bool] = lambda record: not record.is_placeholder
    before: Position = ("~", "")
    since: str = ""  # a record's name

    def first_scans(self) -> Iterator[tuple[TaskRows, Scan]]:
        name, task = self.before
        for rows in self.tasks if self.limit else ():
            high, size = name + "!" * (rows.escaped < task), math.ceil(self.limit / len(self.tasks))
            for folder in rows.record_folders:
                yield rows, Scan(folder + self.since, folder + high, size, True)


def checked_query(
    tasks: Sequence[TaskRows],
    status: str | None,
    source: str | None,
    since: datetime | None,
    until: datetime | None,
    cursor: str | None,
    limit: int,
) -> Query:
    """From the filters of `handler.history()`."""
    if status is not None and status not in list(Status):
        raise ValidationError(f"status is one of {', '.join(Status)}, not {status!r:.60}.")
    if not (isinstance(since, datetime | None) and isinstance(until, datetime | None)):
        raise ValidationError("`since` and `until` are datetimes.")
    before = "~" if until is None else _name_at(until), ""
    if cursor is not None:
        name, _, task = str(cursor).partition("_")
        if not (name[:12].isdigit() and task and name.replace(".", "").isalnum()):
            raise ValidationError(f"{cursor!r:.60} isn't a cursor: pass a run's `cursor`.")
        before = min(before, (escape(name), task))

    def wants(record: Record) -> bool:
        return (
            status in (None, Status.RUNNING if record.is_unfinished else record.status)
            and (source is None or source == record.details.get("source", "cron"))
            and not record.is_placeholder
        )

    earliest = "" if since is None else _name_at(since)
    return Query(tasks, count(limit, "limit", least=0), wants, before, earliest)


def _name_at(moment: datetime) -> str:
    at = max(0, (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp())
    return event_name(at, "") if moment.microsecond else instant_name(at)


async def all_tasks(view: Transactions) -> list[TaskRows]:
    """Every task that has records: those of other replicas and of earlier deploys too."""
    pages = await view.scan([whole_folder(TASKS), whole_folder(IDLE_TASKS)])
    names = {name_in_folder(key).rpartition("!")[2] for page in pages for key, _ in page}
    return [TaskRows(unescape(name)) for name in names]


async def search(view: Transactions, queries: Sequence[Query]) -> list[list[Entry]]:
    """What each query finds, newest first. It reads on only where one of those could be."""
    found: list[list[Entry]] = [[] for _ in queries]
    unread = [(n, *each) for n, query in enumerate(queries) for each in query.first_scans()]
    while unread:
        pages = await view.scan([scan for _, _, scan in unread])
        records = await _as_they_stand(view, [row for page in pages for row in page])
        read, unread = list(zip(unread, pages, strict=True)), []
        for (n, rows, _), page in read:
            wanted = (key for key, _ in page if queries[n].wants(records[key]))
            found[n] += (Entry((name_in_folder(k), rows.escaped), records[k], rows) for k in wanted)
        for entries, query in zip(found, queries, strict=True):
            entries[:] = sorted(entries, key=attrgetter("position"), reverse=True)[: query.limit]
        for (n, rows, scan), page in read:
            oldest_wanted = found[n][-1].position[0] if len(found[n]) == queries[n].limit else ""
            if len(page) == scan.limit and name_in_folder(last := page[-1][0]) > oldest_wanted:
                size = min(scan.limit * 4, max(scan.limit, MOST_ROWS // len(read)))
                unread.append((n, rows, scan._replace(high=last, limit=size)))
    return found


async def _as_they_stand(view: Transactions, rows: list[tuple[str, str]]) -> dict[str, Record]:
    """These records by key, in which a run whose process has died is `lost`."""
    records = {key: Record.read(row) for key, row in rows}

    def marking(key: str, change: Change) -> Steps[None]:
        (row,) = yield [key]
        records.update((yield from read_records(change, [(key, row)])))

    await view.run([partial(marking, key) for key, each in records.items() if each.is_unfinished])
    return records


async def keys_in_flight(view: Transactions) -> list[str]:
    """The keys of the records that sessions have claimed. Some of those runs may have ended."""
    (rows,) = await view.scan([whole_folder(IN_FLIGHT)])
    return list(dict.fromkeys(key for _, row in rows for key in read_in_flight(row)[0]))
