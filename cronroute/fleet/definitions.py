"""A stored schedule's definition: checking what `put` is given, writing it, and deleting it."""

import json
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, tzinfo
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from cronroute.core.node import Node
from cronroute.core.report import Status
from cronroute.core.router import Router
from cronroute.core.task import DEFAULT_CATCH_UP
from cronroute.core.triggers import LONGEST_NAME, check_name, in_utc
from cronroute.errors import ValidationError
from cronroute.fleet.cursor import ON_TIME, Cursor
from cronroute.fleet.format import (
    NO_BOUNDS,
    PENDING,
    SCHEDULE_KEEP,
    Bounds,
    Definition,
    Record,
    Replaced,
    ScheduleRows,
    State,
    TaskRows,
    name_in_folder,
    read_lease,
    read_pending,
    starting_with,
    whole_folder,
    write_lease,
)
from cronroute.fleet.index import KEEP_ENDED, move_entry, registering
from cronroute.fleet.leases import FREE_ROW_TTL
from cronroute.fleet.ledger import Ledger
from cronroute.fleet.records import without_block
from cronroute.fleet.timing import timing_of_text
from cronroute.fleet.transactions import MOST_STEPS, Steps, Transactions
from cronroute.runtime.clock import CLOCK_SKEW, clock
from cronroute.runtime.text import new_id, to_json
from cronroute.schedule import bind_schedule, resolve_zone
from cronroute.stores.protocol import Change

LONGEST_PAYLOAD = 65536
DEEPEST_PAYLOAD = 100


class Checked(NamedTuple):
    rows: ScheduleRows
    definition: Definition
    bounds: Bounds

    @property
    def first_instant(self) -> int | None:
        span = self.bounds.span(self.definition.since)
        return timing_of_text(self.definition.schedule).first(*span)


def check_id(id: object) -> str:
    """A schedule's id as text. A database's key will do, be it an integer or a UUID."""
    if type(id) is int and abs(id) >= 10**LONGEST_NAME:
        raise ValidationError(f"A schedule's id has up to {LONGEST_NAME} characters.")
    return check_name(str(id) if type(id) is int or isinstance(id, UUID) else id, "A schedule's id")


def check_schedule(
    node: Node, id: Any, given: Any, timezone: Any, payload: Any, starts: Any, ends: Any
) -> Checked:
    rows = ScheduleRows(node.name, check_id(id))
    zone = None if timezone is None else resolve_zone(timezone)
    if isinstance(given, datetime):
        in_utc(given, "A one-off's time")
    seed = f"{node.name}/{rows.id}"
    text = str(bind_schedule(given, timezone=zone, default_zone=node.timezone, seed=seed))
    # As replicas will read it. That refuses a home-made zone, whose name they wouldn't know.
    timing, since = timing_of_text(text), math.floor(clock().time())
    if timing.is_one_off and (
        late := timing.first(math.ceil(since - max(node.catch_up, ON_TIME)), since)
    ):
        since = late - 1
    bounds = NO_BOUNDS
    if starts is not None or ends is not None:
        bounds = _bounds(starts, ends, timing.zone or node.timezone)
    return Checked(rows, Definition(text, since, _payload_json(payload)), bounds)


def _bounds(starts: Any, ends: Any, zone: tzinfo) -> Bounds:
    first = None if starts is None else in_utc(starts, "`starts`", zone)
    last = None if ends is None else in_utc(ends, "`ends`", zone)
    if first and last and last <= first:
        shown = [each.astimezone(zone).isoformat() for each in (last, first)]
        raise ValidationError(f"`ends`, {shown[0]}, must be after `starts`, {shown[1]}.")
    return Bounds(*(math.ceil(each.timestamp()) if each else None for each in (first, last)))


def _payload_json(payload: Any) -> str:
    if payload is None:
        return "null"
    try:
        text = to_json(payload)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValidationError(f"A schedule's payload must be JSON: {error}.") from None
    if len(text) > LONGEST_PAYLOAD:
        unescaped = json.dumps(payload, ensure_ascii=False, separators=(",", ":"))
        if (size := len(unescaped.encode(errors="replace"))) > LONGEST_PAYLOAD:
            raise ValidationError(
                f"A schedule's payload is {size:,} bytes of JSON, and the limit is 64 KB. Keep the"
                " data in your own database, and put its id here."
            )
    _check_reads_back(payload, 1)
    return text


