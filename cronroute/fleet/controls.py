"""Reading and steering a fleet. All of it goes through the store, and so holds on every replica."""

import json
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from cronroute.core.occurrence import Occurrence
from cronroute.core.report import Report, Run
from cronroute.core.task import Dependency
from cronroute.errors import LockHeld, ValidationError
from cronroute.fleet.cursor import Cursor
from cronroute.fleet.definitions import apply_pending, check_id, deleting, deleting_runs
from cronroute.fleet.format import (
    NOBODY,
    TASKS_WITH_SCHEDULES,
    Definition,
    Pause,
    ScheduleRows,
    State,
    TaskRows,
    cancel_key,
    name_in_folder,
    whole_folder,
)
from cronroute.fleet.health import Health, read_health
from cronroute.fleet.history import Query, all_tasks, checked_query, keys_in_flight, search
from cronroute.fleet.leases import any_held
from cronroute.fleet.records import (
    after_retry,
    ask_for_a_look,
    end_and_tell,
    read_records,
    run_at,
    without_block,
    without_owner,
)
from cronroute.fleet.replica import Replica
from cronroute.fleet.reruns import Reruns
from cronroute.fleet.schedules import Id, Schedules
from cronroute.fleet.session import Session
from cronroute.fleet.target import Target, no_such_schedule
from cronroute.fleet.transactions import Steps, Transactions, putting
from cronroute.runtime.arguments import Duration, seconds
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import LONGEST_REASON, hide_secrets
from cronroute.runtime.text import to_json
from cronroute.stores.protocol import Change
from cronroute.stores.source import StoreSource, resolve_store

PAGE = 1000
PAUSES_KEPT = 8
REQUEST_TTL = 120  # seconds. By then its session has read it, or has died.


class Controls:
    """Does the work of the CronHandler methods with the same names, which describe them."""

    def __init__(self, replica: Replica, store_for: Callable[[str], StoreSource]) -> None:
        """`store_for` takes the name of what needs the store, for its error if there is none."""
        self._replica, self._router, self._store_for = replica, replica.router, store_for
        self._name_for = replica.router.graph.name_for
        self.schedules = Schedules(replica, self.open)

    def open(self, feature: str, env: Any) -> Transactions:
        env = self._replica.env_or_served(env)
        return Transactions(resolve_store(self._store_for(feature), env))

    def _rows_of(self, task: Dependency, id: Id | None) -> TaskRows:
        """The handler need not have the task. A follower's rows go with its origin's schedule."""
        name = self._name_for(task)
        if id is None:
            return TaskRows(name)
        self._router.prepare()
        node = self._router.graph.nodes.get(name)
        return TaskRows(name, ScheduleRows(node.origin if node else name, check_id(id)))

    async def _target(self, feature: str, task: Dependency, id: Id | None, env: Any) -> Target:
        """Raises ValidationError if there is no such task or schedule."""
        view, rows, definition = self.open(feature, env), self._rows_of(task, id), None
        self._router.prepare()
        node = self._router.graph.named(rows.name)
        if rows.schedule:
            await apply_pending(view, self._router, rows.schedule.pending)
            (row,) = await view.read([rows.schedule.definition])
            if row is None:
                raise no_such_schedule(rows.schedule)
            definition = Definition.read(row)
        return Target(self._replica, view, self._replica.env_or_served(env), node, rows, definition)

    async def history(
        self, task: Dependency | None, id: Id | None, env: Any, *filters: Any
    ) -> list[Run]:
        view = self.open("history()", env)
        await view.read([])  # it checks the store's format
        if task is None and id is not None:
            raise ValidationError("history() needs the task that `schedule_id` belongs to.")
        tasks = await all_tasks(view) if task is None else [self._rows_of(task, id)]
        (found,) = await search(view, [checked_query(tasks, *filters)])
        return [entry.run() for entry in found]

    async def latest_runs(
        self, tasks: Iterable[Dependency], limit: int, env: Any
    ) -> dict[str, list[Run]]:
        view, names = self.open("latest_runs()", env), list(map(self._name_for, tasks))
        await view.read([])  # it checks the store's format
        found = await search(view, [Query([TaskRows(name)], limit) for name in names])
        return {name: [e.run() for e in each] for name, each in zip(names, found, strict=True)}

    async def health(self, grace: Duration, tasks: Iterable[Dependency] | None, env: Any) -> Health:
        self._router.prepare()
        names = None if tasks is None else list(map(self._name_for, tasks))
        view = self.open("health()", env)
        return await read_health(view, self._router, names, seconds(grace, "grace"))

    async def fire(
        self, task: Dependency, payload: Any, upstream: bool, id: Id, env: Any
    ) -> Report:
        """For a stored schedule."""
        target = await self._target("fire()", task, id, env)
        payload = target.payload if payload is None else payload
        occurrence = Occurrence.of_fire(payload, clock().time(), target.env)
        return await target.run(occurrence, target.groups(upstream))

    async def reruns(
        self, feature: str, task: Dependency, upstream: bool, id: Id | None, env: Any
    ) -> Reruns:
        return Reruns(await self._target(feature, task, id, env), upstream)

    async def pause(self, task: Dependency, reason: str | None, id: Id | None, env: Any) -> None:
        target = await self._target("pause()", task, id, env)
        if reason is not None and not (isinstance(reason, str) and len(reason) <= LONGEST_REASON):
            raise ValidationError(f"A pause's reason is text of up to {LONGEST_REASON} characters.")
        why = hide_secrets(reason.strip()) if reason and reason.strip() else None

        def pausing(change: Change) -> Steps[None]:
            yield from target.noting_followers([target.node.name], change)
            state = State.read((yield [target.rows.state])[0])
            since, earlier_reason = state.paused or (round(clock().time(), 3), None)
            paused = Pause(since, why or earlier_reason)
            change.put[target.rows.state] = str(state._replace(paused=paused))

        await target.view.run([pausing])

    async def resume(self, task: Dependency, id: Id | None, env: Any) -> None:
        target = await self._target("resume()", task, id, env)

        def resuming(change: Change) -> Steps[None]:
            yield from target.noting_followers([], change)
            state, now = State.read((yield [target.rows.state])[0]), math.floor(clock().time())
            if state.paused is None:
                return
            pauses = [*state.pauses, (math.ceil(state.paused.since), now)]
            if len(pauses) > PAUSES_KEPT:  # a series that far behind skips the time between
                pauses[:2] = [(pauses[0][0], pauses[1][1])]
            state = without_block(state)._replace(paused=None, pauses=tuple(pauses), resumed=now)
            change.put[target.rows.state] = str(state)
            ask_for_a_look(change, target.rows)  # the pause may have held something

        await target.view.run([resuming])
        self._replica.wake_servers(target.node.name)

    async def cancel(self, task: Dependency, id: Id | None, env: Any) -> list[Run]:
        """The mark on a record outlives its process. The request tells that process."""
        target = await self._target("cancel()", task, id, env)
        view, rows, ledger = target.view, target.rows, self._replica.ledger(target.env)
        session = ledger.session(view.store)
        head, state = await view.read([rows.head, rows.state])
        left = (Cursor.read(head).claimed, State.read(state).retrying or 0)  # perhaps handed over
        keys = [key for key in await keys_in_flight(view) if key.startswith(rows.record_folders)]
        keys += (rows.run(instant) for instant in left if instant > 0)
        followers = [job.node.name for job in target.groups(False)[0][1:]]
        asked: dict[str, Run] = {}
        cancelling = partial(_cancelling, session, followers, asked)
        try:
            await session.commit(*(partial(cancelling, key) for key in sorted({*keys})))
        finally:
            await ledger.close()
        return list(asked.values())

    async def forget(self, task: str, env: Any) -> None:
        view, name = self.open("forget()", env), self._name_for(task)
        if name in self._router.graph.nodes:
            raise ValidationError(
                f"This handler has the task {name!r}, and without its records it could run an"
                " instant twice. Remove it from every replica first."
            )
        rows = TaskRows(name)
        if await view.result_of(lambda _: any_held([rows.lease])):
            raise LockHeld(f"{name!r} is running. Remove it from every replica first.")
        state, *others = await view.read(
            [rows.state, rows.head, rows.event_count, rows.registration]
        )
        if not await _forget_stored_runs(view, name) and state is None and not any(others):
            raise ValidationError(f"The store has nothing of a task named {name!r:.60}.")
        listings = [rows.listing(), rows.listing(State.read(state).listing or "")]
        await view.run([putting(dict.fromkeys([*listings, rows.recheck, rows.registration]))])
        folders = rows.index, rows.queue, rows.failing, rows.event_ids, rows.old_events
        # Its head and state go last, so that a call that was cut short can be made again.
        for folder in (*folders, *rows.record_folders, rows.folder):
            while page := (await view.scan([whole_folder(folder, PAGE)]))[0]:
                await view.run([putting(dict.fromkeys(key for key, _ in page))])


