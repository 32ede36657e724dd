"""Reads the records of many tasks as one list, newest first."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from cronroute.core.node import Node
from cronroute.core.report import Run, Status
from cronroute.errors import StoreUnavailable, ValidationError
from cronroute.fleet.format import (
    ACTIVE,
    ACTIVE_TASKS,
    IDLE_TASKS,
    Record,
    TaskRows,
    escape,
    event_name,
    instant_name,
    name_in_folder,
    read_idle_listing,
    read_state,
    unescape,
    whole_folder,
    write_state,
)
from cronroute.fleet.records import MISSED, never_started, run_of, settle
from cronroute.fleet.transactions import Steps, Transactions
from cronroute.runtime.arguments import count
from cronroute.runtime.clock import clock
from cronroute.stores.protocol import Change, Scan, Store

MOST_TASKS = 1_000_000
MOST_ROWS = 50_000  # in one call
FEW_TASKS = 100  # past this many, those that aren't about to run are listed as idle
SOON = 600

Position = tuple[str, str]
"""A record's name and its task's, escaped. History is in this order."""


class Entry(NamedTuple):
    position: Position
    key: str
    record: Record
    rows: TaskRows

    def run(self) -> Run:
        return run_of(self.key, self.record, self.rows)


class Query:
    """The filters of `handler.history()`, checked."""

    def __init__(
        self,
        status: str | None = None,
        source: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        before: str | None = None,
        limit: int = 100,
    ) -> None:
        if status is not None and status not in list(Status):
            raise ValidationError(f"status is one of {', '.join(Status)}, not {status!r:.60}.")
        if not (isinstance(since, datetime | None) and isinstance(until, datetime | None)):
            raise ValidationError("`since` and `until` are datetimes.")
        self.limit = count(limit, "limit", least=0)
        self.since = "" if since is None else _name_at(since)
        self.before: Position = ("~" if until is None else _name_at(until), "")
        if before is not None:
            name, _, task = str(before).partition("_")
            if not (name[:12].isdigit() and task and name.replace(".", "").isalnum()):
                raise ValidationError(f"{before!r:.60} isn't a cursor: pass a run's `cursor`.")
            self.before = min(self.before, (escape(name), task))
        self._status, self._source = status, source

    def wants(self, entry: Entry) -> bool:
        record = entry.record
        return (
            self._status in (None, record.status)
            and (self._source is None or self._source == record.details.get("source", "cron"))
            and not record.is_placeholder
        )


def _name_at(moment: datetime) -> str:
    at = max(0, (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp())
    return event_name(at, "") if moment.microsecond else instant_name(at)


async def history_of(store: Store, tasks: Iterable[TaskRows], query: Query) -> list[Run]:
    """The newest runs of these tasks that the query wants."""
    reader = _Reader(await Transactions.checked(store), query)
    reader.add(tasks)
    return await reader.read(with_idle_tasks=False)


async def history_of_all(store: Store, nodes: Mapping[str, Node], query: Query) -> list[Run]:
    """The same for every task in the store: those of other replicas and earlier deploys too."""
    view = await Transactions.checked(store)
    (listed,) = await view.scan([whole_folder(ACTIVE_TASKS, MOST_TASKS)])
    names = {unescape(name_in_folder(key)) for key, _ in listed}
    reader = _Reader(view, query)
    reader.add(map(TaskRows, names))
    if len(nodes) <= FEW_TASKS:  # during a deploy, release 0.1 may run one that is listed as idle
        reader.add(map(TaskRows, list(nodes)))
    runs = await reader.read(with_idle_tasks=True)
    if len(names) > FEW_TASKS and len(idle := _not_due_soon(names, nodes)) > FEW_TASKS:
        with suppress(StoreUnavailable):  # the reader may not be allowed to write
            await view.run([partial(_listing_as_idle, TaskRows(name)) for name in idle])
    return runs


def _not_due_soon(names: set[str], nodes: Mapping[str, Node]) -> list[str]:
    now = int(clock().time())
    return [
        name
        for name in names
        if (node := nodes.get(name)) is None or not any(node.instants(now, now + SOON))
    ]


async def latest_of_each(store: Store, tasks: list[TaskRows], limit: int) -> list[list[Run]]:
    """Each task's newest runs."""
    folders = [(folder, rows) for rows in tasks for folder in rows.record_folders]
    scans = [whole_folder(folder, limit, descending=True) for folder, _ in folders]
    pages = await read_entries(
        await Transactions.checked(store), [rows for _, rows in folders], scans
    )
    pages = [[entry for entry in page if not entry.record.is_placeholder] for page in pages]
    return [
        [entry.run() for entry in sorted(a + b + c, key=_position, reverse=True)[:limit]]
        for a, b, c in zip(pages[::3], pages[1::3], pages[2::3], strict=True)
    ]


