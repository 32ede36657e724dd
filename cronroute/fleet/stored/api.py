"""`handler.schedules`: putting, reading and deleting stored schedules."""

from __future__ import annotations

import asyncio
import builtins
import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, tzinfo
from functools import partial
from typing import TYPE_CHECKING, Any

from cronroute.core.node import Node
from cronroute.core.router import Router
from cronroute.core.triggers import LONGEST_NAME
from cronroute.errors import ValidationError
from cronroute.fleet.format import (
    TASKS_WITH_SCHEDULES,
    Definition,
    ScheduleRows,
    TaskRows,
    escape,
    name_in_folder,
    read_state,
    schedule_folder,
    unescape,
    whole_folder,
)
from cronroute.fleet.history import MOST_TASKS
from cronroute.fleet.stored import LocalPuts
from cronroute.fleet.stored.changes import clear_lock_stores, deleting, putting_schedule
from cronroute.fleet.stored.checks import Checked, check_schedule
from cronroute.fleet.stored.nodes import check_id, schedule_of
from cronroute.fleet.transactions import MOST_STEPS, Steps, Transactions, putting
from cronroute.runtime.arguments import count
from cronroute.runtime.clock import clock
from cronroute.runtime.text import new_id
from cronroute.schedule import Schedule
from cronroute.stores.protocol import Change, Scan, Store

if TYPE_CHECKING:
    from cronroute.schedule import Expression

MOST_LISTED = 10_000
_MOST_CHARACTERS = 4_000_000  # of payloads in one write
_FIELDS = ("id", "schedule", "timezone", "payload")


@dataclass(frozen=True, slots=True)
class StoredSchedule:
    """One schedule in the store.

    Attributes:
        id: What it was put under.
        schedule: With its zone, and with any `H` picked.
        payload: What its runs read as `ctx.trigger.payload`.
        paused: Whether it, or its whole task, is paused.
        next_run: In the schedule's zone, or None if it has no run left.
    """

    id: str
    schedule: Schedule
    payload: Any
    paused: bool
    next_run: datetime | None