def _cancelling(
    session: Session, followers: list[str], asked: dict[str, Run], key: str, change: Change
) -> Steps[None]:
    (row,) = yield [key]
    record = (yield from read_records(change, [(key, row)])).get(key)
    if record is None or not (record.is_unfinished or record.is_handed_back):
        if not (record and record.get("cancel")):  # else an attempt's reply was lost
            asked.pop(key, None)
        return
    asked[key], marked = run_at(key, record), record.amended(cancel=True)
    if record.owner != NOBODY:
        (requests,) = yield [request := cancel_key(record.owner)]
        change.put[key] = str(marked)
        change.put[request] = to_json(sorted({*json.loads(requests or "[]"), key}))
        change.ttl[request] = REQUEST_TTL
        return
    end_and_tell(change, session, key, without_owner(marked))
    rows = TaskRows.of_record(key)
    keys = [TaskRows(name, rows.schedule).runs + name_in_folder(key) for name in followers]
    waiting = yield from read_records(change, zip(keys, (yield keys), strict=True))
    change.put.update((k, str(after_retry(r))) for k, r in waiting.items() if r.is_behind_retry)


async def _forget_stored_runs(view: Transactions, name: str) -> bool:
    """Delete its stored schedules, and its runs for other tasks'. Returns whether it had any."""
    found = []

    def unfollowing(schedule: ScheduleRows, change: Change) -> Steps[None]:
        state = State.read((yield [key := TaskRows(schedule.task, schedule).state])[0])
        if name in state.followers:
            found.append(schedule)
            followers = tuple(each for each in state.followers if each != name)
            change.put[key] = str(state._replace(followers=followers))
            yield from deleting_runs(TaskRows(name, schedule), None, change)

    for task in await view.names_in(TASKS_WITH_SCHEDULES):
        after = None
        while ids := await view.names_in(TaskRows(task).schedules, PAGE, after):
            schedules, after = [ScheduleRows(task, id) for id in ids], ids[-1]
            if task == name:
                await view.run([partial(deleting, each, None) for each in schedules])
            else:
                await view.run([partial(unfollowing, each) for each in schedules])
    return bool(found)
