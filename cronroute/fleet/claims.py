"""A claim: one task's right to run for one instant or event, and the record of how it went."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from cronroute.fleet.leases import Holder
from cronroute.fleet.rows import NOBODY, Head, Record, Status, TaskRows, session_key
from cronroute.fleet.transactions import Steps
from cronroute.stores.protocol import Change

NEVER_RAN = (Status.SKIPPED, Status.MISSED)


class Terms(NamedTuple):
    """What all the claims of one tick or event share."""

    instant: int
    name: str  # of its new records
    claimed: str  # the details of a record that waits for its turn
    started: str


@dataclass(slots=True, kw_only=True, eq=False)
class Claim(Holder):
    """The steps that claim a group fill in the fields from `won` on and, for an event, `key`."""

    rows: TaskRows
    key: str  # the record's
    starts_at_once: bool  # its claim does the work of `starting`, which saves two round trips
    needs_own_lease: bool
    leases_at_start: bool
    other_keys: list[str]  # those of its locks
    won: bool = False
    earlier: Record | None = None  # the record that stood in its way, or that it replaces
    busy: bool = False  # it lost only because the task is running, or one of the keys is held
    repeats: int | None = None  # the instant, if an earlier run of it was lost or cancelled

    def record(self, terms: Terms) -> str:
        return (
            f"running {self.session.id} {terms.started if self.starts_at_once else terms.claimed}"
        )

    def starting(self, details: str, change: Change) -> Steps[None]:
        """Mark the task as started, unless the claim has lapsed or been overtaken."""
        session, rows = self.session, self.rows
        alive, record, lease = yield [session.key, self.key, rows.lease]
        # A record that is gone was dropped as old, which no other replica can undo.
        self.won = bool(alive) and (record is None or session.owns(Record.read(record).owner))
        if self.won and self.repeats is not None:
            self.won = Head.read((yield [rows.head])[0]).claimed <= self.repeats
        if self.won and self.leases_at_start:
            yield from self.take(change, rows.name, rows.lease, lease)
        if self.won and record is not None:
            change.put[self.key] = f"running {session.id} {details}"

    def finishing(self, status: Status, details: str, release: bool, change: Change) -> Steps[None]:
        """Record the outcome, unless another replica has taken the instant over since."""
        keys = list(self.leases) if release else []
        record, *leases = yield [self.key, *keys]
        if record is not None and self.session.owns(record.split(" ", 2)[1]):
            owner = NOBODY if status is Status.MISSED else self.session.id
            change.put[self.key] = f"{status} {owner} {details}"
            if self.repeats is not None and self.earlier and status in NEVER_RAN:
                change.put[self.key] = str(self.earlier)
        self.release(change, dict(zip(keys, leases, strict=True)))


def settle(change: Change, rows: Iterable[tuple[str, str | None]]) -> Steps[dict[str, Record]]:
    """The records in these rows, which have been read, with those of dead sessions marked lost.

    The mark is a write, so it fails, and the step runs again, if the run has just ended.
    """
    records = {key: Record.read(row) for key, row in rows if row is not None}
    running = [key for key, record in records.items() if record.status == Status.RUNNING]
    if running:
        sessions = yield [session_key(records[key].owner) for key in running]
        for key, alive in zip(running, sessions, strict=True):
            if not alive:
                records[key] = records[key]._replace(status=Status.LOST)
                change.put[key] = str(records[key])
    return records
