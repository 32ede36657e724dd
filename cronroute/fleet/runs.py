"""A claimed run, from its claim to its record. Instants, events and runs by hand all go this way.

A claim isn't a start. While no task of a scheduled group is running or has run, its records say
so, and it passes to another replica at a shutdown or a crash.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Literal, NamedTuple, Protocol

from cronroute.core.context import Lease
from cronroute.core.node import Node
from cronroute.core.occurrence import Occurrence, Once, Outcome, Settled
from cronroute.core.report import Run, Status
from cronroute.core.task_run import TaskRun
from cronroute.errors import CronrouteError, LockHeld, LockLost, StoreUnavailable
from cronroute.fleet.cursor import Cursor
from cronroute.fleet.format import (
    Blocked,
    Definition,
    Record,
    RecordWriter,
    State,
    TaskRows,
    read_lease,
    result_members,
)
from cronroute.fleet.leases import Holder, lease_lost
from cronroute.fleet.plan import INTERRUPTED
from cronroute.fleet.records import (
    ON_REQUEST,
    ask_for_a_look,
    hand_over,
    moment,
    note_problem,
    with_block,
    with_success,
    without_block,
)
from cronroute.fleet.session import Session
from cronroute.fleet.timing import Timing, declared, stuck_limit
from cronroute.fleet.transactions import Steps
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import explain
from cronroute.runtime.places import Place
from cronroute.runtime.process import note_late
from cronroute.stores.protocol import Change

Phase = Literal["waiting", "running", "ended", "handed over"]
Move = Literal["start", "wait", "end", "hand over"]

TRANSITIONS: dict[tuple[Phase, Move], Phase] = {
    # A run waits for jitter, a key, its dependencies, its next attempt, or a place.
    ("waiting", "start"): "running",
    ("running", "wait"): "waiting",
    ("waiting", "end"): "ended",
    ("running", "end"): "ended",
    ("waiting", "hand over"): "handed over",
}

SUCCEEDED = Status.SUCCEEDED  # looking it up on its enum shows in a tick of thousands
RESULT_LIMIT = 2048  # characters of JSON that `keep_result` keeps
PAUSE_POLL = 5  # seconds between looks at whether a pause has ended
SHORT_PAUSE = 1  # seconds between attempts that aren't worth a write
SHORT_PAUSE_IF_METERED = 60  # a Worker has only 50 queries for a whole tick


def _echo(reason: str) -> Outcome:
    return Outcome(Status.SKIPPED, reason, elsewhere=True, is_echo=True)


HANDED_OVER = _echo("it was waiting, and was left for another replica")
TAKEN_OVER = _echo("it hadn't begun, and was taken over")
DELETED = _echo("its schedule was deleted")
OVERTAKEN = _echo("a later instant has started")
CANCELLED = Outcome(Status.CANCELLED, ON_REQUEST)


class Retry(NamedTuple):
    """The attempt that a run waits for."""

    at: float
    attempts: int  # those that have been made
    started: float  # when the first began
    reason: str
    error: Exception

    @classmethod
    def of_record(cls, record: Record) -> Retry:
        at, attempts, started, reason = map(record.get, ("retry_at", *cls._fields[1:4]))
        return cls(at, attempts, started, reason, CronrouteError(reason))

    @property
    def given_up(self) -> Outcome:
        return Outcome(Status.FAILED, self.reason, self.error)


class Keeper(Protocol):
    """What a ticket needs of its ledger."""

    open_tickets: dict[Ticket, None]
    stop_by: float | None  # at a shutdown, when its grace ends

    def check_on(self, ticket: Ticket) -> None: ...

    def record_after_background_work(self, ticket: Ticket, run: Run) -> None: ...


class Claim:
    """The tickets, in one store, of the tasks of a group."""

    timing: Timing | None = None  # only a scheduled run has one
    hands_over_retries = False
    waits_for_keys = False  # however long that takes
    may_be_queued = False  # its records may still say that it can be taken over
    is_handed_over = False
    place: Place | None = None  # one that is set aside for its first task
    is_alone = False  # it has one ticket, and its session has no other claim
    on_end: Callable[[], object] | None = None

    def __init__(
        self, ledger: Keeper, session: Session, occurrence: Occurrence, writer: RecordWriter
    ) -> None:
        self.ledger = ledger
        self.session = session
        self.occurrence = occurrence
        self.writer = writer
        self.tickets: dict[str, Ticket] = {}  # those that haven't ended
        self.started: list[Ticket] = []

    @property
    def can_hand_over(self) -> bool:
        """Whether another replica could run it, and repeat nothing."""
        begun = (ticket for ticket in self.started if ticket.has_begun)
        first = next(begun, None)
        if first is None or self.timing is None:
            return self.timing is not None
        return self.hands_over_retries and first.is_between_attempts and not any(begun)

    @property
    def is_waiting(self) -> bool:
        return self.can_hand_over and all(ticket.phase != "running" for ticket in self.started)

    def end(self) -> None:
        """All its tickets are closed."""
        if not self.is_handed_over:
            self.started = []  # they point back here, and its occurrence may hold large results
        if self.on_end:
            self.on_end()

    def discard(self, names: Iterable[str]) -> None:
        """These tasks' tickets are known not to have been won."""
        for name in list(names):
            del self.ledger.open_tickets[self.tickets.pop(name)]

    def abandon(self) -> None:
        """It was cut short, and may or may not have been made. None of it will start here."""
        if self.place:
            self.place.release()
        for name, ticket in list(self.tickets.items()):
            outcome = ticket.outcome_if_cancelled() or Outcome(Status.CANCELLED, "it never began")
            ticket.change = None
            ticket.finish(self.occurrence.new_run(name, *outcome[:3]), None)

    def hand_over(self) -> None:
        if not self.is_handed_over:
            self.is_handed_over = True
            for ticket in list(self.tickets.values()):
                ticket.stop(HANDED_OVER)


