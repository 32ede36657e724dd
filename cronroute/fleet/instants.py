"""Once per instant: claiming a group of tasks, and accounting for the instants that nobody took."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from cronroute.fleet.claims import Claim, Terms, settle
from cronroute.fleet.leases import owner_of
from cronroute.fleet.rows import (
    NEVER,
    NOBODY,
    Head,
    Record,
    Status,
    TaskRows,
    escape,
    lease_key,
    session_key,
    slot,
    to_json,
    whole,
)
from cronroute.fleet.transactions import Steps
from cronroute.stores.protocol import Change

MISSED = str(Record(Status.MISSED, NOBODY))
CLOCK_SKEW = 60  # seconds by which the clocks of replicas and schedulers may differ
INTERRUPTED = (Status.LOST, Status.CANCELLED)
TOO_OLD = Record(
    Status.SKIPPED, NOBODY, to_json({"reason": "too old: its record has been dropped"})
)
SPLIT_GROUP = Record(
    Status.SKIPPED,
    NOBODY,
    to_json({"reason": "its group was claimed without it, by a replica with other tasks"}),
)


class Timing(NamedTuple):
    """When a task is due."""

    digest: str
    instants: Callable[[int, int], Iterator[int]]  # from the first to the last, latest first
    served_since: int | None = None  # the store may have been down ever since
    resumed_at: int = NEVER  # it was removed, and added again then


def claiming(
    terms: Terms,
    record_missed: bool,
    claims: Sequence[Claim],
    timings: Sequence[Timing],
    repeat_since: float | None,
    change: Change,
) -> Steps[None]:
    """Claim the instant for all of a group, or for none of it.

    A group that was interrupted is claimed again if it was last claimed after `repeat_since`.
    """
    instant, session = terms.instant, claims[0].session
    keep = session.store.keep
    rows = yield [key for claim in claims for key in (claim.rows.head, claim.key, claim.rows.lease)]
    heads = [Head.read(row) for row in rows[::3]]
    records: dict[str, Record] = {}
    if any(rows[1::3]):
        records = yield from settle(change, zip([c.key for c in claims], rows[1::3], strict=True))
    # Our own records are there after a lost reply. They are written again, to be sure of them.
    taken = [r for r in records.values() if r.status != Status.MISSED and not session.owns(r.owner)]
    repeat = bool(taken) and _may_repeat(taken, heads, instant, repeat_since)
    too_old = [
        instant <= head.floor and claim.key not in records
        for claim, head in zip(claims, heads, strict=True)
    ]
    won = (repeat or not taken) and not any(too_old)
    busy = any(record.status == Status.RUNNING for record in taken)
    if won and len(records) == len(claims) and not session.owns(records[claims[0].key].owner):
        # A second chance isn't spent on a run that would be skipped.
        busy = yield from _any_key_held(claims)
        won = not busy
    for index, claim in enumerate(claims):
        head, record = heads[index], records.get(claim.key)
        claim.won, claim.busy = won, busy
        if record and not session.owns(record.owner):
            claim.earlier = record
        if repeat:
            claim.repeats = instant
        claim.leases.clear()
        if won:
            if claim.starts_at_once and claim.leases_at_start:
                lease_row = rows[3 * index + 2]
                yield from claim.take(change, claim.rows.name, claim.rows.lease, lease_row)
            change.put[claim.key] = claim.record(terms)
        elif record or too_old[index]:
            claim.earlier = record or TOO_OLD
            continue
        else:
            claim.earlier = SPLIT_GROUP
            change.put[claim.key] = str(SPLIT_GROUP)
        head.claimed = max(head.claimed, instant)
        head.kept += record is None
        if record_missed and record is None and 0 < head.seen - instant <= CLOCK_SKEW:
            yield from _fill_behind(change, claim.rows, head, timings[index], instant, keep)
        missed_until = instant - 1 if record_missed else None
        _account(change, claim.rows, head, timings[index], instant, missed_until, keep - 1)
        if head.kept > keep:
            yield from _trim(change, claim.rows, head, keep)
        change.put[claim.rows.head] = str(head)


def _any_key_held(claims: Sequence[Claim]) -> Steps[bool]:
    keys = [claim.rows.lease for claim in claims if claim.needs_own_lease or not claim.other_keys]
    keys += [lease_key(escape(key)) for claim in claims for key in claim.other_keys]
    owners = filter(None, map(owner_of, (yield keys)))
    return any((yield [session_key(owner) for owner in owners]))


def _may_repeat(taken: list[Record], heads: list[Head], instant: int, since: float | None) -> bool:
    return (
        since is not None
        and any(record.status in INTERRUPTED for record in taken)
        and all(record.status not in (Status.RUNNING, Status.FAILED) for record in taken)
        and all(head.claimed <= instant for head in heads)
        and all(record.details.get("claimed", since) >= since for record in taken)
    )


def _account(
    change: Change,
    rows: TaskRows,
    head: Head,
    timing: Timing,
    until: int,
    missed_until: int | None,
    most: int,
) -> int:
    """Move the head up to `until`, recording the instants on the way as missed, and count them."""
    missed = 0
    if head.schedule != timing.digest:  # a new task or a changed schedule never back-fills
        if head.schedule == NOBODY:
            change.put[rows.listing] = "1"
        head.schedule = timing.digest
        head.seen = max(head.seen, until if timing.served_since is None else timing.served_since)
    head.seen = max(head.seen, timing.resumed_at)
    if missed_until is not None and head.seen < missed_until:
        for instant in islice(timing.instants(head.seen + 1, missed_until), most):
            change.put[rows.runs + slot(instant)] = MISSED
            missed += 1
    head.kept += missed
    head.seen = max(head.seen, until)
    return missed


def _fill_behind(
    change: Change, rows: TaskRows, head: Head, timing: Timing, instant: int, keep: int
) -> Steps[None]:
    """A slow clock's first instant comes before a fast one's: leave no hole between them."""
    keys = [rows.runs + slot(later) for later in timing.instants(instant + 1, head.seen)]
    for key, row in zip(keys, (yield keys), strict=True):
        if row is None and head.kept < keep:
            change.put[key] = MISSED
            head.kept += 1


def _trim(change: Change, rows: TaskRows, head: Head, keep: int) -> Steps[None]:
    oldest = yield whole(rows.runs, head.kept - keep, descending=False)
    for key, row in oldest:
        if key not in change.put:
            change.expect[key], change.put[key] = row, None
            head.kept -= 1
            if not row.startswith(Status.MISSED):  # an instant that never ran can't run twice
                head.floor = max(head.floor, int(key.removeprefix(rows.runs)))


@dataclass(slots=True)
class Survey:
    """Records what a task has missed up to `until`, and finds how its latest instant stands."""

    rows: TaskRows
    timing: Timing
    until: int
    keep: int
    missed: int = 0
    found_lost: bool = False
    latest: int | None = None
    status: str | None = None  # of the latest instant, unless it has no record or was overtaken

    def __call__(self, change: Change) -> Steps[None]:
        rows = self.rows
        self.status = None
        self.latest = next(self.timing.instants(0, self.until), None)
        key = rows.runs + slot(self.latest or 0)
        head_row, row = yield [rows.head, key]
        head = Head.read(head_row)
        known, seen = head.schedule == self.timing.digest, head.seen
        self.missed = _account(change, rows, head, self.timing, self.until, self.until, self.keep)
        if head.kept > self.keep:
            yield from _trim(change, rows, head, self.keep)
        if self.missed or not known or self.timing.resumed_at > seen:
            change.put[rows.head] = str(head)
        if (known or self.missed) and self.latest is not None and head.claimed <= self.latest:
            records = yield from settle(change, [(key, change.put.get(key, row))])
            self.status = records[key].status if records else None
        self.found_lost = self.status == Status.LOST and key in change.put