def _position(entry: Entry) -> Position:
    return entry.position


class _Reader:
    """Merges folders of records, reading on only where one that is wanted could be."""

    def __init__(self, view: Transactions, query: Query) -> None:
        self._view = view
        self._query = query
        self._added: set[str] = set()
        self._folders: dict[str, tuple[TaskRows, str]] = {}  # with the name to read up to next
        self._found: list[Entry] = []

    def add(self, tasks: Iterable[TaskRows]) -> None:
        name, task = self._query.before
        for rows in tasks:
            if rows.escaped not in self._added:
                self._added.add(rows.escaped)
                for folder in rows.record_folders:
                    self._folders[folder] = rows, name + "!" * (rows.escaped < task)

    async def read(self, with_idle_tasks: bool) -> list[Run]:
        query = self._query
        await self._read_folders()
        # Idle tasks are listed by their latest record, so few need a look.
        high, size = IDLE_TASKS + "~", query.limit + 1
        while with_idle_tasks and query.limit:
            (page,) = await self._view.scan([Scan(IDLE_TASKS + query.since, high, size, True)])
            positions = [p for key, _ in page if self._may_be_wanted(p := read_idle_listing(key))]
            self.add(TaskRows(unescape(task)) for _, task in positions)
            await self._read_folders()
            if len(positions) < size or not self._may_be_wanted(positions[-1]):
                break
            high, size = page[-1][0], min(size * 4, MOST_ROWS)
        return [entry.run() for entry in self._found]

    def _may_be_wanted(self, position: Position) -> bool:
        return len(self._found) < self._query.limit or position > self._found[-1].position

    async def _read_folders(self) -> None:
        query = self._query
        size = 1 + 3 * query.limit // max(len(self._folders), 1)
        while self._folders and query.limit:
            folders = self._folders
            scans = [Scan(f + query.since, f + end, size, True) for f, (_, end) in folders.items()]
            pages = await read_entries(self._view, [rows for rows, _ in folders.values()], scans)
            for entries in pages:
                self._found += filter(query.wants, entries)
            self._found.sort(key=_position, reverse=True)
            del self._found[query.limit :]
            self._folders = {
                folder: (entries[-1].rows, entries[-1].position[0])
                for folder, entries in zip(folders, pages, strict=True)
                if len(entries) == size and self._may_be_wanted((entries[-1].position[0], ""))
            }
            size = min(size * 4, max(size, MOST_ROWS // max(len(self._folders), 1)))


async def read_entries(
    view: Transactions, tasks: list[TaskRows], scans: list[Scan]
) -> list[list[Entry]]:
    """Each scan's entries, in which a run whose process has died is `lost`."""
    pages = await view.scan(scans)
    settled: dict[str, Record] = {}

    def settling(key: str, change: Change) -> Steps[None]:
        (row,) = yield [key]
        settled.update((yield from settle(change, [(key, row)])))

    running = [key for rows in pages for key, row in rows if row.startswith(Status.RUNNING)]
    await view.run([partial(settling, key) for key in running])

    def entry(rows: TaskRows, key: str, row: str) -> Entry:
        record = settled.get(key) or Record.read(row)
        position = name_in_folder(key), rows.escaped
        return Entry(position, key, MISSED if never_started(record) else record, rows)

    return [
        [entry(rows, *found) for found in page] for rows, page in zip(tasks, pages, strict=True)
    ]


def _listing_as_idle(rows: TaskRows, change: Change) -> Steps[None]:
    # Reading the head and the count makes this fail if the task runs meanwhile.
    listed, state, _, _ = yield [rows.listing(ACTIVE), rows.state, rows.head, rows.event_count]
    if listed is None:
        return
    names = []
    for folder in rows.record_folders:
        names += [
            name_in_folder(key) for key, _ in (yield whole_folder(folder, 1, descending=True))
        ]
    newest = max(names, default=instant_name(0))
    change.put[rows.listing(ACTIVE)], change.put[rows.listing(newest)] = None, "1"
    change.put[rows.state] = write_state(read_state(state)._replace(listing=newest))
