"""`handler.schedules`: putting, reading and deleting stored schedules."""

from __future__ import annotations

import asyncio
import builtins
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from functools import partial
from typing import Any
from uuid import UUID

from cronroute.core.node import Node
from cronroute.core.task import DEFAULT_CATCH_UP, Dependency
from cronroute.core.triggers import LONGEST_NAME
from cronroute.errors import ValidationError
from cronroute.fleet.cursor import Cursor
from cronroute.fleet.definitions import (
    Checked,
    apply_pending,
    check_id,
    check_schedule,
    clear_lock_stores,
    deleting,
    has_same_instants,
    putting_schedule,
)
from cronroute.fleet.format import (
    TASKS_WITH_SCHEDULES,
    Bounds,
    Definition,
    ScheduleRows,
    State,
    TaskRows,
    escape,
    name_in_folder,
    unescape,
    write_pending,
)
from cronroute.fleet.health import (
    DEFAULT_GRACE,
    Paused,
    Problem,
    as_paused,
    failing_schedules,
    problem_if_overdue,
    problems_of_noted,
    running_records,
)
from cronroute.fleet.index import registering
from cronroute.fleet.replica import Replica
from cronroute.fleet.timing import timing_of_text
from cronroute.fleet.transactions import MOST_STEPS, Step, Steps, Transactions, call_store
from cronroute.runtime.arguments import count
from cronroute.runtime.blocking import run_on_shared_loop
from cronroute.runtime.clock import clock
from cronroute.runtime.text import new_id
from cronroute.schedule import Expression, Schedule
from cronroute.stores.protocol import Change, Scan, Store

MOST_LISTED = 10_000
_MOST_CHARACTERS = 4_000_000  # of payloads in one write
_FIELDS = ("id", "schedule", "timezone", "payload", "starts", "ends")

Id = str | int | UUID


