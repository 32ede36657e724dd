"""Claims for reruns. A rerun has a record of its own, and notes its outcome in the instant's."""

from __future__ import annotations

from collections.abc import Sequence

from cronroute.core.occurrence import Outcome
from cronroute.core.plan import Job
from cronroute.core.report import Run, Status
from cronroute.errors import LockHeld
from cronroute.fleet.batches import Batch
from cronroute.fleet.claims import Claim, GroupClaim, Request, status_on_record
from cronroute.fleet.declarations import declared
from cronroute.fleet.format import (
    NOBODY,
    Record,
    RecordWriter,
    instant_name,
    read_state,
    rerun_name,
    waiter_key,
    whole_folder,
    write_state,
)
from cronroute.fleet.leases import AS_RERUN, any_held
from cronroute.fleet.progress import Progress
from cronroute.fleet.records import settle
from cronroute.fleet.session import Session
from cronroute.fleet.state import with_listing, with_success
from cronroute.fleet.transactions import Steps
from cronroute.stores.protocol import Change

PLACEHOLDER = Record(Status.SKIPPED, NOBODY).amended(reason="it has been rerun", placeholder=True)


class RerunClaim(GroupClaim):
    """The request's `detail` names the task whose success makes it needless, if there is one."""

    __slots__ = ("_standing_before",)

    def __init__(
        self, request: Request, session: Session, jobs: Sequence[Job], is_main: bool
    ) -> None:
        super().__init__(request, session, jobs, is_main)
        self._standing_before: dict[Claim, str | None] = {}
        for claim in self.claims:
            claim.key = claim.rows.reruns + request.record_name
            claim.label += AS_RERUN

    @classmethod
    def prepare(cls, request: Request) -> None:
        occurrence, now = request.occurrence, request.clock.time()
        request.record_name = rerun_name(occurrence.at, now, request.caller)
        details = {"source": occurrence.trigger.source, "event": occurrence.trigger.name}
        request.writer = RecordWriter(occurrence.trace_id, now, **details)

    def submit(self, batch: Batch) -> None:
        batch.steps.append(self._claiming)

    def _instant_key(self, claim: Claim) -> str:
        return claim.rows.runs + instant_name(self.request.occurrence.at)

    def _claiming(self, change: Change) -> Steps[None]:
        claims = self.claims
        if claims[0].is_closed:
            return
        keys = [self._instant_key(claim) for claim in claims]
        own, *rows = yield [claims[0].key, *keys]
        if own is not None:  # after a lost reply, or in a second store that is the same one
            for claim in claims:
                claim.is_won = claim.may_own = True
                self.session.hold(claim.key)
            change.put[claims[0].key] = own
            return
        records = yield from settle(change, zip(keys, rows, strict=True))
        outcome = yield from self._refusal(records)
        for claim, key in zip(claims, keys, strict=True):
            claim.outcome, claim.is_won = outcome, outcome is None
            if claim.is_won:
                yield from self._take(change, claim, records.get(key))

    def _refusal(self, records: dict[str, Record]) -> Steps[Outcome | None]:
        for claim in self.claims:
            name, record = claim.node.name, records.get(self._instant_key(claim))
            if name == self.request.detail and record and record.standing == Status.SUCCEEDED:
                return Outcome(Status.SKIPPED, "it has already run", silent=True)
            keys = [claim.rows.lease, *declared(claim.node).lock_keys]
            is_running = record is not None and record.status == Status.RUNNING
            is_awaited = any((yield [waiter_key(key) for key in keys]))
            if is_running or is_awaited or (yield from any_held(keys)):
                held = LockHeld(
                    f"{name!r} is running, or one of its keys is held. Try again later."
                )
                return claim.overlap(held)._replace(silent=True)
        return None

    def _take(self, change: Change, claim: Claim, record: Record | None) -> Steps[None]:
        request, rows, store = self.request, claim.rows, self.session.store
        instant, now, keep = int(request.occurrence.at), request.clock.time(), rows.keep(store)
        head, state, lease = yield [rows.head, rows.state, rows.lease]
        progress = Progress(rows, head, state, keep, instant, now)
        if progress.needs_loading and progress.state.born is None:
            yield from progress.load(change)
        claim.may_own, claim.last_success = True, progress.last_success
        self.session.hold(claim.key)
        change.put[claim.key] = request.writer.claimed(self.session.id)
        # Not before it has a place: a live instant could hold that, and wait for this lease.
        if claim.needs_own_lease and request.can_start_now(claim.job):
            yield from claim.take(change, rows.name, rows.lease, lease)

        # Until it ends, the instant stands as lost: that is the truth if this process dies.
        self._standing_before[claim] = record.details.get("rerun") if record else None
        if record or not progress.is_too_old:
            change.put[self._instant_key(claim)] = str(
                (record or PLACEHOLDER).amended(rerun="lost")
            )
            progress.kept += record is None
        kept = progress.state.reruns + 1
        if kept > keep:
            oldest = yield whole_folder(rows.reruns, kept - keep)
            for key, each in (yield from settle(change, oldest)).items():
                if each.status != Status.RUNNING:
                    change.put[key] = None
                    kept -= 1
        listed = with_listing(change, rows, progress.state, request.record_name)
        progress.state = listed._replace(reruns=kept)
        progress.save(change)

    def rows_to_finish(self, claim: Claim) -> tuple[str, ...]:
        return claim.rows.state, self._instant_key(claim)

    def write_ending(
        self, change: Change, claim: Claim, run: Run, record: str, rows: list[str | None]
    ) -> None:
        state, original = rows[:2]
        change.put[claim.key] = self.ended(claim, run)
        if original is not None:
            has_run = run.status is not Status.SKIPPED and run.started_at is not None
            standing = status_on_record(run) if has_run else self._standing_before.get(claim)
            change.put[self._instant_key(claim)] = str(
                Record.read(original).amended(rerun=standing)
            )
        if run.status is Status.SUCCEEDED:
            instant = int(self.request.occurrence.at)
            change.put[claim.rows.state] = write_state(with_success(read_state(state), instant))