class Schedules:
    """A handler's stored schedules. Every method takes `env=`, for a store that is a function.

    Each raises StoreUnavailable if the store can't be reached, and ValidationError for an unknown
    task, or for a handler with no store or with a KVStore.

    Example:
        >>> import asyncio
        >>> from cronroute import CronHandler
        >>> from cronroute.stores import MemoryStore
        >>> handler = CronHandler(store=MemoryStore())
        >>> @handler.task()
        ... def send_report(ctx):
        ...     print(ctx.schedule_id, ctx.trigger.payload)
        >>> asyncio.run(handler.schedules.put("send_report", "customer-42", "0 9 * * MON"))
        >>> asyncio.run(handler.schedules.get("send_report", "customer-42")).schedule
        <Schedule '0 9 * * MON'>
    """

    def __init__(self, router: Router, open_store: Callable[[str, Any], Store]) -> None:
        self.local_puts = LocalPuts()
        self._router = router
        self._open_store = open_store

    def _view(self, env: Any) -> Transactions:
        store = self._open_store("handler.schedules", env)
        if not getattr(store, "atomic", True):
            raise ValidationError(
                f"Stored schedules need atomic writes, which {store!r} lacks. Use D1Store."
            )
        return Transactions(store)

    def _node(self, task: str) -> Node:
        self._router.prepare()
        return self._router.graph.named(task)

    def _chain(self, node: Node) -> builtins.list[Node]:
        """The task, and then those that follow it."""
        return [job.node for job in self._router.groups_from(node.name)[0]]

    async def put(
        self,
        task: str,
        id: str | int,
        schedule: Expression | datetime,
        *,
        timezone: str | tzinfo | None = None,
        payload: Any = None,
        env: Any = None,
    ) -> None:
        """Add a schedule for a task, or change the one with this id.

        It never back-fills, and doesn't end a pause. The same `put` again changes nothing.

        Args:
            task: The task's name.
            id: Your name for the schedule, of up to 1,000 characters. It seeds any `H`.
            schedule: An expression, or a datetime to run once. A naive one is in `timezone`. One
                that is past by less than the task's `catch_up` runs at once.
            timezone: The schedule's zone. The default is the task's.
            payload: JSON of up to 64 KB, which each run reads as `ctx.trigger.payload`.
            env: For a store that is a function of `env`.

        Raises:
            InvalidCron: The expression can't be read.
            ValidationError: The zone, id or payload is wrong, or the schedule has no run left.
        """
        view, node = self._view(env), self._node(task)
        await self._write(view, node, [check_schedule(node, id, schedule, timezone, payload)])

    async def put_many(
        self, task: str, schedules: Iterable[Mapping[str, Any]], *, env: Any = None
    ) -> None:
        """`put` many at once. It checks them all before it writes any.

        Args:
            task: The task's name.
            schedules: Each has "id" and "schedule", and may have "timezone" and "payload".
            env: For a store that is a function of `env`.

        Raises:
            ValidationError: As `put` does, naming the one at fault, or two have the same id.
            StoreUnavailable: Some may have been written. Make the same call again.
        """
        view, node = self._view(env), self._node(task)
        if isinstance(schedules, Mapping | str) or not isinstance(schedules, Iterable):
            kind = type(schedules).__name__
            raise ValidationError(f"put_many takes a list of mappings, not a {kind}.")
        checked: dict[str, Checked] = {}
        for number, item in enumerate(schedules, 1):
            if not isinstance(item, Mapping) or not {*_FIELDS[:2]} <= item.keys() <= {*_FIELDS}:
                raise ValidationError(
                    f'Schedule {number} must be a mapping with "id" and "schedule", and at most'
                    ' "timezone" and "payload" besides.'
                )
            try:
                each = check_schedule(node, *map(item.get, _FIELDS))
            except ValidationError as error:
                error.args = (f"Schedule {number} ({item['id']!r:.60}): {error}", *error.args[1:])
                raise
            if checked.setdefault(each.rows.id, each) is not each:
                raise ValidationError(f"Two of the schedules have the id {each.rows.id!r:.60}.")
            if number % MOST_STEPS == 0:
                await asyncio.sleep(0)  # a million take a minute, and this loop may be serving
        await self._write(view, node, builtins.list(checked.values()))

    async def _write(self, view: Transactions, node: Node, items: builtins.list[Checked]) -> None:
        if node.follows:
            raise ValidationError(
                f"{node.name!r} runs after {', '.join(map(repr, node.after))}. Store the schedule"
                " for the first task of the chain, and the others follow it."
            )
        registered = TASKS_WITH_SCHEDULES + escape(node.name)
        ended = [each for each in items if each.has_ended]
        is_registered, *rows = await view.read([registered, *(e.rows.definition for e in ended)])
        for each, row in zip(ended, rows, strict=True):
            if row is None or Definition.read(row).schedule != each.definition.schedule:
                raise ValidationError(
                    f"The schedule {each.rows.id!r:.60} ({each.schedule}) has no run left. A"
                    f" one-off may be past by at most the task's catch_up, {node.catch_up:g} s."
                )
        if items and not is_registered:
            await view.run([putting({registered: "1"})])
        longest = max((len(each.definition.payload_json) for each in items), default=1)
        size = max(1, min(MOST_STEPS, _MOST_CHARACTERS // longest))
        followers = tuple(sorted(each.name for each in self._chain(node)[1:]))
        revision = new_id()[:8]
        for first in range(0, len(items), size):
            some = items[first : first + size]
            await view.run([partial(putting_schedule, each, followers, revision) for each in some])
        self.local_puts.notify()

    async def get(self, task: str, id: str | int, *, env: Any = None) -> StoredSchedule | None:
        """The task's schedule with this id, or None."""
        view, rows = self._view(env), ScheduleRows(self._node(task).name, check_id(id))
        keys = [rows.definition, TaskRows(task, rows).state, TaskRows(task).state]
        row, state, task_state = await view.read(keys)
        return None if row is None else _stored(rows.id, row, state, task_state)

    async def list(
        self,
        task: str,
        *,
        after: str | int | None = None,
        limit: int = 100,
        prefix: str = "",
        env: Any = None,
    ) -> builtins.list[StoredSchedule]:
        """A page of the task's schedules, in a fixed order: that of their percent-encoded ids.

        Args:
            task: The task's name.
            after: For the next page, the id of the last on this one.
            limit: The most to return, up to 10,000.
            prefix: Only those whose id begins with this.
            env: For a store that is a function of `env`.
        """
        view, folder = self._view(env), schedule_folder("schedules", self._node(task).name)
        if count(limit, "limit", least=0) > MOST_LISTED:
            raise ValidationError(f"limit is {MOST_LISTED:,} at the most. Page on with after=.")
        start = "" if prefix in ("", None) else escape(check_id(prefix))
        low = max(start, "" if after is None else escape(check_id(after)) + "!")
        high = start + "~" * (LONGEST_NAME + 1)  # after any id that has the prefix
        (page,) = await view.scan([Scan(folder + low, folder + high, limit, False)])
        ids = [unescape(name_in_folder(key)) for key, _ in page]
        keys = [TaskRows(task, ScheduleRows(task, id)).state for id in ids]
        task_state, *states = await view.read([TaskRows(task).state, *keys])
        return [
            _stored(id, row, state, task_state)
            for id, (_, row), state in zip(ids, page, states, strict=True)
        ]

    async def tasks(self, *, env: Any = None) -> builtins.list[str]:
        """The names of this handler's tasks for which a schedule has ever been put."""
        view = Transactions(self._open_store("handler.schedules", env))
        (page,) = await view.scan([whole_folder(TASKS_WITH_SCHEDULES, MOST_TASKS)])
        names = (unescape(name_in_folder(key)) for key, _ in page)
        return [name for name in names if name in self._router.graph.nodes]

    async def delete(self, task: str, id: str | int, *, env: Any = None) -> bool:
        """Delete a schedule with its history. A run in progress finishes.

        Returns:
            Whether there was one with this id.
        """
        view, node = self._view(env), self._node(task)
        rows, chain = ScheduleRows(task, check_id(id)), self._chain(node)
        existed = False

        def step(change: Change) -> Steps[None]:
            nonlocal existed  # after a lost reply, the step runs again and finds nothing
            followers = (each.name for each in chain)
            existed |= yield from deleting(rows, node.catch_up, change, followers)

        await view.run([step])
        await clear_lock_stores([rows], chain, view.store, env)
        return existed


def _stored(id: str, row: str, state: str | None, task_state: str | None) -> StoredSchedule:
    definition = Definition.read(row)
    schedule, own = schedule_of(definition), read_state(state)
    due = own.due if own.due is not None and schedule.matches_timestamp(own.due) else None
    now = math.floor(clock().time())
    # A one-off that is due, and hasn't been taken yet, is still next.
    instant = schedule.next_timestamp(max(now, (due or 0) - 1)) or due
    return StoredSchedule(
        id,
        schedule,
        json.loads(definition.payload_json),
        bool(own.paused or read_state(task_state).paused),
        None if instant is None else datetime.fromtimestamp(instant, schedule.timezone),
    )