class Ticket(Holder):
    """Implements `core.task_run.Ticket`."""

    phase: Phase = "waiting"
    has_begun = False  # its middleware or function has been let go
    outcome: Outcome | None = None  # what keeps it from running
    retry: Retry | None = None
    task_run: TaskRun | None = None  # from its turn until it ends
    is_held = False  # a pause holds its next attempt, and it can't be handed over
    needs_own_lease = True
    schedule_version = ""  # a retry is given up if this changes
    replay_once_started = ""
    last_success: int | None = None
    replaces: Record | None = None  # an interrupted run's record, to put back if it doesn't run
    change: Change | None = None  # its latest that is known to have been made
    final_run: Run | None = None
    has_live_thread = False  # that has outlived the run, and keeps its keys

    # What it is busy with, for the check on whether it is stuck.
    activity: Literal["attempt", "key", "place"] | None = None
    activity_since = 0.0  # on the monotonic clock
    is_flagged = False
    wanted_key = ""

    def __init__(self, claim: Claim, node: Node, rows: TaskRows, key: str) -> None:
        super().__init__(claim.session, rows.escaped)
        self.claim, self.node, self.rows, self.key = claim, node, rows, key
        claim.tickets[node.name] = self
        claim.ledger.open_tickets[self] = None

    def move(self, move: Move) -> None:
        self.phase = TRANSITIONS[self.phase, move]
        if move == "start" and self not in self.claim.started:
            self.claim.started.append(self)

    @property
    def is_between_attempts(self) -> bool:
        thread_may_succeed = self.task_run is not None and self.task_run.thread_may_succeed
        return self.retry is not None and not thread_may_succeed

    @property
    def stuck_limit(self) -> float:
        return stuck_limit(self.node, self.claim.timing, self.claim.occurrence.at)

    def unfinished_record(self, is_group_waiting: bool) -> str:
        writer, owner, retry = self.claim.writer, self.session.id, self.retry
        if self.phase == "running":
            if retry is None:
                return writer.started(owner, clock().time())
            record = Record.read(writer.started(owner, retry.started))
            return str(record.amended(attempts=retry.attempts + 1))
        if retry is None:
            is_behind_retry = any(ticket.retry for ticket in self.claim.started)
            return (
                writer.queued(owner, is_behind_retry) if is_group_waiting else writer.claimed(owner)
            )
        # Release 0.2 leaves a failed record alone, and would run one that is queued from the start.
        status = Status.FAILED if is_group_waiting else Status.RUNNING
        timing = retry.started, clock().time() - retry.started, retry.attempts
        record = Record.read(writer.ended(status, owner, timing, retry.reason))
        return str(record.amended(retry_at=retry.at, schedule=self.schedule_version or None))

    # Its turn.

    def open(self, task_run: TaskRun) -> Outcome | None:
        if self.task_run is None and (ctx := task_run.ctx):
            self.task_run = task_run
            if self.last_success is not None and self.last_success < task_run.occurrence.at:
                ctx.last_success = moment(self.last_success)
            if self.retry:
                ctx.attempt, ctx.resumed, task_run.has_called = self.retry.attempts + 1, True, True
                task_run.run.started_at = moment(self.retry.started)
        return self.outcome

    async def start(self) -> None:
        task_run, own = self.task_run, self.rows.lease
        assert task_run
        assert task_run.ctx
        while True:
            if task_run.place is None and self.node.needs_place:
                self._note_activity("place")
                await task_run.take_place()
            if not self.session.is_alive:
                raise lease_lost(self.node.name)
            if self.phase == "waiting" or self.is_flagged:
                await self._commit_start(task_run)
            if self.outcome:
                raise Settled(self.outcome)
            if self.phase == "running":
                break
            if self.is_held and self.retry and self.claim.ledger.stop_by is not None:
                raise Settled(self.retry.given_up)
            if self.is_held:
                task_run.release_place()
                self.activity = None
                with task_run.limits_paused():
                    await asyncio.sleep(PAUSE_POLL)
            else:
                await self._wait_for(self.node.name, own, self.node.stack.start_delay)
        self.has_begun, self.retry = True, None
        self.claim.may_be_queued = False
        self._note_activity("attempt")
        if self.needs_own_lease and task_run.ctx.lease is None:
            task_run.ctx.lease = self.leases[own]

    async def _commit_start(self, task_run: TaskRun) -> None:
        if self.phase == "waiting":
            self.move("start")
        self.replay, self.is_flagged, has_started = self.replay_once_started, False, False
        tried: list[Change] = []
        try:
            with task_run.limits_paused():
                await self.session.commit_with_retry(partial(self._starting, tried))
            self.change = tried[-1] if self.key in tried[-1].put else None
            has_lease = not self.needs_own_lease or self.leases.get(self.rows.lease)
            has_started = bool(has_lease) and not (self.outcome or self.is_held)
        finally:
            if not has_started:
                self.move("wait")
        if self.outcome is HANDED_OVER:
            self.claim.hand_over()

    def _starting(self, tried: list[Change], change: Change) -> Steps[None]:
        tried.append(change)
        if self.is_closed or self.outcome:
            return
        rows = self.rows
        keys = [self.key, rows.lease, rows.state, declared(self.node).rows.state]
        known = self._recall(change, keys)
        if known and read_lease(known[1])[1]:  # its key was held then, but may be free by now
            change.expect.clear()
        elif known:
            change.expect[self.session.key] = "1"
        is_alive, row, lease, *states = yield [self.session.key, *keys]
        is_paused = any(State.read(state).paused for state in states)
        self.is_held = is_paused and self.retry is not None and self.claim.timing is not None
        if not is_alive:
            self.outcome = Outcome.failure(lease_lost(self.node.name))
        elif outcome := (yield from self._reason_not_to_start(row, is_paused)):
            self.outcome = outcome
        elif self.is_held:
            return
        elif not self.needs_own_lease or (
            yield from self.take(change, rows.name, rows.lease, lease)
        ):
            yield from self._write_records(change)

    def _reason_not_to_start(self, row: str | None, is_paused: bool) -> Steps[Outcome | None]:
        claim, retry = self.claim, self.retry
        if row is None:  # its stored schedule is deleted, but a group that has begun goes on
            return retry.given_up if retry else DELETED if claim.can_hand_over else None
        record = Record.read(row)
        if not self.session.owns(record.owner):
            return TAKEN_OVER
        if record.get("cancel"):
            return CANCELLED
        if retry and claim.timing and self.needs_own_lease and self.rows.schedule:
            (definition,) = yield [self.rows.schedule.definition]
            if not definition or str(Definition.read(definition).since) != self.schedule_version:
                return retry.given_up
        if self.replaces and Cursor.read((yield [self.rows.head])[0]).claimed > claim.occurrence.at:
            return OVERTAKEN
        return HANDED_OVER if is_paused and claim.can_hand_over else None

    def _write_records(self, change: Change) -> Steps[None]:
        """Its own record as it now stands, and its group's if they say otherwise of the group."""
        claim, is_waiting = self.claim, self.claim.is_waiting
        claim.may_be_queued |= is_waiting
        tickets = list(claim.tickets.values()) if claim.may_be_queued else [self]
        for ticket, row in zip(tickets, (yield [each.key for each in tickets]), strict=True):
            record = row and Record.read(row)
            if not record or not self.session.owns(record.owner) or record.get("cancel"):
                continue
            if ticket is self or (record.is_queued or record.awaits_retry) != is_waiting:
                change.put[ticket.key] = ticket.unfinished_record(is_waiting)

    async def acquire(self, name: str, key: str, wait: float) -> Lease:
        """A lock's key. Raises Settled if it is still held after `wait` seconds."""
        lease = self.leases.get(key) or await self.try_to_acquire(name, key)
        return lease or await self._wait_for(name, key, wait)

    async def _wait_for(self, name: str, key: str, seconds: float) -> Lease:
        assert self.task_run
        self.task_run.release_place()
        self.wanted_key = key
        self._note_activity("key")
        try:
            with self.task_run.limits_paused():
                lease = await self.wait_for(
                    name, key, math.inf if self.claim.waits_for_keys else seconds
                )
        except LockHeld as held:
            raise Settled(overlap(held)) from None
        self._note_activity("attempt" if self.phase == "running" else None)
        return lease

    def _note_activity(self, activity: Literal["attempt", "key", "place"] | None) -> None:
        self.activity, self.activity_since = activity, clock().monotonic()
        # The heartbeat looks at every run, but only each ten seconds.
        if (limit := self.node.task.stuck_after) and activity and limit < 600:
            asyncio.get_running_loop().call_later(limit, self.claim.ledger.check_on, self)

    def wait_to_retry(self, seconds: float, error: Exception) -> None:
        task_run, now = self.task_run, clock().time()
        if not (task_run and task_run.ctx and task_run.run.started_at) or self.phase != "running":
            return
        started = task_run.run.started_at.timestamp()
        self.retry = Retry(now + seconds, task_run.ctx.attempt, started, explain(error), error)
        if seconds < (SHORT_PAUSE if self.session.store.any_loop else SHORT_PAUSE_IF_METERED):
            return
        self.move("wait")
        self.activity = self.change = None
        self.session.record(self._noting_retry)
        if self.claim.ledger.stop_by is not None:
            self.withdraw(self.claim.ledger.stop_by)

    def _noting_retry(self, change: Change) -> Steps[None]:
        if self.is_closed or self.phase != "waiting":
            return
        _, row = yield [self.key, self.rows.state]
        yield from self._write_records(change)
        if self.key in change.put and self.claim.is_waiting:
            state = State.read(row)._replace(retrying=int(self.claim.occurrence.at))
            change.put[self.rows.state] = str(state)

    # Its end.

    def stop(self, outcome: Outcome) -> None:
        """End it like this: now, or when its turn comes. Any thread may call it."""
        self.outcome = self.outcome or outcome
        if task_run := self.task_run:
            task_run.stop(Settled(self.outcome))

    def lose_lease(self) -> None:
        """Its session has lapsed. Any thread may call it."""
        if self.retry and self.claim.is_waiting:
            self.claim.hand_over()
        elif task_run := self.task_run:
            task_run.stop(lease_lost(self.node.name))

    def withdraw(self, stop_by: float) -> None:
        """At a shutdown: hand it over if it waits, or give up an attempt that would be too late."""
        if self.claim.is_waiting:
            self.claim.hand_over()
        elif self.phase == "waiting" and self.retry and (self.retry.at >= stop_by or self.is_held):
            self.stop(self.retry.given_up)

    def outcome_if_cancelled(self) -> Outcome | None:
        if self.claim.can_hand_over:
            self.claim.hand_over()
        return self.outcome or (self.retry and self.retry.given_up)

    def finish(self, run: Run, late_ending: Future[Run] | None) -> Awaitable[object] | None:
        if self.is_closed:
            return None
        claim, ledger = self.claim, self.claim.ledger
        if run.status is not SUCCEEDED:
            self._hand_over_if_cut_off(run)
        if self.phase != "handed over":
            self.move("end")
            if self.retry:  # the attempt that it waited for was never made
                run.attempts = self.retry.attempts
            if self.retry and run.status is Status.CANCELLED:
                run.reason = f"{run.reason}, after {self.retry.reason}"
            self.retry = None
        self.is_closed, self.task_run, self.final_run = True, None, run
        del claim.tickets[self.node.name]
        if not claim.tickets:
            claim.end()
        if late_ending:
            return self._finish_beside_thread(late_ending)
        if run.status is SUCCEEDED and run.task in claim.occurrence.background_work:
            # A success on record would hide a failure of that work.
            ledger.record_after_background_work(self, run)
            return self.session.record(self._releasing)
        del ledger.open_tickets[self]
        if claim.is_alone and run.status is not Status.CANCELLED:  # that is yet to be announced
            return self.session.record_last(self.ending)
        return self.session.record(self.ending)

    def _hand_over_if_cut_off(self, run: Run) -> None:
        claim = self.claim
        if isinstance(run.error, StoreUnavailable | LockLost) and claim.can_hand_over:
            claim.hand_over()
        if claim.is_handed_over and self.outcome is not CANCELLED:
            if self.phase == "running":  # on record, but it hasn't begun
                self.move("wait")
            self.move("hand over")

    def _finish_beside_thread(self, late_ending: Future[Run]) -> Awaitable[object] | None:
        def record_its_end(_: object) -> None:
            self.final_run, self.has_live_thread = late_ending.result(), False
            self.claim.ledger.open_tickets.pop(self)
            recording = self.session.record_and_leave(self.ending) or late_ending
            recording.add_done_callback(recorded.set_result)

        note_late(recorded := Future[object]())
        self.has_live_thread = True
        self.session.enter()
        # An event on record as failed would be redelivered, and run beside the thread.
        is_redelivered = self.claim.occurrence.once is Once.UNTIL_SUCCESS
        recording = None if is_redelivered else self.session.record(self.ending)
        late_ending.add_done_callback(record_its_end)
        return recording

    def _releasing(self, change: Change) -> Steps[None]:
        self.change = None
        return self.releasing(change, self.rows.lease)

    def ending(self, change: Change) -> Steps[None]:
        """Record the run, unless another replica has taken it over since, and free its keys."""
        leases = [] if self.has_live_thread else list(self.leases)
        keys = [self.key, self.rows.state, *leases]
        row, state_row, *lease_rows = self._recall(change, keys) or (yield keys)
        if row is not None and self.session.owns(row.split(" ", 2)[1]):
            state = stored = State.read(state_row)
            if self.phase == "handed over":
                state = yield from self._write_hand_over(change, Record.read(row), state)
            else:
                state = yield from self.write_ending(change, row, state)
            if state is not stored:
                change.put[self.rows.state] = str(state)
        # A stored schedule's lease is deleted with it, unless it has already gone.
        lasting = self.rows.lease if row or not self.rows.schedule else ""
        self.release(change, zip(leases, lease_rows, strict=True), lasting)

    def _recall(self, change: Change, keys: list[str]) -> list[str | None] | None:
        """Once only: these rows as its last change left them. If they differ, the write fails."""
        last, self.change = self.change, None
        if last is None:
            return None
        read, written, _ = last
        try:
            rows = [written[key] if key in written else read[key] for key in keys]
        except KeyError:
            return None
        change.expect.update(zip(keys, rows, strict=True))
        return rows

    def _write_hand_over(self, change: Change, record: Record, state: State) -> Steps[State]:
        if record.get("announced"):  # what was announced as lost must stay so
            return state
        if self.replaces:
            change.put[self.key] = str(self.replaces)
            ask_for_a_look(change, self.rows)
            return state
        waiting = Record.read(self.unfinished_record(True)).amended(cancel=record.get("cancel"))
        yield from hand_over(change, self.session, self.key, waiting)
        return state._replace(retrying=int(self.claim.occurrence.at)) if self.retry else state

    def write_ending(self, change: Change, record: str, state: State) -> Steps[State]:
        """Put the run's record in place of this one, and return the state that goes with it."""
        run, claim = self.final_run, self.claim
        assert run
        status = status_on_record(run)
        started = run.started_at
        timing = None if started is None else (started.timestamp(), run.duration or 0, run.attempts)
        result = "" if run.result is None else self.result_on_record(run)
        ending = claim.writer.ended(status, self.session.id, timing, run.reason, result)
        if status is not SUCCEEDED:
            ending = self._note_bad_ending(change, run, Record.read(ending), Record.read(record))
        elif state.succeeded != (instant := int(claim.occurrence.at)) and claim.timing:
            state = with_success(state, instant)
        change.put[self.key] = ending
        if state.retrying == claim.occurrence.at:
            state = state._replace(retrying=None)
        if claim.timing and isinstance(run.error, LockHeld) and started is None:
            block = Blocked(clock().time(), self.wanted_key or self.rows.lease, str(run.error))
            return with_block(change, self.session, self.key, state, block, self.stuck_limit)
        yield from ()
        is_over = started and self.needs_own_lease and not self.has_live_thread
        return without_block(state) if is_over else state

    def _note_bad_ending(self, change: Change, run: Run, ending: Record, earlier: Record) -> str:
        if self.replaces and run.status is Status.SKIPPED and run.started_at is None:
            return str(self.replaces)
        if run.status is not Status.SKIPPED:
            note_problem(change, self.rows)
        if run.status is Status.CANCELLED and (self.outcome is CANCELLED or earlier.get("cancel")):
            return str(ending.amended(cancel=True))
        if ending.status in INTERRUPTED and self.claim.timing and self.node.task.idempotent:
            ask_for_a_look(change, self.rows)
        return str(ending)

    def result_on_record(self, run: Run) -> str:
        return result_members(run.result, RESULT_LIMIT * self.node.task.keep_result, False)


def status_on_record(run: Run) -> Status:
    return Status.LOST if run.error and isinstance(run.error, LockLost) else run.status


def overlap(held: LockHeld) -> Outcome:
    return Outcome(Status.SKIPPED, str(held), held, elsewhere=True, deferred=True)


def paused(reason: str) -> Outcome:
    return Outcome(Status.SKIPPED, reason, elsewhere=True, deferred=True)
