"""Claims for runs that no schedule brings: events, `fire`, and reruns.

A sender redelivers an event on failure, so there only a run that is done or live stands in the way.
A rerun has a record of its own, and notes its outcome in the instant's.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from cronroute.core.execute import Execution
from cronroute.core.occurrence import NO_RESULT, Occurrence, Once, Outcome
from cronroute.core.plan import Group
from cronroute.core.report import Run, Status
from cronroute.core.triggers import MANUAL, RERUN, Event
from cronroute.errors import LockHeld, StoreUnavailable
from cronroute.fleet.format import (
    NOBODY,
    Record,
    RecordWriter,
    ScheduleRows,
    State,
    TaskRows,
    event_name,
    name_in_folder,
    rerun_name,
    result_members,
    waiter_key,
    whole_folder,
)
from cronroute.fleet.leases import AS_RERUN, any_held
from cronroute.fleet.ledger import Ledger
from cronroute.fleet.records import (
    after_retry,
    end_and_tell,
    outcome_after,
    read_records,
    skipped,
    why_paused,
    with_listing,
    with_success,
)
from cronroute.fleet.runs import Claim, Ticket, overlap, paused, status_on_record
from cronroute.fleet.series import Series
from cronroute.fleet.session import Session
from cronroute.fleet.timing import declared, shortest_ttl
from cronroute.fleet.transactions import Batch, Steps
from cronroute.runtime.places import Places
from cronroute.runtime.text import digest, new_id
from cronroute.stores.protocol import Change, Store
from cronroute.stores.source import StoreSource

REMEMBER_IDS = 4 * 86400  # senders retry for up to three days
HANDOVER_LIMIT = 65536  # characters of JSON that are kept for a dependent, in case of a redelivery
PLACEHOLDER = skipped("it has been rerun").amended(placeholder=True)


def schedule_of(occurrence: Occurrence) -> ScheduleRows | None:
    id = occurrence.schedule_id
    return None if id is None else ScheduleRows(occurrence.schedule_task, id)


class GroupClaim(Claim):
    """A claim whose tickets are made first. Its step then says which of them are won."""

    ledger: Ledger

    def __init__(
        self, ledger: Ledger, session: Session, occurrence: Occurrence, group: Group, **details: str
    ) -> None:
        super().__init__(ledger, session, occurrence, RecordWriter(occurrence.trace_id, **details))
        self.group = group
        self.refusals: dict[str, Outcome] = {}
        first = (job.node for job in group if not (job.after or job.node.stack.start_delay))
        self.starting = {node.name: node for node in first if node.name not in occurrence.settled}
        """The tasks that have nothing to wait for."""

    def rows_of(self, name: str) -> TaskRows:
        return TaskRows(name, schedule_of(self.occurrence))

    def take_place(self, places: Places) -> None:
        """For the first that needs one. Any others start once they have theirs."""
        if needy := [name for name, node in self.starting.items() if node.needs_place]:
            self.place = places.try_take(needy[0])
            for name in needy[1:] if self.place else needy:
                del self.starting[name]

    def submit(self, batch: Batch) -> None:
        raise NotImplementedError

    def after_commit(self) -> None:
        self.discard(self.refusals)


def new_claim(
    ledger: Ledger, session: Session, occurrence: Occurrence, group: Group, is_main: bool
) -> GroupClaim:
    """`is_main` says whether the session's store is the handler's, and not only a lock's."""
    kind = RerunClaim if occurrence.trigger.source == RERUN else EventClaim
    return kind(ledger, session, occurrence, group, is_main)


async def claim_groups(
    ledger: Ledger,
    source: StoreSource | None,
    occurrence: Occurrence,
    groups: Sequence[Group],
    execution: Execution,
) -> None:
    """Claim the groups in the handler's store, if it has one, and add them to the execution."""
    claims: list[GroupClaim] = []
    try:
        for group in groups if source is not None else ():
            ttl = shortest_ttl(job.node for job in group)
            session = ledger.session(ledger.store(source), ttl)  # type: ignore[arg-type]
            claims.append(claim := new_claim(ledger, session, occurrence, group, True))
            claim.is_alone = len(groups) == 1 == len(group)
            if execution.places:
                claim.take_place(execution.places)
    except StoreUnavailable as error:  # the function that should give the store didn't
        failure = Outcome.failure(error)
        occurrence.settled.update((job.node.name, failure) for group in groups for job in group)
    if claims:
        await commit_claims(ledger, claims)
    for group in groups[len(claims) :]:
        execution.add(occurrence, group)
    for claim in claims:
        occurrence.settled.update(claim.refusals)
        execution.add(occurrence, claim.group, claim.tickets, claim.place)