@dataclass(frozen=True, slots=True)
class StoredSchedule:
    """One schedule in the store.

    Attributes:
        id: What it was put under.
        schedule: With its zone, and with any `H` picked.
        payload: What its runs read as `ctx.trigger.payload`.
        paused: Whether it, or its whole task, is paused.
        next_run: In the schedule's zone, or None if it has no run left.
        starts, ends: Its instants are those with `starts <= t < ends`. None is no limit.
        pause: When it was itself paused, and why.
        waiting: Why a one-off that is due hasn't started, or else None.
        problems: What `health()` finds wrong with it, or with a task that follows it.
    """

    id: str
    schedule: Schedule
    payload: Any
    paused: bool
    next_run: datetime | None
    starts: datetime | None = None
    ends: datetime | None = None
    pause: Paused | None = None
    waiting: str | None = None
    problems: tuple[Problem, ...] = ()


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

    def __init__(self, replica: Replica, open_store: Callable[[str, Any], Transactions]) -> None:
        self.has_been_put = False
        """Whether this process has put any."""
        self._replica, self._router = replica, replica.router
        self._open_store = open_store
        # A task's first `put` checks the store's format and registers the task. If the store takes
        # pending rows, a later one only inserts its row, for a third of the cost. Whoever next
        # needs such rows applies them, many in one write.
        self._queues_for: dict[str, Store] = {}

    def _view(self, env: Any) -> Transactions:
        view = self._open_store("handler.schedules", env)
        if not getattr(view.store, "atomic", True):
            raise ValidationError(
                f"Stored schedules need atomic writes, which {view.store!r} lacks. Use D1Store."
            )
        return view

    def _first_of_chain(self, task: Dependency) -> Node:
        self._router.prepare()
        node = self._router.graph.named(self._router.graph.name_for(task))
        if node.follows:
            raise ValidationError(
                f"{node.name!r} runs after {', '.join(map(repr, node.after))}. Store the schedule"
                " for the first task of the chain, and the others follow it."
            )
        return node

    async def _name(self, view: Transactions, task: Dependency) -> str:
        """A task of this handler's, or one that has schedules in the store."""
        self._router.prepare()
        graph = self._router.graph
        name = graph.name_for(task)
        if name not in graph.nodes and await view.read([TaskRows(name).registration]) == [None]:
            graph.named(name)  # raises
        return name

    async def put(
        self,
        task: Dependency,
        id: Id,
        schedule: Expression | datetime,
        *,
        timezone: str | tzinfo | None = None,
        payload: Any = None,
        starts: datetime | None = None,
        ends: datetime | None = None,
        connection: object = None,
        env: Any = None,
    ) -> None:
        """Add a schedule for a task, or change the one with this id.

        It never back-fills, and doesn't end a pause. The same `put` again changes nothing.

        Args:
            task: The task's name or function.
            id: Your name for the schedule, of up to 1,000 characters. It seeds any `H`.
            schedule: An expression, or a datetime to run once. A naive one is in `timezone`. One
                that is past by less than the task's `catch_up` runs at once.
            timezone: The schedule's zone. The default is the task's.
            payload: JSON of up to 64 KB, which each run reads as `ctx.trigger.payload`.
            starts, ends: Only the instants with `starts <= t < ends` count. A naive time is in the
                schedule's zone.
            connection: The app's own connection to a PostgresStore's database. The change then
                commits or rolls back with the app's transaction.
            env: For a store that is a function of `env`.

        Raises:
            InvalidCron: The expression can't be read.
            ValidationError: Another argument is wrong, or the schedule has no run left.
        """
        view, node = self._view(env), self._first_of_chain(task)
        checked = check_schedule(node, id, schedule, timezone, payload, starts, ends)
        await self._write(view, node, [checked], connection)

    async def put_many(
        self,
        task: Dependency,
        schedules: Iterable[Mapping[str, Any]],
        *,
        connection: object = None,
        env: Any = None,
    ) -> None:
        """`put` many at once. It checks them all before it writes any.

        Args:
            task: The task's name or function.
            schedules: Each has "id" and "schedule", and may have "timezone", "payload", "starts"
                and "ends".
            connection: As for `put`.
            env: For a store that is a function of `env`.

        Raises:
            ValidationError: As `put` does, naming the one at fault, or two have the same id.
            StoreUnavailable: Some may have been written. Make the same call again.
        """
        view, node = self._view(env), self._first_of_chain(task)
        if isinstance(schedules, Mapping | str) or not isinstance(schedules, Iterable):
            kind = type(schedules).__name__
            raise ValidationError(f"put_many takes a list of mappings, not a {kind}.")
        checked: dict[str, Checked] = {}
        for number, item in enumerate(schedules, 1):
            if not isinstance(item, Mapping) or not {*_FIELDS[:2]} <= item.keys() <= {*_FIELDS}:
                raise ValidationError(
                    f'Schedule {number} must be a mapping with "id" and "schedule", and at most'
                    ' "timezone", "payload", "starts" and "ends" besides.'
                )
            try:
                each = check_schedule(node, *map(item.get, _FIELDS))
            except ValidationError as error:
                named = f"Schedule {number}"
                with suppress(ValueError):  # Python refuses to write out a huge integer
                    named += f" ({item['id']!r:.60})"
                error.args = (f"{named}: {error}", *error.args[1:])
                raise
            if checked.setdefault(each.rows.id, each) is not each:
                raise ValidationError(f"Two of the schedules have the id {each.rows.id!r:.60}.")
            if number % MOST_STEPS == 0:
                await asyncio.sleep(0)  # a million take a minute, and this loop may be serving
        await self._write(view, node, builtins.list(checked.values()), connection)

    async def _write(
        self, view: Transactions, node: Node, items: Sequence[Checked], connection: object
    ) -> None:
        ended = [each for each in items if each.first_instant is None]
        if ended and connection is not None and not asyncio._get_running_loop():
            # `handler.sync` keeps a call with a connection on its own thread, which has no loop.
            run_on_shared_loop(self._refuse_unless_stored(view, node, ended))
        elif ended:
            await self._refuse_unless_stored(view, node, ended)
        if connection is not None:
            write = partial(self._write, view, node, items, None)
            await _save_in(connection, view.store, [*map(_pending_row, items)], write)
        elif len(items) == 1 and self._queues_for.get(node.name) is view.store:
            insert = view.store.insert_in(None, [_pending_row(items[0])])  # type: ignore[attr-defined]
            await call_store(view.store, insert)
            self._replica.wake_servers()
        else:
            await self._write_now(view, node, items)

    async def _refuse_unless_stored(
        self, view: Transactions, node: Node, ended: Sequence[Checked]
    ) -> None:
        """A schedule that has no run left may only be put again."""
        await apply_pending(view, self._router, TaskRows(node.name).pending)
        found = await view.read([each.rows.definition for each in ended])
        for each, row in zip(ended, found, strict=True):
            if row is None or not has_same_instants(Definition.read(row), each.definition):
                raise _no_run_left(each, node)

    async def _write_now(self, view: Transactions, node: Node, items: Sequence[Checked]) -> None:
        one = items[0].rows.pending if len(items) == 1 else TaskRows(node.name).pending
        await apply_pending(view, self._router, one)
        longest = max((len(each.definition.payload_json) for each in items), default=1)
        size, revision = max(1, min(MOST_STEPS, _MOST_CHARACTERS // longest)), new_id()[:8]
        for first in range(0, len(items), size):
            steps: builtins.list[Step] = [] if first else [partial(registering, node.name)]
            steps += (
                partial(putting_schedule, each, revision) for each in items[first : first + size]
            )
            await view.run(steps)
        if items and hasattr(view.store, "insert_in"):
            self._queues_for[node.name] = view.store
        self.has_been_put = True
        self._replica.wake_servers()

    async def get(self, task: Dependency, id: Id, *, env: Any = None) -> StoredSchedule | None:
        """The task's schedule with this id, or None.

        Raises:
            ValidationError: This process can't read it, say because it lacks the zone.
        """
        view = self._view(env)
        rows = ScheduleRows(await self._name(view, task), check_id(id))
        await apply_pending(view, self._router, rows.pending)
        found = await self._read(view, rows.task, [rows.id])
        for problem in found[0].problems[:1] if found else ():
            if problem.detail.startswith(_UNREADABLE):
                raise ValidationError(
                    f"The schedule {rows.id!r:.60} of {rows.task!r}: {problem.detail}"
                )
        return found[0] if found else None

    async def list(
        self,
        task: Dependency,
        *,
        after: Id | None = None,
        limit: int = 100,
        prefix: str = "",
        failing: bool = False,
        env: Any = None,
    ) -> builtins.list[StoredSchedule]:
        """A page of the task's schedules, in a fixed order: that of their percent-encoded ids.

        One whose zone this process lacks is shown in UTC, with no `next_run`, and with a problem.

        Args:
            task: The task's name or function. This handler need not have it.
            after: For the next page, the id of the last on this one.
            limit: The most to return, up to 10,000.
            prefix: Only those whose id begins with this.
            failing: Only those that are failing or stuck.
            env: For a store that is a function of `env`.
        """
        view = self._view(env)
        name = await self._name(view, task)
        if count(limit, "limit", least=0) > MOST_LISTED:
            raise ValidationError(f"limit is {MOST_LISTED:,} at the most. Page on with after=.")
        start = "" if prefix in ("", None) else escape(check_id(prefix))
        low = max(start, "" if after is None else escape(check_id(after)) + "!")
        high = start + "~" * (LONGEST_NAME + 1)  # after any id that has the prefix
        await apply_pending(view, self._router, TaskRows(name).pending)
        if failing:
            await running_records(view)  # it notes those whose process has died
            found = await failing_schedules(view, self._router, name, low, limit, end=high)
            return await self._read(view, name, [*found], found)
        folder = TaskRows(name).schedules
        (page,) = await view.scan([Scan(folder + low, folder + high, limit, False)])
        return await self._read(view, name, [unescape(name_in_folder(key)) for key, _ in page])

    async def _read(
        self,
        view: Transactions,
        task: str,
        ids: Sequence[str],
        problems: Mapping[str, Sequence[Problem]] | None = None,
    ) -> builtins.list[StoredSchedule]:
        keys, schedules = [TaskRows(task).state], [ScheduleRows(task, id) for id in ids]
        for schedule in schedules:
            rows = TaskRows(task, schedule)
            keys += schedule.definition, schedule.bounds, schedule.failing, rows.head, rows.state
        found = dict(zip(keys, await view.read(keys), strict=True))
        if problems is None:
            notes = [(each.failing, note) for each in schedules if (note := found[each.failing])]
            problems = await problems_of_noted(view, self._router, task, notes, DEFAULT_GRACE)
        return [
            _stored(each, row, found, problems.get(each.id, ()))
            for each in schedules
            if (row := found[each.definition])
        ]

    async def tasks(self, *, env: Any = None) -> builtins.list[str]:
        """The names of the tasks for which a schedule has ever been put, this handler's or not."""
        view = self._open_store("handler.schedules", env)
        await apply_pending(view, self._router)
        return await view.names_in(TASKS_WITH_SCHEDULES)

    async def delete(
        self, task: Dependency, id: Id, *, connection: object = None, env: Any = None
    ) -> bool:
        """Delete a schedule with its history. A run in progress finishes.

        Args:
            task: The task's name or function. Without `connection`, this handler need not have it.
            id: The schedule's id.
            connection: As for `put`.
            env: For a store that is a function of `env`.

        Returns:
            Whether there was one with this id. With `connection`, that isn't known, and it is True.
        """
        view = self._view(env)
        if connection is not None:
            rows = ScheduleRows(self._first_of_chain(task).name, check_id(id))
            write = partial(self.delete, task, id, env=env)
            await _save_in(connection, view.store, [(rows.pending, write_pending(None))], write)
            return True
        rows = ScheduleRows(await self._name(view, task), check_id(id))
        await apply_pending(view, self._router, rows.pending)
        chain, existed = self._router.chain(rows.task), False
        catch_up = chain[0].catch_up if chain else DEFAULT_CATCH_UP

        def step(change: Change) -> Steps[None]:
            nonlocal existed  # after a lost reply, the step runs again and finds nothing
            existed |= yield from deleting(rows, catch_up, change, (node.name for node in chain))

        await view.run([step])
        await clear_lock_stores(rows, chain, self._replica.ledger(self._replica.env_or_served(env)))
        return existed


def _pending_row(checked: Checked) -> tuple[str, str]:
    return checked.rows.pending, write_pending(checked.definition, checked.bounds)


async def _save_in(
    connection: Any, store: Store, rows: Sequence[tuple[str, str]], write: Callable[[], object]
) -> None:
    """Make a change in the app's transaction. Django's may put `write` off until the commit."""
    if hasattr(connection, "save_change"):
        await connection.save_change(store, rows, write)
    elif hasattr(store, "insert_in"):
        await store.insert_in(connection, rows)
    else:
        raise ValidationError(
            f"connection= is for a PostgresStore on the app's own database, and {store!r} can't"
            " join a transaction. Leave it out, and make the call after the commit."
        )


def _no_run_left(checked: Checked, node: Node) -> ValidationError:
    hint = f" A one-off may be past by at most the task's catch_up, {node.catch_up:g} s."
    if checked.bounds != Bounds():
        hint = " None of its instants is still to come between `starts` and `ends`."
    id, text = checked.rows.id, checked.definition.schedule
    return ValidationError(f"The schedule {id!r:.60} ({text}) has no run left.{hint}")


_UNREADABLE = "this process can't read it"


def _stored(
    schedule: ScheduleRows, row: str, found: Mapping[str, str | None], problems: Sequence[Problem]
) -> StoredSchedule:
    rows, definition, now = TaskRows(schedule.task, schedule), Definition.read(row), clock().time()
    bounds = Bounds.read(found[schedule.bounds], definition)
    state, head = State.read(found[rows.state]), Cursor.read(found[rows.head])
    task_state = State.read(found[TaskRows(schedule.task).state])
    pause = state.paused or task_state.paused
    waiting = instant = None
    try:
        timing = timing_of_text(definition.schedule)
    except ValidationError as error:
        zoneless = re.sub(r"CRON_TZ=\S+ ", "", definition.schedule)
        timing, since = timing_of_text(zoneless), datetime.fromtimestamp(definition.since, UTC)
        problems = [
            Problem(rows.name, "failing", since, f"{_UNREADABLE}: {error}", schedule.id),
            *problems,
        ]
    else:
        first, last = bounds.span(definition.since)
        instant = timing.first(max(first, math.floor(now) + 1), last)
        # A one-off that is due, and hasn't been taken yet, is still next.
        due = timing.first(first, min(last, math.floor(now))) if timing.is_one_off else None
        if due and (head.seen < due or state.blocked or state.due == due):
            waiting = state.blocked.reason if state.blocked else "no replica has taken it yet"
            instant, waiting = due, "it is paused" if pause else waiting
        if instant or timing.first(max(first, head.seen + 1), last):
            problems = [*problem_if_overdue(rows, state, task_state), *problems]
    zone = timing.zone or timing.schedules[0].timezone
    next_run, starts, ends = (
        None if t is None else datetime.fromtimestamp(t, zone) for t in (instant, *bounds)
    )
    as_put = schedule.id, timing.schedules[0], json.loads(definition.payload_json)
    own_pause = state.paused and as_paused(state.paused)
    return StoredSchedule(
        *as_put, bool(pause), next_run, starts, ends, own_pause, waiting, tuple(problems)
    )