def _check_reads_back(value: Any, depth: int) -> None:
    """JSON would quietly turn other keys into text, and a run may lack the stack for deep nests."""
    if not isinstance(value, dict | list | tuple):
        return
    if depth > DEEPEST_PAYLOAD:
        raise ValidationError(f"A schedule's payload may be nested {DEEPEST_PAYLOAD} deep at most.")
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise ValidationError(
                    f"The keys in a schedule's payload must be text, as in JSON: {key!r:.60} would"
                    " not read back as it is. Use str()."
                )
        value = value.values()
    for member in value:
        _check_reads_back(member, depth + 1)


MOST_RECORDS = 50 * SCHEDULE_KEEP  # far more than one schedule ever has
MOST_EDITS = 10  # of one schedule, whose due instants are kept while no replica takes them
MOST_NAMED = 2 * SCHEDULE_KEEP  # instants in a tombstone. Its floor stands for older ones.


def has_same_instants(old: Definition, new: Definition) -> bool:
    if old.schedule == new.schedule:
        return True
    with suppress(ValidationError):  # the old one may be unreadable here
        timings = timing_of_text(old.schedule), timing_of_text(new.schedule)
        return all(t.is_one_off for t in timings) and len({t.first(0) for t in timings}) == 1
    return False


def putting_schedule(checked: Checked, revision: str, change: Change) -> Steps[None]:
    rows, new, bounds = checked
    task, now = TaskRows(rows.task, rows), math.floor(clock().time())
    row, state_row = yield [rows.definition, task.state]
    state = State.read(state_row) if state_row else State(born=new.since)
    due, old_bounds = checked.first_instant, NO_BOUNDS
    previous: tuple[Replaced, ...] = ()
    if old := row and Definition.read(row):
        bounds_row, head = yield [rows.bounds, task.head]
        old_bounds = Bounds.read(bounds_row, old)
        first, last = old_bounds.span(old.since)
        opens_the_past = last < now or first > bounds.span(old.since)[0]
        if has_same_instants(old, new) and (bounds == old_bounds or not opens_the_past):
            # Its instants stay as they are, even one that is due.
            new, previous = new._replace(since=old.since), state.previous
            if (new, bounds) == (old, old_bounds):
                return
            is_earlier = bounds != old_bounds and due is not None and due < (state.due or 0)
            due = due if is_earlier else state.due
        else:
            state = without_block(state)
            replaced = [*state.previous, (first, min(last, new.since), old.schedule)][-MOST_EDITS:]
            if shared := _first_shared(replaced, new, Cursor.read(head).seen):
                due, previous = min(shared.values()), tuple(shared)
            elif state.retrying:  # so that its retry is given up now
                due = now
    change.put[rows.definition] = str(new)
    if bounds != NO_BOUNDS or old_bounds != NO_BOUNDS:
        change.put[rows.bounds] = bounds.row(new)
    if due != state.due or due is None or not old or new.since != old.since or bounds != old_bounds:
        state = move_entry(change, rows, state, due, now)
    change.put[task.state] = str(state._replace(revision=revision, previous=previous))


def _first_shared(replaced: list[Replaced], new: Definition, seen: int) -> dict[Replaced, int]:
    """For each that has one, an instant after `seen` that the new schedule has too, and keeps."""
    found = {}
    for first, last, text in replaced:
        with suppress(ValidationError):
            if instant := timing_of_text(text, new.schedule).first(max(first, seen + 1), last):
                found[first, last, text] = instant
    return found


async def apply_pending(view: Transactions, router: Router, prefix: str = PENDING) -> set[str]:
    """Apply, in order, what apps' own transactions have committed. Returns the tasks concerned."""
    tasks: set[str] = set()
    while hasattr(view.store, "insert_in") and (
        page := (await view.scan([starting_with(prefix, MOST_STEPS)]))[0]
    ):
        firsts = {key.rpartition("!")[0]: key for key, _ in reversed(page)}.values()
        found = {ScheduleRows.of_pending(key).task for key in firsts}
        await view.run([partial(registering, task) for task in found - tasks])
        await view.run([partial(_applying, router, key, new_id()[:8]) for key in firsts])
        tasks |= found
    return tasks