async def commit_claims(ledger: Ledger, claims: Sequence[GroupClaim]) -> None:
    """They are in one store. Afterwards each has only the tickets that it has won, or may have."""
    for claim in claims:
        claim.submit(batch := claim.session.batch())
    try:
        await ledger.commit(batch)
    except StoreUnavailable as error:
        for claim in claims:
            claim.refusals = {}
            for ticket in claim.tickets.values():
                ticket.outcome, ticket.change = Outcome.failure(error), None
    else:
        for claim in claims:
            claim.after_commit()


class EventTicket(Ticket):
    claim: EventClaim

    def write_ending(self, change: Change, record: str, state: State) -> Steps[State]:
        run = self.final_run
        if run and isinstance(run.error, StoreUnavailable) and run.started_at is None:
            change.put[self.key] = self.claim.writer.ended(Status.MISSED, NOBODY, None, run.reason)
            return state
        return (yield from super().write_ending(change, record, state))

    def result_on_record(self, run: Run) -> str:
        kept = super().result_on_record(run)
        if '"result":' in kept or not self.claim.is_awaited(self.node.name):
            return kept
        self.claim.temporary[self.node.name] = self.key
        return result_members(run.result, HANDOVER_LIMIT, True)


class EventClaim(GroupClaim):
    """`fire` is an event that never comes twice, doesn't overlap, and ignores a pause."""

    def __init__(
        self, ledger: Ledger, session: Session, occurrence: Occurrence, group: Group, is_main: bool
    ) -> None:
        event = occurrence.trigger
        assert isinstance(event, Event)
        self._digest = digest(*occurrence.identity)
        details = {"source": event.source, "event": event.name, "id": event.id}
        super().__init__(ledger, session, occurrence, group, **details, digest=self._digest)
        self.temporary: dict[str, str] = {}  # records that hold a result only for a redelivery
        self._name = event_name(occurrence.at, new_id())
        self._is_fired = occurrence.once is Once.PER_CALL
        self._done: dict[str, tuple[str, Record]] = {}  # by an earlier delivery
        for job in group:
            ticket = EventTicket(self, job.node, self.rows_of(job.node.name), "")
            ticket.key = ticket.rows.events + self._name
            ticket.needs_own_lease = self._is_fired and is_main
        ledger.before_close.append(self._drop_temporary_results)

    def submit(self, batch: Batch) -> None:
        # They all change their tasks' counts, so one by one each would need a round trip.
        tasks = tuple(ticket.rows.escaped for ticket in self.tickets.values())
        batch.merge(tasks, self, _claiming_events)

    def id_keys(self, ticket: Ticket) -> tuple[str, str]:
        return ticket.rows.event_ids + self._digest, ticket.rows.old_events + self._digest

    def record_key(self, ticket: Ticket, rows: dict[str, str | None]) -> str:
        """Where this event's record for the task is, or is to be."""
        id_key, old_key = self.id_keys(ticket)
        if rows[id_key] is None and rows[old_key] is not None:
            return old_key
        return ticket.rows.events + (rows[id_key] or self._name)

    def take(self, change: Change, rows: dict[str, str | None], records: dict[str, Record]) -> None:
        """Claim what is left of the group. It keeps `rows` and `records` up to date."""
        session = self.session
        for ticket in self.tickets.values():
            ticket.key = self.record_key(ticket, rows)
        found = {n: r for n, t in self.tickets.items() if (r := records.get(t.key))}
        others = {name: each for name, each in found.items() if not session.owns(each.owner)}
        running = next((each for each in others.values() if each.is_unfinished), None)
        self.refusals, self._done = {}, {}
        for name, ticket in self.tickets.items():
            state, earlier = State.read(rows[ticket.rows.state]), others.get(name)
            if earlier and (earlier.is_done or earlier.get("cancel")) and not earlier.is_unfinished:
                self._done[name] = ticket.key, earlier
                self.refusals[name] = outcome_after(earlier)._replace(deferred=bool(running))
                continue
            if running:
                self.refusals[name] = outcome_after(running)
                continue
            ticket.last_success, ticket.phase, ticket.outcome = state.succeeded, "waiting", None
            if state.paused and not self._is_fired:
                ticket.outcome = paused(why_paused(state.paused))
            elif name in self.starting and not ticket.needs_own_lease:
                ticket.move("start")
            if earlier and ticket.key in change.put:  # we found it lost, and nobody else will now
                end_and_tell(change, session, ticket.key, earlier)
            change.put[ticket.key] = text = ticket.unfinished_record(False)
            records[ticket.key] = Record.read(text)
            ticket.change = change
            session.hold(ticket.key)
            if rows[id_key := self.id_keys(ticket)[0]] is None:
                change.put[id_key] = rows[id_key] = self._name

    def after_commit(self) -> None:
        super().after_commit()
        for name, (key, record) in self._done.items():
            if record.status == Status.SUCCEEDED:  # its dependents may be yet to succeed
                result = NO_RESULT if record.get("unrecorded") else record.get("result")
                self.occurrence.results[name] = result
                if record.get("temporary"):
                    self.temporary[name] = key

    def is_awaited(self, name: str) -> bool:
        """Whether a redelivery could run a dependent, which would need this task's result."""
        occurrence = self.occurrence
        report, runs = occurrence.report, occurrence.runs
        left = [
            dependent
            for job in self.group
            if name in job.after and not self._is_fired
            if (dependent := job.node.name) not in occurrence.results
            or dependent in occurrence.background_work
        ]
        if not left:
            return False
        statuses = (runs[job.node.name].status for job in self.group if job.node.name in runs)
        is_settled = all(status in (Status.SUCCEEDED, Status.SKIPPED) for status in statuses)
        work = (task for each in left for task in occurrence.background_work.get(each, ()))
        is_done = all(task.done() and not task.cancelled() and task.result().ok for task in work)
        return not (runs and is_settled and is_done and not report.deferred)

    def _drop_temporary_results(self) -> None:
        for name, key in self.temporary.items():
            if not self.is_awaited(name):
                self.session.record(partial(_dropping_result, key, self.rows_of(name)))


