"""Claims for events. A sender redelivers on failure, so only a success or a live run stands."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from cronroute.core.occurrence import NO_RESULT
from cronroute.core.plan import Job
from cronroute.core.report import Run, Status
from cronroute.core.triggers import MANUAL, Event
from cronroute.errors import StoreUnavailable
from cronroute.fleet.batches import Batch
from cronroute.fleet.claims import RESULT_LIMIT, Claim, GroupClaim, Request, paused
from cronroute.fleet.format import (
    ACTIVE,
    NOBODY,
    News,
    Record,
    RecordWriter,
    State,
    TaskRows,
    event_name,
    name_in_folder,
    read_state,
    result_members,
    whole_folder,
    write_state,
)
from cronroute.fleet.records import outcome_after, settle
from cronroute.fleet.session import Session
from cronroute.fleet.state import with_listing
from cronroute.fleet.transactions import Steps
from cronroute.runtime.text import digest
from cronroute.stores.protocol import Change, Store

REMEMBER_IDS = 4 * 86400  # senders retry for up to three days
HANDOVER_LIMIT = 65536  # characters of JSON that are kept for a dependent, in case of a redelivery


class EventClaim(GroupClaim):
    is_exclusive = False  # different events run side by side

    __slots__ = ("_digest", "_temporary")

    def __init__(
        self, request: Request, session: Session, jobs: Sequence[Job], is_main: bool
    ) -> None:
        super().__init__(request, session, jobs, is_main)
        self._digest = digest(*request.occurrence.identity)
        self._temporary: set[Claim] = set()  # whose records hold a result only for a redelivery

    @classmethod
    def prepare(cls, request: Request) -> None:
        occurrence = request.occurrence
        event = occurrence.trigger
        assert isinstance(event, Event)
        request.record_name = event_name(occurrence.at, request.caller)
        details = {"source": event.source, "event": event.name, "id": event.id}
        details["digest"] = digest(*occurrence.identity)
        request.writer = RecordWriter(occurrence.trace_id, occurrence.at, **details)

    def submit(self, batch: Batch) -> None:
        # They all change their tasks' counts, so one by one each would need a round trip.
        batch.merge(tuple(claim.node.name for claim in self.claims), self, _claiming)

    def _id_keys(self, claim: Claim) -> tuple[str, str]:
        return claim.rows.event_ids + self._digest, claim.rows.old_events + self._digest

    def _record_key(self, claim: Claim, rows: dict[str, str | None]) -> str:
        """Where this event's record for the task is, or is to be."""
        id_key, old_key = self._id_keys(claim)
        if rows[id_key] is None and rows[old_key] is not None:
            return old_key
        return claim.rows.events + (rows[id_key] or self.request.record_name)

    def _take(
        self, change: Change, rows: dict[str, str | None], records: dict[str, Record]
    ) -> None:
        """Claim what is left of the group. It keeps `rows` and `records` up to date."""
        session, request = self.session, self.request
        for claim in self.claims:
            claim.key = self._record_key(claim, rows)
        standing = {
            claim: record
            for claim in self.claims
            if (record := records.get(claim.key))
            and record.status in (Status.SUCCEEDED, Status.RUNNING)
            and not session.owns(record.owner)
        }
        running = next((r for r in standing.values() if r.status == Status.RUNNING), None)
        for claim in self.claims:
            state = read_state(rows[claim.rows.state])
            claim.earlier = standing.get(claim, running)
            claim.is_won = claim.earlier is None
            claim.outcome = claim.earlier and outcome_after(claim.earlier, running is not None)
            claim.last_success = state.succeeded
            if not claim.is_won:
                continue
            claim.may_own = True
            if state.paused and not self.is_exclusive:
                claim.outcome = paused(state.paused)
            if claim.key in change.put:  # we found it lost, and nobody else will now
                session.leave_news(change, claim.key, [News(claim.key, str(records[claim.key]))])
            claim.starts = (
                request.can_start_now(claim.job) and not claim.needs_own_lease and not claim.outcome
            )
            writer, now = request.writer, request.clock.time()
            text = writer.started(session.id, now) if claim.starts else writer.claimed(session.id)
            change.put[claim.key], records[claim.key] = text, Record.read(text)
            claim.change = Change({}, {claim.key: text}, {})
            session.hold(claim.key)
            if rows[id_key := self._id_keys(claim)[0]] is None:
                change.put[id_key] = rows[id_key] = request.record_name

    def after_commit(self) -> bool:
        for claim in self.claims:
            if claim.earlier and claim.earlier.status == Status.SUCCEEDED:
                details = claim.earlier.details  # its dependents may be yet to succeed
                result = NO_RESULT if "unrecorded" in details else details.get("result")
                self.request.occurrence.results[claim.node.name] = result
                if "temporary" in details:
                    self._temporary.add(claim)
        return super().after_commit()

    def write_ending(
        self, change: Change, claim: Claim, run: Run, record: str, rows: list[str | None]
    ) -> None:
        if isinstance(run.error, StoreUnavailable) and run.started_at is None:
            ending = self.request.writer.ended(Status.MISSED, NOBODY, None, run.reason, "")
        else:
            ending = self.ended(claim, run)
        change.put[claim.key] = ending

    def result_on_record(self, claim: Claim, run: Run) -> str:
        if self.is_exclusive or not self._is_awaited(claim):
            return super().result_on_record(claim, run)
        if claim.node.task.keep_result:
            kept = result_members(run.result, RESULT_LIMIT, False)
            if '"result":' in kept:
                return kept
        self._temporary.add(claim)
        return result_members(run.result, HANDOVER_LIMIT, True)

    def _is_awaited(self, claim: Claim) -> bool:
        """Whether a redelivery could run a dependent, which would need this task's result."""
        occurrence = self.request.occurrence
        report, runs = occurrence.report, occurrence.runs
        left = [
            name
            for job in claim.job.dependents
            if (name := job.node.name) not in occurrence.results
            or name in occurrence.background_work
        ]
        if not left:
            return False
        statuses = (runs[c.node.name].status for c in self.claims if c.node.name in runs)
        is_settled = all(status in (Status.SUCCEEDED, Status.SKIPPED) for status in statuses)
        work = (task for name in left for task in occurrence.background_work.get(name, ()))
        is_done = all(task.done() and not task.cancelled() and task.result().ok for task in work)
        return not (runs and is_settled and is_done and not report.deferred)

    def close(self) -> None:
        for claim in self._temporary:
            if not self._is_awaited(claim):
                self.session.record(partial(_dropping_result, claim))


