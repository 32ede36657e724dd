"""A claim is one task's right to run for one occurrence. A group is claimed whole, in one change.

This is what all kinds share: starting a claimed task, and recording how it ended.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, ClassVar

from cronroute.core.node import Node
from cronroute.core.occurrence import Occurrence, Outcome, Settled
from cronroute.core.plan import Job
from cronroute.core.report import Run, Status
from cronroute.errors import LockHeld, LockLost
from cronroute.fleet.batches import Batch
from cronroute.fleet.declarations import declared
from cronroute.fleet.format import (
    Pause,
    Record,
    RecordWriter,
    ScheduleRows,
    TaskRows,
    result_members,
)
from cronroute.fleet.leases import Holder, lease_lost
from cronroute.fleet.progress import Watch
from cronroute.fleet.session import Session
from cronroute.fleet.state import note_failure
from cronroute.fleet.transactions import Steps
from cronroute.runtime.clock import clock
from cronroute.stores.protocol import Change

SUCCEEDED = Status.SUCCEEDED  # looking it up on its enum shows in a tick of thousands
RESULT_LIMIT = 2048  # characters of JSON that `keep_result` keeps


class Request:
    """What all the claims of one occurrence share."""

    def __init__(
        self,
        occurrence: Occurrence,
        caller: str,
        placed: Collection[str],
        watches: dict[str, Watch],
        is_late: bool,
        schedule: ScheduleRows | None,
        detail: Any,
    ) -> None:
        self.occurrence = occurrence
        self.caller = caller
        self.placed = placed
        self.watches = watches
        self.is_late = is_late
        """Whether it catches up. Then it is no news that another replica got there first."""
        self.schedule = schedule
        self.detail = detail
        self.clock = clock()
        self.writer: RecordWriter
        self.record_name: str

    def can_start_now(self, job: Job) -> bool:
        node = job.node
        return not (
            job.after
            or node.stack.start_delay
            or (node.needs_place_first and node.name not in self.placed)
            or node.name in self.occurrence.settled
        )


class Claim(Holder):
    """One task's part of a GroupClaim."""

    __slots__ = (
        "change",
        "earlier",
        "final_run",
        "is_won",
        "job",
        "key",
        "last_success",
        "may_own",
        "needs_own_lease",
        "node",
        "outcome",
        "rows",
        "starts",
    )

    def __init__(
        self, session: Session, job: Job, schedule: ScheduleRows | None, needs_own_lease: bool
    ) -> None:
        self.job = job
        self.node: Node = job.node
        self.rows = TaskRows(job.node.name, schedule) if schedule else declared(job.node).rows
        Holder.__init__(self, session, self.rows.escaped)
        if not schedule:
            self.lasting_lease = self.rows.lease
        self.needs_own_lease = needs_own_lease
        self.key = ""  # its record's
        self.starts = False
        """Whether the latest step marks it as started, or is to."""
        self.is_won = False
        """Whether the latest step took its record."""
        self.may_own = False
        """Whether its record may be ours. After a lost reply, that can't be known."""
        self.outcome: Outcome | None = None
        self.earlier: Record | None = None  # the record that it replaces, or that stood in its way
        self.last_success: int | None = None
        self.change: Change | None = None  # the latest that it wrote
        self.final_run: Run | None = None
        """How a thread that outlived the run ended. It prevails, in whatever order writes land."""

    def recall(self, change: Change, keys: list[str]) -> list[str | None] | None:
        """Once only: these rows as its last change left them. If they differ, the write fails."""
        last, self.change = self.change, None
        if last is None:
            return None
        read, written, _ = last
        try:
            for key in keys:
                change.expect[key] = written[key] if key in written else read[key]
        except KeyError:
            change.expect.clear()
            return None
        return list(change.expect.values())

    def overlap(self, held: LockHeld) -> Outcome:
        return Outcome(Status.SKIPPED, str(held), held, elsewhere=True, deferred=True)