def _applying(router: Router, key: str, revision: str, change: Change) -> Steps[None]:
    (row,) = yield [key]
    if row is None:
        return
    rows, change.put[key] = ScheduleRows.of_pending(key), None
    if put := read_pending(row):
        try:
            yield from putting_schedule(Checked(rows, *put), revision, change)
        except ValidationError:  # this process lacks its zone, so let one that has it plan it
            state = State.read(change.expect[state_key := TaskRows(rows.task, rows).state])
            state = move_entry(change, rows, state, put[0].since + 1, 0)
            change.put[rows.definition], change.put[rows.bounds] = str(put[0]), put[1].row(put[0])
            change.put[state_key] = str(state._replace(revision=revision, previous=()))
    else:
        node = router.graph.nodes.get(rows.task)
        yield from deleting(rows, node.catch_up if node else DEFAULT_CATCH_UP, change)


def deleting(
    rows: ScheduleRows, catch_up: float | None, change: Change, followers: Iterable[str] = ()
) -> Steps[bool]:
    """Returns whether it existed. What keeps a new one from repeating it stays for a while.

    That is for as long as a new one could `catch_up` on its instants. With None, nothing stays.
    """
    row, state_row = yield [rows.definition, TaskRows(rows.task, rows).state]
    if row is None:
        return False
    state = State.read(state_row)
    change.put.update(dict.fromkeys([rows.definition, rows.bounds, rows.failing]))
    if state.due is not None:
        change.put[rows.due(state.due)] = None
    for name in {rows.task, *state.followers, *followers}:
        yield from deleting_runs(TaskRows(name, rows), catch_up, change)
    return True


def deleting_runs(task: TaskRows, catch_up: float | None, change: Change) -> Steps[None]:
    keys = [task.head, task.state, task.lease, task.event_count]
    head, state, lease, events = found = yield keys
    change.put.update((key, None) for key, row in zip(keys, found, strict=True) if row)
    if head is None and lease is None and events is None:  # it has never run
        return
    runs = yield whole_folder(task.runs, MOST_RECORDS)
    for folder in (task.reruns, *((task.events, task.event_ids) if events else ())):
        change.put.update((key, None) for key, _ in (yield whole_folder(folder, MOST_RECORDS)))
    has_run, (token, holder, _) = list(State.read(state).ran), read_lease(lease)
    for key, row in runs:
        change.expect[key], change.put[key], record = row, None, Record.read(row)
        if record.is_queued and not record.get("rerun"):
            # It will now never start, so a new schedule may have its instant.
            holder = "" if holder == record.owner else holder
        elif (
            record.status not in (Status.MISSED, Status.SKIPPED)
            or record.get("rerun")
            or record.is_done
        ):
            has_run.append(int(name_in_folder(key)))
    if catch_up is None:
        return
    _leave_tombstone(change, task, Cursor.read(head).floor, has_run, State.read(state), catch_up)
    if holder:
        change.put[task.lease], change.ttl[task.lease] = lease, FREE_ROW_TTL
    elif (ttl := token / 1e6 + CLOCK_SKEW - clock().time()) > 0:
        # A new token comes from the clock, so keep this one until every clock has passed it.
        change.put[task.lease], change.ttl[task.lease] = write_lease(token), min(ttl, FREE_ROW_TTL)


def _leave_tombstone(
    change: Change, task: TaskRows, floor: int, has_run: list[int], state: State, catch_up: float
) -> None:
    """The instants are named one by one, as a new schedule may have others between them."""
    latest, now = max([floor, *has_run]), clock().time()
    ttl = min(latest + CLOCK_SKEW - now, KEEP_ENDED) + catch_up
    if ttl <= 0:
        return
    has_run = sorted(set(has_run))
    if unnamed := has_run[:-MOST_NAMED]:
        floor = max(floor, unnamed[-1])
        state = state._replace(bookmarks=tuple(b for b in state.bookmarks if b[0] >= unnamed[-1]))
    left = State(born=state.born, ran=tuple(has_run[-MOST_NAMED:]), bookmarks=state.bookmarks)
    change.put[task.head] = Cursor(floor=floor).head
    change.put[task.state] = str(left)
    change.ttl[task.head] = change.ttl[task.state] = ttl


async def clear_lock_stores(schedule: ScheduleRows, nodes: Sequence[Node], ledger: Ledger) -> None:
    """`with_lock` keeps records in a store of its own. Delete those of a deleted schedule."""

    def clearing(node: Node, change: Change) -> Steps[None]:
        # It may be the handler's store, where all is done, and the id may have been put again.
        if (yield [schedule.definition]) == [None]:
            change.put[schedule.failing] = None
            yield from deleting_runs(TaskRows(node.name, schedule), node.catch_up, change)

    for node in nodes:
        for lock in node.stack.locks:
            await Transactions(ledger.store(lock.store)).run([partial(clearing, node)])