class FireClaim(EventClaim):
    """`fire` is an event that never comes twice, doesn't overlap, and ignores a pause."""

    is_exclusive = True
    __slots__ = ()


def _claiming(groups: list[EventClaim], change: Change) -> Steps[None]:
    """Claim the same tasks for several events."""
    tasks = [claim.rows for claim in groups[0].claims]
    store = groups[0].session.store
    groups = [group for group in groups if not group.claims[0].is_closed]
    keys = [key for task in tasks for key in (task.state, task.event_count)]
    id_keys = [group._id_keys(claim) for group in groups for claim in group.claims]
    keys += (key for pair in id_keys for key in pair)
    rows = dict(zip(keys, (yield keys), strict=True))
    earlier = [
        group._record_key(claim, rows)
        for group in groups
        for claim in group.claims
        if any(rows[key] for key in group._id_keys(claim))
    ]
    records: dict[str, Record] = {}
    if earlier:
        callers = tuple(group.session.caller for group in groups)
        found = zip(earlier, (yield earlier), strict=True)
        records = yield from settle(change, found, lambda owner: owner.startswith(callers))
    for group in groups:
        group._take(change, rows, records)
    for task in tasks:
        names = [
            name for key, name in change.put.items() if name and key.startswith(task.event_ids)
        ]
        if names:
            yield from _count(change, task, rows, names, store)


def _count(
    change: Change, task: TaskRows, rows: dict[str, str | None], names: list[str], store: Store
) -> Steps[None]:
    """Add these new records to the task's count, and drop the oldest past `keep`."""
    state = stored = read_state(rows[task.state])
    if state.listing is None and rows[task.event_count]:  # release 0.1 listed it
        state = state._replace(listing=ACTIVE)
    state = with_listing(change, task, state, max(names))
    kept = int(rows[task.event_count] or 0) + len(names)
    if kept > store.keep:
        # A bounded look, so that thousands of running events cost no more than a few.
        most = min(kept - store.keep, 2 * len(names) + 8)
        dropped, state = yield from _trim(change, task, state, most, store)
        kept -= dropped
    change.put[task.event_count] = str(kept)
    if state != stored:
        change.put[task.state] = write_state(state)


def _trim(
    change: Change, task: TaskRows, state: State, most: int, store: Store
) -> Steps[tuple[int, State]]:
    page = yield whole_folder(task.events, most, start=state.trim_from)
    oldest = {key: row for key, row in page if key not in change.put}
    change.expect.update(oldest)
    dropped = 0
    for key, record in (yield from settle(change, oldest.items())).items():
        if record.status == Status.RUNNING:  # or its redelivery would run beside it
            del change.expect[key]
            continue
        details = record.details
        change.put[key] = change.put[task.event_ids + details["digest"]] = None
        dropped += 1
        is_redelivered = details.get("source") != MANUAL and getattr(store, "atomic", True)
        if record.status == Status.SUCCEEDED and is_redelivered:
            kept = {k: details[k] for k in ("result", "temporary", "unrecorded") if k in details}
            old_key = task.old_events + details["digest"]
            change.put[old_key] = str(Record(record.status, NOBODY).amended(**kept))
            change.ttl[old_key] = REMEMBER_IDS
    # Next time look past those that are running, and now and then from the start again.
    is_stuck = len(page) == most and dropped <= most // 2
    return dropped, state._replace(trim_from=name_in_folder(page[-1][0]) + "!" if is_stuck else "")


def _dropping_result(claim: Claim, change: Change) -> Steps[None]:
    (row,) = yield [claim.key]
    if row is not None and "temporary" in (record := Record.read(row)).details:
        change.put[claim.key] = str(record.amended(result=None, temporary=None, unrecorded=True))
        if claim.key.startswith(claim.rows.old_events):
            change.ttl[claim.key] = REMEMBER_IDS
