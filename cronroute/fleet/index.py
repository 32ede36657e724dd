"""Keeps the index of stored schedules right. It is only a cache of when each next needs a pass."""

import math
import os
import zoneinfo
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial

import tzdata  # type: ignore[import-untyped]

from cronroute.core.node import Node
from cronroute.errors import ValidationError
from cronroute.fleet.cursor import ON_TIME
from cronroute.fleet.format import (
    FOREVER,
    LOOK,
    REMOVE,
    IndexCheck,
    ScheduleRows,
    State,
    TaskRows,
    name_in_folder,
    unescape,
    whole_folder,
)
from cronroute.fleet.instants import LONGEST_BLOCKED_WAIT, Attempt
from cronroute.fleet.plan import first_of
from cronroute.fleet.series import Series, read_stored
from cronroute.fleet.timing import DAY
from cronroute.fleet.transactions import Steps, Transactions, replacing
from cronroute.runtime.clock import clock
from cronroute.runtime.text import digest
from cronroute.stores.protocol import Change

KEEP_ENDED = 7 * DAY  # for this long, a schedule with no run left stays in the store


def move_entry(change: Change, rows: ScheduleRows, state: State, at: int | None, now: int) -> State:
    """List the schedule under the time `at`. With None, list it for removal."""
    due = now + KEEP_ENDED if at is None else at
    if state.due is not None:
        change.put[rows.due(state.due)] = None
    change.put[rows.due(due)] = REMOVE if at is None else LOOK
    return _with_due(state, due)


@lru_cache(64)  # schedules that were put together mostly have the same state
def _with_due(state: State, due: int) -> State:
    return state._replace(due=due)


def next_look(series: Series, result: Attempt, now: int, soon: int) -> int | None:
    """When a stored schedule next needs a pass, after one that came to this. None means never."""
    if result.has_more_now or result.has_more_afterwards:
        return soon
    if result.block and not result.block.is_named_key:
        blocked = result.block.series.state.blocked
        waited = clock().time() - blocked.since if blocked else 0
        return now + min(max(int(waited / 10), 1), LONGEST_BLOCKED_WAIT)
    at = min(first_of(series.spans(FOREVER), now + 1) or math.inf, result.retry_at)
    is_held = series.is_paused and (series.state.retrying or first_of(series.spans(now)))
    if result.block or is_held:
        # The key's queue or `resume` brings it back. This is for 0.2, which knows neither.
        at = min(at, now + DAY)
    return None if at == math.inf else math.ceil(at)


def zone_rules() -> str:
    """A digest of this process's rules for time zones."""
    return _zone_rules(zoneinfo.TZPATH)


@lru_cache(1)
def _zone_rules(folders: tuple[str, ...]) -> str:
    sizes = []
    for folder in folders:
        for path, _, names in os.walk(folder):
            for name in names:
                with suppress(OSError):  # a broken link
                    sizes.append((name, os.path.getsize(os.path.join(path, name))))
    return digest(tzdata.IANA_VERSION, sorted(sizes))[:12]


def registering(task: str, change: Change) -> Steps[None]:
    """Entries are about to be written by this process's zone rules."""
    (row,) = yield [key := TaskRows(task).registration]
    if row is None:
        change.put[key] = str(IndexCheck(zone_rules()))
    elif (check := IndexCheck.read(row)).rules not in ("", zone_rules()):
        change.put[key] = str(check._replace(rules=""))


def noting_leap(task: str, now: int, change: Change) -> Steps[None]:
    (row,) = yield [key := TaskRows(task).registration]
    if row is not None and now > ((check := IndexCheck.read(row)).leapt or 0):
        change.put[key] = str(check._replace(leapt=now))


def check_to_make(row: str, now: float) -> IndexCheck | None:
    """An entry may be too late if other zone rules, or a clock that was ahead, have placed it."""
    check, rules = IndexCheck.read(row), zone_rules()
    if check.leapt is not None and check.leapt > max(now, clock().time()) + ON_TIME:
        return IndexCheck(rules, "")
    if check.unchecked is None:
        return None if check.rules == rules else check._replace(rules=rules, unchecked="")
    return check if check.rules == rules else check._replace(rules="")


async def check_some(
    view: Transactions, chain: Sequence[Node], row: str, check: IndexCheck, now: int, most: int
) -> None:
    """Correct the entries of the next few schedules. Replicas take turns, and any can go on."""
    task, keep, real_now = TaskRows(chain[0].name), view.store.keep, max(now, clock().time())
    (page,) = await view.scan([whole_folder(task.schedules, most, start=check.unchecked or "")])
    ids = [name_in_folder(key) for key, _ in page]
    schedules = (ScheduleRows(task.name, unescape(id)) for id in ids)
    await view.run([partial(_correcting, chain, rows, keep, real_now) for rows in schedules])
    checked = check._replace(unchecked=ids[-1] + "!" if len(ids) == most else None)
    await view.run([replacing(task.registration, row, str(checked))])


def _correcting(
    chain: Sequence[Node], rows: ScheduleRows, keep: int, now: float, change: Change
) -> Steps[None]:
    """Moving an entry only earlier is safe, and keeps replicas that disagree from fighting."""
    try:
        stored = yield from read_stored(change, chain, rows, keep, now)
    except ValidationError:
        return
    if stored is None:
        return
    first = stored.family[rows.task]
    # What a held key blocks has a later entry on purpose.
    at = first_of(first.unseen(FOREVER), int(now) + 1 if first.state.blocked else 0)
    if at is not None and at < (first.state.due or FOREVER) and not first.state.paused:
        first.state = move_entry(change, rows, first.state, at, int(now))
        for series in stored.family.values():
            series.save(change)
