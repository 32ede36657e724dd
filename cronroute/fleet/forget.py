"""Deletes the rows of a task that is gone."""

from functools import partial

from cronroute.core.router import Router
from cronroute.core.triggers import check_name
from cronroute.errors import LockHeld, ValidationError
from cronroute.fleet.format import (
    ACTIVE,
    TASKS_WITH_SCHEDULES,
    ScheduleRows,
    TaskRows,
    name_in_folder,
    read_state,
    schedule_folder,
    unescape,
    whole_folder,
)
from cronroute.fleet.leases import any_held
from cronroute.fleet.stored.changes import deleting
from cronroute.fleet.transactions import Transactions, putting
from cronroute.stores.protocol import Store

PAGE = 1000


async def forget(store: Store, router: Router, name: str) -> None:
    if check_name(name, "A task's name") in router.graph.nodes:
        raise ValidationError(
            f"This handler has the task {name!r}, and without its records it could run an instant"
            " twice. Remove it from every replica first."
        )
    view, rows = await Transactions.checked(store), TaskRows(name)
    if await view.result_of(lambda _: any_held([rows.lease])):
        raise LockHeld(f"{name!r} is running. Remove it from every replica first.")
    registered = TASKS_WITH_SCHEDULES + rows.escaped
    state, *others = await view.read([rows.state, rows.head, rows.event_count, registered])
    if state is None and not any(others):
        raise ValidationError(f"The store has nothing of a task named {name!r:.60}.")
    while page := (await view.scan([whole_folder(schedule_folder("schedules", name), PAGE)]))[0]:
        ids = [unescape(name_in_folder(key)) for key, _ in page]
        await view.run([partial(deleting, ScheduleRows(name, id), 0) for id in ids])
    indexes = [schedule_folder(kind, name) for kind in ("due", "leapt", "failing")]
    listings = [rows.listing(ACTIVE), rows.listing(read_state(state).listing or ACTIVE)]
    await view.run([putting(dict.fromkeys([*listings, rows.recheck, registered]))])
    # Its head and state go last, so that a call that was cut short can be made again.
    for folder in (*indexes, *rows.record_folders, rows.event_ids, rows.old_events, rows.folder):
        while page := (await view.scan([whole_folder(folder, PAGE)]))[0]:
            await view.run([putting(dict.fromkeys(key for key, _ in page))])