def _claiming_events(claims: list[EventClaim], change: Change) -> Steps[None]:
    """Claim the same tasks for several events."""
    if not (claims := [claim for claim in claims if not claim.ledger.is_closed]):
        return
    tasks = [ticket.rows for ticket in claims[0].tickets.values()]
    tickets = [(claim, ticket) for claim in claims for ticket in claim.tickets.values()]
    keys = [key for task in tasks for key in (task.state, task.event_count)]
    keys += (key for claim, ticket in tickets for key in claim.id_keys(ticket))
    rows = dict(zip(keys, (yield keys), strict=True))
    earlier = [c.record_key(t, rows) for c, t in tickets if any(rows[k] for k in c.id_keys(t))]
    records: dict[str, Record] = {}
    if earlier:
        callers = tuple(claim.session.caller for claim in claims)
        found = zip(earlier, (yield earlier), strict=True)
        records = yield from read_records(change, found, lambda owner: owner.startswith(callers))
    for claim in claims:
        claim.take(change, rows, records)
    for task in tasks:
        ids = task.event_ids
        if added := sum(1 for key, name in change.put.items() if name and key.startswith(ids)):
            yield from _count(change, task, rows, added, claims[0].session.store)


def _count(
    change: Change, task: TaskRows, rows: dict[str, str | None], added: int, store: Store
) -> Steps[None]:
    """Add new records to the task's count, and drop the oldest past `keep`."""
    stored = State.read(rows[task.state])
    state = with_listing(change, task, stored)
    kept, keep = int(rows[task.event_count] or 0) + added, task.keep(store)
    if kept > keep:
        # A bounded look, so that thousands of running events cost no more than a few.
        most = min(kept - keep, 2 * added + 8)
        dropped, state = yield from _trim(change, task, state, most, store)
        kept -= dropped
    change.put[task.event_count] = str(kept)
    if state != stored:
        change.put[task.state] = str(state)


def _trim(
    change: Change, task: TaskRows, state: State, most: int, store: Store
) -> Steps[tuple[int, State]]:
    page = yield whole_folder(task.events, most, start=state.trim_from)
    dropped = 0
    for key, row in page:
        # One that runs stays, or its redelivery would run beside it.
        if key in change.put or (record := Record.read(row)).is_unfinished:
            continue
        details, change.expect[key] = record.details, row
        change.put[key] = change.put[task.event_ids + details["digest"]] = None
        dropped += 1
        if record.is_done and details.get("source") != MANUAL and getattr(store, "atomic", True):
            names = "result", "temporary", "unrecorded", "attempts"
            old_key = task.old_events + details["digest"]
            kept = Record(record.status, NOBODY).amended(**{n: details.get(n) for n in names})
            change.put[old_key], change.ttl[old_key] = str(kept), REMEMBER_IDS
    # Next time look past those that are running, and now and then from the start again.
    is_stuck = len(page) == most and dropped <= most // 2
    return dropped, state._replace(trim_from=name_in_folder(page[-1][0]) + "!" if is_stuck else "")


def _dropping_result(key: str, rows: TaskRows, change: Change) -> Steps[None]:
    (row,) = yield [key]
    if row is not None and (record := Record.read(row)).get("temporary"):
        change.put[key] = str(record.amended(result=None, temporary=None, unrecorded=True))
        if key.startswith(rows.old_events):
            change.ttl[key] = REMEMBER_IDS


