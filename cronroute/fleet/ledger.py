"""A ledger has what some runs share in this process: their sessions, tickets and news."""

import asyncio
import json
import logging
import threading
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from cronroute.core.announce import announce, report_news, tell_end_hooks
from cronroute.core.context import Context
from cronroute.core.node import Node
from cronroute.core.occurrence import Occurrence, Once, Outcome
from cronroute.core.report import Run, RunIncomplete, RunStuck, Status
from cronroute.core.task_run import TaskRun
from cronroute.core.triggers import RERUN, Event, Tick
from cronroute.errors import RecordedError, StoreUnavailable
from cronroute.fleet.format import News, Record, State, read_in_flight
from cronroute.fleet.records import note_problem, run_at
from cronroute.fleet.runs import CANCELLED, Ticket
from cronroute.fleet.session import DEFAULT_TTL, Session
from cronroute.fleet.timing import SOONEST_STUCK
from cronroute.fleet.transactions import Batch, Steps, Transactions
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import log
from cronroute.runtime.tasks import call_on, cancel_and_wait
from cronroute.runtime.text import new_id
from cronroute.runtime.threads import HAS_THREADS
from cronroute.runtime.user_code import side_threads
from cronroute.stores.protocol import Change, Store
from cronroute.stores.source import StoreSource, resolve_store

T = TypeVar("T")

LONG_WAIT_FOR_A_PLACE = 5  # seconds, after which the record says so, for health()
BLOCKED_LOOP = 5  # seconds without an answer, after which an event loop counts as blocked