class GroupClaim(ABC):
    """The claims, in one store, of tasks that `after` joins. A subclass has one kind's rules."""

    is_exclusive: ClassVar[bool] = True
    """Whether `store=` keeps its runs from overlapping."""

    __slots__ = (
        "claims",
        "has_begun",
        "is_main",
        "is_started",
        "may_stand_by",
        "outcome",
        "request",
        "session",
    )

    def __init__(
        self, request: Request, session: Session, jobs: Sequence[Job], is_main: bool
    ) -> None:
        """`is_main` says whether this is the handler's store, and not only a lock's."""
        self.request = request
        self.session = session
        self.is_main = is_main
        needs_leases = is_main and self.is_exclusive
        self.claims = [Claim(session, job, request.schedule, needs_leases) for job in jobs]
        self.outcome: Outcome | None = None
        """What keeps all its tasks from running, whatever their claims say."""
        self.is_started = False
        """Whether the store says that an instant's group has started."""
        self.has_begun = False
        self.may_stand_by = False
        """Whether this is the whole group's only claim, so that one change can take it over."""

    @classmethod
    @abstractmethod
    def prepare(cls, request: Request) -> None:
        """Give the request its `writer` and `record_name`."""

    @abstractmethod
    def submit(self, batch: Batch) -> None:
        """Add the step that claims the group. It gives each claim that lost an `outcome`."""

    def after_commit(self) -> bool:
        """The step of `submit` is in. Returns whether it found that the store has lost data."""
        for claim in self.claims:
            claim.may_own = claim.is_won
        return False

    @property
    def refusal(self) -> Outcome | None:
        """If none of it is ours, an outcome that stands for the whole."""
        if self.outcome or any(claim.is_won or not claim.outcome for claim in self.claims):
            return self.outcome
        return self.claims[0].outcome

    @property
    def needs_recheck(self) -> bool:
        """Whether its tasks may need catching up."""
        return False

    @property
    def waits_elsewhere(self) -> bool:
        """Whether another replica has it, and this one could take it over if that one stops."""
        return False

    def withdraw(self) -> bool:
        """Give it up for others to run, if it hasn't begun and its kind allows that."""
        return False

    def hands_back(self, run: Run) -> bool:
        """Whether a run that ended like this goes on record as never started."""
        return False

    async def admit(self, claim: Claim) -> None:  # noqa: B027 (only some kinds need it)
        """The task has a place."""

    async def start(self, claim: Claim) -> None:
        """Commit that the task has started, and hold its own lease. Raises Settled or LockLost."""
        session, name = self.session, claim.node.name
        if not claim.starts and session.is_alive:
            await session.commit_with_retry(partial(self._starting, claim))
        if claim.outcome:
            raise Settled(claim.outcome)
        if not (claim.starts and session.is_alive):
            raise lease_lost(name)
        if claim.needs_own_lease and not claim.leases.get(claim.rows.lease):
            await self.acquire(claim, name, claim.node.stack.start_delay, claim.rows.lease)
        self.has_begun = True

    async def acquire(self, claim: Claim, name: str, wait: float, key: str | None = None) -> None:
        try:
            await claim.acquire(name, wait, key)
        except LockHeld as held:
            raise Settled(claim.overlap(held)) from None

    def _starting(self, claim: Claim, change: Change) -> Steps[None]:
        if claim.is_closed:
            return
        session, rows = self.session, claim.rows
        is_alive, record, lease, _ = yield [session.key, claim.key, rows.lease, rows.state]
        # A record that is gone was dropped as old, which no other replica can undo.
        is_ours = bool(is_alive) and (record is None or session.owns(Record.read(record).owner))
        claim.outcome = (yield from self.check_start(claim)) if is_ours else None
        claim.starts = is_ours and claim.outcome is None
        if claim.starts:
            if claim.needs_own_lease:
                yield from claim.take(change, rows.name, rows.lease, lease)
            if record is not None:
                now = self.request.clock.time()
                change.put[claim.key] = self.request.writer.started(session.id, now)
            claim.change = change

    def check_start(self, claim: Claim) -> Steps[Outcome | None]:
        """A reason not to start a claimed task after all."""
        yield from ()
        return None

    def finishing(self, claim: Claim, run: Run, release: bool, change: Change) -> Steps[None]:
        """Record the run, unless another replica has taken it over since, and free its keys."""
        leases = list(claim.leases) if release else []
        keys = [claim.key, *self.rows_to_finish(claim), *leases]
        record, *rows = claim.recall(change, keys) or (yield keys)
        run = claim.final_run or run
        if record is not None and self.session.owns(record.split(" ", 2)[1]):
            self.write_ending(change, claim, run, record, rows)
            if claim.rows.schedule and run.status not in (Status.SUCCEEDED, Status.SKIPPED):
                note_failure(change, claim.rows)
        if leases:
            if claim.rows.schedule:  # its lease is deleted with it, unless it has already gone
                claim.lasting_lease = claim.rows.lease if record else ""
            claim.release(change, zip(leases, rows[-len(leases) :], strict=False))

    def rows_to_finish(self, claim: Claim) -> tuple[str, ...]:
        """The other rows that `write_ending` needs."""
        return ()

    def write_ending(
        self, change: Change, claim: Claim, run: Run, record: str, rows: list[str | None]
    ) -> None:
        change.put[claim.key] = self.ended(claim, run)

    def ended(self, claim: Claim, run: Run) -> str:
        started = run.started_at
        return self.request.writer.ended(
            status_on_record(run),
            self.session.id,
            None if started is None else (started.timestamp(), run.duration or 0, run.attempts),
            run.reason,
            "" if run.result is None else self.result_on_record(claim, run),
        )

    def result_on_record(self, claim: Claim, run: Run) -> str:
        return result_members(run.result, RESULT_LIMIT * claim.node.task.keep_result, False)

    def close(self) -> None:  # noqa: B027 (only some kinds need it)
        """All its tasks have ended."""


def status_on_record(run: Run) -> Status:
    return Status.LOST if run.error and isinstance(run.error, LockLost) else run.status


def paused(pause: Pause) -> Outcome:
    reason = f"it is paused: {pause.reason}" if pause.reason else "it is paused"
    return Outcome(Status.SKIPPED, reason, elsewhere=True, deferred=True)