class RerunTicket(Ticket):
    replay = replay_once_started = AS_RERUN
    status_before: str | None = None  # of the instant's last rerun before this one

    def write_ending(self, change: Change, record: str, state: State) -> Steps[State]:
        state = yield from super().write_ending(change, record, state)
        run, instant = self.final_run, int(self.claim.occurrence.at)
        assert run
        (original,) = yield [key := self.rows.run(instant)]
        if original and (run.started_at or Record.read(original).get("rerun") == Status.LOST):
            status = self.status_before if run.started_at is None else status_on_record(run)
            change.put[key] = str(Record.read(original).amended(rerun=status))
        return with_success(state, instant) if run.status is Status.SUCCEEDED else state


class RerunClaim(GroupClaim):
    def __init__(
        self, ledger: Ledger, session: Session, occurrence: Occurrence, group: Group, is_main: bool
    ) -> None:
        event = occurrence.trigger.name
        super().__init__(ledger, session, occurrence, group, source=RERUN, event=event)
        # The same in a lock's store, which may be the handler's under another name.
        name = rerun_name(occurrence.at, ledger.opened_at, occurrence.trace_id)
        for job in group:
            rows = self.rows_of(job.node.name)
            RerunTicket(self, job.node, rows, rows.reruns + name).needs_own_lease = is_main

    def submit(self, batch: Batch) -> None:
        batch.steps.append(self._claiming)

    def _claiming(self, change: Change) -> Steps[None]:
        if self.ledger.is_closed:
            return
        tickets, instant = list(self.tickets.values()), int(self.occurrence.at)
        keys = [ticket.rows.run(instant) for ticket in tickets]
        own, *rows = yield [tickets[0].key, *keys]
        if own is not None:  # after a lost reply, or in a store that it has twice
            for ticket in tickets:
                self.session.hold(ticket.key)
            change.put[tickets[0].key] = own
            return
        records = yield from read_records(change, zip(keys, rows, strict=True))
        found = [records.get(key) for key in keys]
        refusal = (yield from self._refusal(tickets, found)) if tickets[0].needs_own_lease else None
        self.refusals = dict.fromkeys(self.tickets, refusal) if refusal else {}
        for ticket, record in () if refusal else zip(tickets, found, strict=True):
            assert isinstance(ticket, RerunTicket)
            yield from self._take(change, ticket, record)

    def _refusal(
        self, tickets: list[Ticket], records: list[Record | None]
    ) -> Steps[Outcome | None]:
        for ticket, record in zip(tickets, records, strict=True):
            name = ticket.node.name
            if name == self.occurrence.backfill_task and record and record.is_done:
                return Outcome(Status.SKIPPED, "it has already run", is_echo=True)
            keys = [ticket.rows.lease, *(key.row for key in declared(ticket.node).named_keys)]
            is_running = record is not None and record.is_unfinished and record.owner != NOBODY
            is_awaited = any((yield [waiter_key(key) for key in keys]))
            if is_running or is_awaited or (yield from any_held(keys)):
                why = f"{name!r} is running, or one of its keys is held. Try again later."
                return overlap(LockHeld(why))._replace(is_echo=True)
        return None

    def _take(self, change: Change, ticket: RerunTicket, record: Record | None) -> Steps[None]:
        rows, instant = ticket.rows, int(self.occurrence.at)
        keep = rows.keep(self.session.store)
        head, state, lease = yield [rows.head, rows.state, rows.lease]
        series = Series(ticket.node, rows, declared(ticket.node).timing, keep, head, state)
        ticket.last_success = series.state.succeeded
        self.session.hold(ticket.key)
        change.put[ticket.key] = self.writer.claimed(self.session.id)
        if ticket.needs_own_lease and ticket.node.name in self.starting:
            yield from ticket.take(change, rows.name, rows.lease, lease)
        record = record and after_retry(record)  # the rerun takes the place of a next attempt
        # Until it ends, the instant stands as lost: that is the truth if this process dies.
        ticket.status_before = record and record.get("rerun")
        if record or not series.may_have_run(instant):
            marked = (record or PLACEHOLDER).amended(rerun=Status.LOST)
            series.add_record(change, instant, str(marked), record is None)
        kept = series.state.reruns + 1
        for key, row in (yield whole_folder(rows.reruns, kept - keep)) if kept > keep else ():
            if not Record.read(row).is_unfinished:
                change.put[key] = None
                kept -= 1
        series.state = with_listing(change, rows, series.state)._replace(reruns=kept)
        series.save(change)