class Ledger:
    """Implements `core.task_run.Ledger`. Whoever makes one must `close` it."""

    def __init__(self, nodes: Mapping[str, Node], env: Any, invocation: object = None) -> None:
        """Ledgers of one `invocation` can share writes even on Cloudflare."""
        self.env, self.opened_at = env, clock().time()
        self.open_tickets: dict[Ticket, None] = {}
        self.sessions: dict[tuple[int, float], Session] = {}
        self.stop_by: float | None = None
        self.is_closed = False
        self.on_lock_taken: Callable[[str, object], None] | None = None
        self.before_close: list[Callable[[], None]] = []
        self.lock_claims: dict[object, asyncio.Task[dict[str, Outcome]]] = {}  # by group
        self._nodes = nodes
        self._invocation = invocation or object()
        self._caller = new_id()
        self._loop = asyncio.get_running_loop()
        self._stores: dict[int, Store] = {}
        self._work: list[asyncio.Task[Any]] = []

    def store(self, source: StoreSource) -> Store:
        """The same one each time. Raises StoreUnavailable if a function doesn't give one."""
        if id(source) not in self._stores:
            self._stores[id(source)] = resolve_store(source, self.env)
        return self._stores[id(source)]

    def session(self, store: Store, ttl: float = DEFAULT_TTL) -> Session:
        if (session := self.sessions.get((id(store), ttl))) is None:
            session = self.sessions[id(store), ttl] = Session(
                store, self._caller, ttl, self._invocation
            )
            session.on_lost, session.on_beat = self._stop_runs_of, self._check_on_runs_of
        return session

    async def commit(self, batch: Batch) -> None:
        """Wait for it, and start to announce what it has found. Raises StoreUnavailable."""
        await batch
        self.announce_news()
        await batch.committed()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start work that `close` waits for."""
        self._work.append(task := self._loop.create_task(work))
        return task

    def withdraw(self, stop_by: float) -> None:
        """The process is shutting down, and its grace ends at this time."""
        self.stop_by = stop_by
        for ticket in list(self.open_tickets):
            if not ticket.is_closed:
                ticket.withdraw(stop_by)

    async def close(self) -> None:
        self.is_closed = True
        for claim in dict.fromkeys(t.claim for t in list(self.open_tickets) if not t.is_closed):
            claim.abandon()
        try:
            await self._finish_work()
            for callback in self.before_close:
                callback()
            if any(session.may_have_news for session in self.sessions.values()):
                for session in self.sessions.values():
                    await session.wait_until_written()
                self.announce_news()
                await self._finish_work()
        finally:
            for session in self.sessions.values():
                session.leave()
            await cancel_and_wait(self._work)
        for session in self.sessions.values():
            await session.wait_until_written()

    async def _finish_work(self) -> None:
        for task in self._work:  # it may grow meanwhile
            if not task.done():
                await asyncio.wait([task])

    def record_after_background_work(self, ticket: Ticket, run: Run) -> None:
        self.spawn(self._record_after_background_work(ticket, run))

    async def _record_after_background_work(self, ticket: Ticket, run: Run) -> None:
        occurrence = ticket.claim.occurrence
        work = occurrence.background_work[run.task]
        for task in work:  # it may grow meanwhile
            await asyncio.wait([task])
        reports = [task.result() for task in work if not task.cancelled() and not task.exception()]
        del self.open_tickets[ticket]
        if ticket.outcome is CANCELLED:
            ending = CANCELLED[:2]
        elif failure := next((run for report in reports for run in report.failures), None):
            ending = Status.FAILED, f"work that it started failed: {failure.reason}"
        elif len(reports) < len(work):
            ending = Status.CANCELLED, "work that it started was cancelled"
        elif occurrence.once is Once.UNTIL_SUCCESS and any(each.deferred for each in reports):
            ending = Status.FAILED, "work that it started didn't succeed"
        else:
            ending = None
        if ending:
            ticket.final_run = run = replace(run, status=ending[0], reason=ending[1], result=None)
        ticket.session.record(ticket.ending)
        if run.status is Status.CANCELLED:
            await announce(ticket.node, Context(TaskRun(occurrence, ticket.node)), run)

    # These are called from the heartbeat's thread, so that they work while this loop is blocked.

    def _stop_runs_of(self, session: Session) -> None:
        for ticket in list(self.open_tickets):
            if ticket.session is session:
                ticket.lose_lease()

    def _check_on_runs_of(self, session: Session) -> None:
        to_cancel = json.loads(session.cancel_row or "[]")
        for ticket in list(self.open_tickets):
            if ticket.session is session:
                if ticket.key in to_cancel:
                    ticket.stop(CANCELLED)
                    for work in ticket.claim.occurrence.background_work.get(ticket.node.name, ()):
                        call_on(self._loop, work.cancel)
                self.check_on(ticket)
        if session.unannounced:
            call_on(self._loop, self.announce_news)

    def check_on(self, ticket: Ticket) -> None:
        """Note in its record if it is stuck, or has waited long for a place."""
        if ticket.activity is None or ticket.is_flagged or ticket not in self.open_tickets:
            return
        seconds = clock().monotonic() - ticket.activity_since + 0.001
        if ticket.activity == "place":
            is_stalled = seconds >= LONG_WAIT_FOR_A_PLACE
        else:
            is_long = seconds >= SOONEST_STUCK or ticket.node.task.stuck_after is not None
            is_stalled = is_long and seconds >= ticket.stuck_limit
        if is_stalled:
            ticket.is_flagged = True
            ticket.session.spawn(self._flag(ticket, ticket.activity, seconds))

    async def _flag(self, ticket: Ticket, activity: str, seconds: float) -> None:
        try:
            flagging = partial(_flagging, ticket, activity, clock().time() - seconds)
            record = await Transactions(ticket.session.store).result_of(flagging)
        except StoreUnavailable:
            ticket.is_flagged = False
            return
        if record:
            doing = "has gone on" if activity == "attempt" else "has waited for a key"
            run = run_at(ticket.key, record)
            news = RunStuck(run, f"it {doing} for {seconds:,.0f} s")
            log.error("%s", news, extra={"run": run})
            await self._report_though_blocked(ticket, news)

    async def _report_though_blocked(self, ticket: Ticket, news: RunStuck) -> None:
        """A task that is stuck may be blocking the event loop on which its reporters run."""
        once = threading.Lock()

        async def report() -> None:
            if once.acquire(blocking=False):
                ctx: Context[Any] = Context(TaskRun(ticket.claim.occurrence, ticket.node))
                await report_news(ticket.node, ctx, news)

        call_on(self._loop, lambda: self.spawn(report()))
        await asyncio.sleep(BLOCKED_LOOP)
        if not once.locked() and HAS_THREADS:
            side_threads.submit(lambda: asyncio.run(report()))

    # Bad news is announced at least once: it stays in the store until someone has told it.

    def announce_news(self) -> None:
        """Start to announce what steps have left in the store."""
        for session in self.sessions.values():
            if session.unannounced:
                keys, session.unannounced = sorted(session.unannounced), set()
                self.spawn(self._announce_rows(session, keys))

    async def _announce_rows(self, session: Session, keys: list[str]) -> None:
        # Read back, since only the store knows which attempts of which steps were committed.
        with suppress(StoreUnavailable):
            rows = await Transactions(session.store).read(keys)
            news = [each for row in rows if row for each in read_in_flight(row)[1]]
            await asyncio.gather(*map(self._announce, news))
            session.forget_news([key for key, row in zip(keys, rows, strict=True) if row])

    async def _announce(self, news: News) -> None:
        record = Record.read(news.record)
        run = run_at(news.key, record)
        node, is_stuck = self._nodes.get(run.task), bool(record.get("stuck"))
        if news.total:
            error: Exception = RunIncomplete(run, news.total)
            if is_stuck:
                error = RunStuck(run, run.reason or "")
            is_mild = run.status in (Status.MISSED, Status.CANCELLED)
            log.log(logging.WARNING if is_mild else logging.ERROR, "%s", error, extra={"run": run})
            if run.status is Status.FAILED:  # its retry was given up
                error = RecordedError(run.reason)
            if node:
                await report_news(
                    node, Context(TaskRun(_occurrence_of(run, self.env), node)), error
                )
        if node and not is_stuck:
            await tell_end_hooks(node, run)


def _flagging(ticket: Ticket, activity: str, since: float, change: Change) -> Steps[Record | None]:
    """Returns the record, if the run is stuck and that is news."""
    row, state_row = yield [ticket.key, ticket.rows.state]
    record, state = Record.read(row or "gone -"), State.read(state_row)
    if not ticket.session.owns(record.owner) or ticket not in ticket.claim.ledger.open_tickets:
        return None
    change.put[ticket.key] = str(record.amended(stalled=[activity, round(since, 3)]))
    note_problem(change, ticket.rows)
    if activity == "place":
        return None
    if ticket.needs_own_lease:  # the instants that it blocks are then no news
        change.put[ticket.rows.state] = str(state._replace(stuck=True))
    is_our_mark = record.get("stalled") == [activity, round(since, 3)]  # after a lost reply
    return None if state.stuck and ticket.needs_own_lease and not is_our_mark else record


def _occurrence_of(run: Run, env: Any) -> Occurrence:
    at, trace_id = run.scheduled_at.timestamp(), run.trace_id or None
    if run.source in (Tick.source, RERUN):
        trigger = Event(RERUN, run.event) if run.source == RERUN else Tick(at=run.scheduled_at)
        return Occurrence.of_instant(trigger, int(at), env, run.schedule_id, trace_id)
    event = Event(run.source, run.event, id=run.event_id)
    occurrence = Occurrence.of_event(event, at, env, Once.UNTIL_SUCCESS, trace_id)
    occurrence.schedule_id = run.schedule_id
    return occurrence
