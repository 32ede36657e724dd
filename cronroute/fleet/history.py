"""Reads the records of many tasks as one list, newest first."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from cronroute.fleet.claims import settle
from cronroute.fleet.rows import FORMAT_KEY, TASKS, Record, Status, TaskRows, unescape, whole
from cronroute.fleet.transactions import Steps, Transactions
from cronroute.stores.protocol import Change, Scan, Store

MOST_TASKS = 1_000_000


class Entry(NamedTuple):
    name: str  # begins with the time, so entries sort by it
    task: str
    record: Record


async def read_history(
    store: Store,
    tasks: Iterable[str],
    *,
    every_task: bool,
    wanted: Callable[[Entry], bool],
    since: str,
    before: tuple[str, str],
    limit: int,
) -> list[Entry]:
    """The newest wanted entries with `since <= name` and `(name, task) < before`."""
    view = Transactions(store)
    await view.read([FORMAT_KEY])
    names = set(tasks)
    if every_task:  # those of other replicas and earlier deploys too
        (listed,) = await view.scan([whole(TASKS, MOST_TASKS, descending=False)])
        names.update(unescape(key.removeprefix(TASKS)) for key, _ in listed)
    # Each open folder, with its task and the name that its next page ends before.
    folders = {
        folder: (rows.name, before[0] + "!" * (rows.name < before[1]))
        for rows in map(TaskRows.of, names)
        for folder in (rows.runs, rows.events)
    }
    found: list[Entry] = []
    page = 1 + 2 * limit // max(len(folders), 1)
    while folders and limit:
        scans = [Scan(f + since, f + end, page, True) for f, (_, end) in folders.items()]
        pages = await _read(view, [task for task, _ in folders.values()], scans)
        for folder, entries in zip(list(folders), pages, strict=True):
            found += filter(wanted, entries)
            if len(entries) < page:
                del folders[folder]
            else:
                folders[folder] = (entries[-1].task, entries[-1].name)
        found.sort(reverse=True)
        del found[limit:]
        if len(found) == limit:  # read on only where a newer entry than the last could be
            folders = {f: state for f, state in folders.items() if state[1] > found[-1].name}
        page = min(page * 4, max(page, 50_000 // max(len(folders), 1)))
    return found


async def read_latest(store: Store, tasks: list[str], limit: int) -> dict[str, list[Entry]]:
    """Each task's newest entries."""
    view = Transactions(store)
    await view.read([FORMAT_KEY])
    folders = [folder for rows in map(TaskRows.of, tasks) for folder in (rows.runs, rows.events)]
    scans = [whole(folder, limit, descending=True) for folder in folders]
    pages = await _read(view, [task for task in tasks for _ in range(2)], scans)
    return {
        task: sorted(runs + events, reverse=True)[:limit]
        for task, runs, events in zip(tasks, pages[::2], pages[1::2], strict=True)
    }


async def _read(view: Transactions, tasks: list[str], scans: list[Scan]) -> list[list[Entry]]:
    """Each scan's entries, in which a run whose process has died is `lost`."""
    pages = await view.scan(scans)
    settled: dict[str, Record] = {}

    def settling(key: str, change: Change) -> Steps[None]:
        (row,) = yield [key]
        settled.update((yield from settle(change, [(key, row)])))

    running = [key for rows in pages for key, row in rows if row.startswith(Status.RUNNING)]
    await view.run([partial(settling, key) for key in running])
    return [
        [
            Entry(key.partition("/")[2], task, settled.get(key) or Record.read(row))
            for key, row in rows
        ]
        for task, rows in zip(tasks, pages, strict=True)
    ]
