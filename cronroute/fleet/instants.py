"""The step that plans one due family of series and claims its next group, in one change."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cronroute.core.node import Node
from cronroute.core.occurrence import Occurrence, Outcome
from cronroute.core.plan import Group, Job
from cronroute.core.report import Status
from cronroute.errors import LockHeld, StoreUnavailable
from cronroute.fleet.candidates import Unfinished, candidates
from cronroute.fleet.format import Blocked, Record, RecordWriter, read_lease, waiter_key
from cronroute.fleet.leases import AS_BACKLOG, REPLAY_MARK, go_next, rival_for, why_held
from cronroute.fleet.ledger import Ledger
from cronroute.fleet.plan import REFUSE, REPEAT, RESUME, TAKE, Decision, Standing, decide, first_of
from cronroute.fleet.records import (
    end_and_tell,
    outcome_after,
    read_records,
    skipped,
    with_block,
    without_block,
)
from cronroute.fleet.runs import Claim, Retry, Ticket, overlap, paused
from cronroute.fleet.series import Family, Series
from cronroute.fleet.session import Session
from cronroute.fleet.timing import declared, stuck_limit
from cronroute.fleet.transactions import Steps
from cronroute.runtime.clock import clock
from cronroute.stores.protocol import Change

TOO_OLD = skipped("too old: its record has been dropped")
SPLIT_GROUP = skipped("its group was claimed without it, by a replica with other tasks")

LONGEST_BLOCKED_WAIT = 15  # seconds between looks at a series that a held key blocks

Room = Literal["placed", "full", "it may wait"]
"""A task has a place, or its group must stay unclaimed, or it is claimed and then waits."""


class Answer(NamedTuple):
    """A group that is to be run, or only reported."""

    occurrence: Occurrence
    group: Group
    outcomes: dict[str, Outcome]  # of its tasks that won't run
    claim: Claim | None = None


class Block(NamedTuple):
    """A held key that keeps a group from being claimed."""

    series: Series
    instant: int
    key: str
    rival: str
    reason: str

    @property
    def is_named_key(self) -> bool:
        return self.key != self.series.rows.lease


@dataclass(slots=True)
class Attempt:
    """What one attempt of the step has come to."""

    answers: tuple[Answer, ...] = ()
    claim: Claim | None = None
    written: tuple[str, str] | None = None  # a record that shows whether the change was made
    lacks_room: bool = False
    block: Block | None = None
    retry_at: float = math.inf  # when a run that was handed over is to resume
    has_more_now: bool = False
    has_more_afterwards: bool = False  # once its claim has ended
    is_busy_elsewhere: bool = False


class Claiming(ABC):
    """A subclass's step reads the family, calls `plan_and_claim`, and saves each series."""

    ledger: Ledger
    session: Session
    is_main: bool  # it is the handler's store, and not only a lock's
    now: int
    found_at: int  # lateness is judged as of this time
    live_instant: int | None  # the one for which it has just come due
    asked: Sequence[Group]  # the groups to try at that instant, wherever the cursors are
    slack = 0  # seconds by which an instant may be late and still count as on time
    has_waited = False  # an earlier run has kept the asked groups waiting
    is_first_attempt = False
    attempts: Sequence[Attempt] = ()
    result = Attempt()  # the one that counts

    @abstractmethod
    def occurrence_at(self, instant: int) -> tuple[Occurrence, RecordWriter]: ...

    @abstractmethod
    def schedule_version(self, series: Series) -> str:
        """A retry is given up if this changes."""

    def take_place(self, node: Node) -> Room | Outcome:
        """An Outcome is the failure of a task that has waited too long for one."""
        return "placed"

    def plan_and_claim(self, family: Family, change: Change) -> Steps[None]:
        """Claim the oldest group that can run, and announce what can't."""
        self._family, self._change, self.result = family, change, Attempt()
        self.attempts = (*self.attempts, self.result)
        if not self._claim_if_plainly_due():
            yield from self._try_each_candidate()
        for series in family.values():
            if series.cursor.kept > series.keep:
                yield from series.trim(change)
        del self._family  # a page of them would keep the garbage collector busy

    def conclude(self, is_committed: bool) -> None:
        """Drop the claims of its other attempts. After a failure, any may have been made."""
        for attempt in self.attempts:
            if attempt.claim and not is_committed:
                attempt.claim.abandon()
            elif attempt.claim and attempt is not self.result:
                attempt.claim.discard(attempt.claim.tickets)

    def _claim_if_plainly_due(self) -> bool:
        """Nearly every pass is for a lone task's next instant, and that needs no planning."""
        instant = self.live_instant
        if len(self._family) > 1 or instant is None or not self.is_first_attempt:
            return False
        (series,) = self._family.values()
        node, expect = series.node, self._change.expect
        if (
            node.stack.locks
            or self.found_at - instant > self.slack
            or read_lease(expect[series.rows.lease])[1]
            or not series.is_plainly_due(instant, self.now)
        ):
            return False
        if node.needs_place and (room := self.take_place(node)) != "placed":
            self.result.lacks_room = room == "full"
            return self.result.lacks_room
        expect[series.rows.run(instant)] = None
        group = self.asked[0] if self.asked else [Job(node, (), [])]
        self._claim(instant, group, {}, {}, TAKE, not series.timing.is_one_off, node)
        return True

    def _try_each_candidate(self) -> Steps[None]:
        family = self._family
        self._unfinished = unfinished = Unfinished(self._change, self.session)
        for series in family.values():
            yield from unfinished.look_at(series, self.schedule_version(series))
        self.result.is_busy_elsewhere = bool(unfinished.busy)
        claimed: set[str] = set()
        still_due: set[str] = set()
        earliest = {n: s.earliest_to_run(self.found_at, self.slack) for n, s in family.items()}
        planned, live = family if self.is_main else {}, self.live_instant or 0
        for instant, group in candidates(planned, unfinished, self.now, earliest, self.asked, live):
            names = {job.node.name for job in group}
            is_behind = any(not family[name].node.coalesce for name in names & still_due)
            # A step claims one group at the most.
            if claimed or self.result.lacks_room or is_behind:
                self.result.has_more_now |= bool(claimed) and claimed.isdisjoint(names)
                still_due |= names
            elif not (yield from self._try(instant, group)):
                still_due |= names
            elif self.result.written:
                claimed = names
            else:
                still_due |= yield from self._go_past_refused(instant, names)
        self.result.has_more_afterwards |= bool(claimed and still_due)
        for name, series in family.items():
            if name not in still_due and name not in claimed:
                yield from self._pass_over(series)

    def _go_past_refused(self, instant: int, names: set[str]) -> Steps[set[str]]:
        """A backlog goes on after an instant that can't run. Returns the tasks that have one."""
        backlogged = set()
        for series in map(self._family.__getitem__, names):
            is_planned = instant > series.cursor.seen and not series.is_paused
            has_more = first_of(series.unseen(self.now), instant + 1) is not None
            if is_planned and has_more and not series.node.coalesce:
                yield from self._record_missed(series, instant, None)
                backlogged.add(series.node.name)
        self.result.has_more_now |= bool(backlogged)
        return backlogged

    def _try(self, instant: int, group: Group) -> Steps[bool]:
        """Claim the group if it can run now. Returns False if it must be tried again."""
        family = self._family
        is_asked = any(group is each for each in self.asked)
        members = [family[job.node.name] for job in group]
        active = [series for series in members if not series.is_paused_at(instant)]
        records = yield from self._records_at(instant, active)
        decision = self._decide(instant, active, records)
        is_live = is_asked or (
            instant == self.live_instant and self.found_at - instant <= self.slack
        )
        if decision is REFUSE or not active:
            return (yield from self._refuse(instant, group, records, is_asked, is_live))
        is_live &= not records and not members[0].timing.is_one_off
        outcomes = {s.node.name: paused(s.why_paused) for s in members if s not in active}
        if block := (yield from self._find_block(instant, group, outcomes, is_live)):
            return self._note_block(group, block, is_asked)
        roots = [job.node for job in group if not job.after and job.node.name not in outcomes]
        needy = next((node for node in roots if node.needs_place), None)
        room = self.take_place(needy) if needy else "placed"
        if room == "full":
            self.result.lacks_room = True
            return False
        if needy and isinstance(room, Outcome):
            outcomes[needy.name] = room
        for node in roots:
            if (retry := self._unfinished.retries.get(node.name)) and retry.instant < instant:
                self._unfinished.give_up_retry(family[node.name])
        for series in members:
            yield from self._advance(series, instant)
        if roots:
            placed = needy if room == "placed" else None
            self._claim(instant, group, outcomes, records, decision, is_live, placed)
        else:
            self._skip(instant, group, outcomes, records)
        return True

    def _records_at(self, instant: int, active: list[Series]) -> Steps[dict[str, Record]]:
        """By task. A new instant most likely has none, and if it does the write fails."""
        keys = [series.rows.run(instant) for series in active]
        if self.is_first_attempt and all(instant > s.cursor.seen for s in active):
            for key in keys:
                self._change.expect.setdefault(key, None)
        rows = yield keys
        if not any(rows):
            return {}
        found = yield from read_records(self._change, zip(keys, rows, strict=True))
        return {s.node.name: found[k] for s, k in zip(active, keys, strict=True) if k in found}

    def _decide(self, instant: int, active: list[Series], records: dict[str, Record]) -> Decision:
        standings = []
        for series in active:
            record, is_overtaken = records.get(series.node.name), series.cursor.claimed > instant
            # A lock's store may be the handler's under another name.
            is_own = record and not self.is_main and self.session.owns(record.owner)
            is_too_old = record is None and series.may_have_run(instant)
            standings.append(Standing(None if is_own else record, is_too_old, is_overtaken))
        now = max(self.now, clock().time())
        may_resume = any(at <= now for at in self._unfinished.retries_at(instant).values())
        window = min((series.catch_up for series in active), default=0)
        is_in_time = self.found_at - instant <= window
        may_repeat = is_in_time and all(series.node.task.idempotent for series in active)
        return decide(standings, may_resume, clock().time() - window if may_repeat else None)

    def _refuse(
        self, instant: int, group: Group, records: dict[str, Record], is_asked: bool, is_live: bool
    ) -> Steps[bool]:
        outcomes = {}
        for job in group:
            name, series = job.node.name, self._family[job.node.name]
            if series.is_paused_at(instant):
                outcomes[name] = paused(series.why_paused)._replace(is_echo=True)
                continue
            record = records.get(name) or (TOO_OLD if series.may_have_run(instant) else SPLIT_GROUP)
            outcomes[name] = outcome_after(record)
            self.result.is_busy_elsewhere |= record.is_unfinished
            if record is SPLIT_GROUP and is_live:
                yield from self._advance(series, instant)
                series.add_record(self._change, instant, str(record))
                outcomes[name] = outcomes[name]._replace(is_echo=False)
        if is_asked:
            self._report(instant, group, outcomes)
        retries = self._unfinished.retries_at(instant)
        upcoming = [at for at in retries.values() if at > clock().time()]
        for name in () if upcoming else retries.keys() & records.keys():
            self._unfinished.give_up_retry(self._family[name])  # part of its group has run since
        self.result.retry_at = min([self.result.retry_at, *upcoming])
        # With coalesce=False, later instants wait for the retry.
        return is_asked or not upcoming or all(job.node.coalesce for job in group)

    def _find_block(
        self, instant: int, group: Group, outcomes: dict[str, Outcome], is_live: bool
    ) -> Steps[Block | None]:
        """A live instant that overlaps is skipped, which goes in `outcomes`. Any other waits."""
        session = self.session
        for job in group if self.is_main else ():
            node, series = job.node, self._family[job.node.name]
            label = series.rows.escaped
            if node.name in outcomes or (is_live and job.after):
                continue
            if job.after and node.name in self._unfinished.busy:  # it has no lease until its turn
                reason = "its previous run is still to come"
                return Block(series, instant, series.rows.lease, AS_BACKLOG, reason)
            keys = [(node.name, series.rows.lease), *(() if is_live else self._named_keys(node))]
            for (name, key), row in zip(keys, (yield [key for _, key in keys]), strict=True):
                if not (rival := (yield from rival_for(row, session, label))):
                    continue
                reason, is_delayed = why_held(name, key, rival, label), node.stack.start_delay
                if not is_live or REPLAY_MARK in rival or (is_delayed and not node.coalesce):
                    return Block(series, instant, key, rival, reason)
                if not is_delayed:  # an overlap that jitter has caused is waited out
                    outcomes[node.name] = overlap(LockHeld(reason))
        return None

    def _named_keys(self, node: Node) -> list[tuple[str, str]]:
        """The name and row of each of its locks' keys that is in this store."""
        keys = []
        for key in declared(node).named_keys:
            with suppress(StoreUnavailable):  # its lock reports that, and other tasks go on
                if self.ledger.store(key.store) is self.session.store:
                    keys.append((key.name, key.row))
        return keys

    def _note_block(self, group: Group, block: Block, is_asked: bool) -> bool:
        instant = block.instant
        series, self.result.block = block.series, self.result.block or block
        self._mark_blocked(series, instant, block.key, block.reason)
        go_next(self._change, block.key, block.rival, 2 * LONGEST_BLOCKED_WAIT)
        if is_asked and REPLAY_MARK not in block.rival and series.node.coalesce:
            outcome = paused(f"it can't run now: {block.reason}")._replace(is_echo=True)
            self._report(instant, group, {job.node.name: outcome for job in group})
        return False

    def _mark_blocked(self, series: Series, instant: int, key: str, reason: str) -> None:
        block = Blocked(round(clock().time(), 3), key, reason)
        limit = stuck_limit(series.node, series.timing, instant)
        session, key = self.session, series.rows.run(instant)
        series.state = with_block(self._change, session, key, series.state, block, limit)

    def _report(self, instant: int, group: Group, outcomes: dict[str, Outcome]) -> None:
        self.result.answers += (Answer(self.occurrence_at(instant)[0], group, outcomes),)

    def _advance(self, series: Series, instant: int) -> Steps[None]:
        """Bring the cursor to an instant that is being claimed."""
        yield from self._record_missed(series, instant - 1, instant)
        if series.is_paused_at(instant):
            yield from series.record_start_of_pauses(self._change, self.session, instant)
            if not series.is_inside_pause(instant) and instant > series.cursor.seen:
                series.add_record(self._change, instant, series.paused_record)
        series.skip_to(instant)

    def _pass_over(self, series: Series) -> Steps[None]:
        """Nothing of it can run. What is due is missed, unless a pause holds it."""
        if series.is_paused:
            yield from series.record_start_of_pauses(self._change, self.session, self.now)
        elif self.is_main:
            yield from self._record_missed(series, self.now, None)

    def _record_missed(self, series: Series, until: int, claiming: int | None) -> Steps[None]:
        handed_back = self._unfinished.pass_by(series, until, claiming)
        if not self.is_main:
            series.skip_to(until)
        if handed_back is not None or first_of(series.spans(until)) is not None:
            session = self.session
            yield from series.record_missed_and_advance(self._change, session, until, handed_back)

    def _skip(
        self, instant: int, group: Group, outcomes: dict[str, Outcome], records: dict[str, Record]
    ) -> None:
        """None of it will run. With its final records written now, no crash can make it missed."""
        occurrence, writer = self.occurrence_at(instant)
        for job in group:
            name, series = job.node.name, self._family[job.node.name]
            if series.is_paused_at(instant):
                outcomes[name] = outcomes[name]._replace(is_echo=True)
                continue
            if name in outcomes:
                self._mark_blocked(series, instant, series.rows.lease, outcomes[name].reason)
            else:
                reason = f"its dependency {job.after[0]!r} was skipped"
                outcomes[name] = Outcome(Status.SKIPPED, reason, elsewhere=True)
            record = writer.ended(Status.SKIPPED, self.session.id, None, outcomes[name].reason)
            series.add_record(self._change, instant, record, name not in records)
            self.result.written = series.rows.run(instant), record
        self.result.answers += (Answer(occurrence, group, outcomes),)

    def _claim(
        self,
        instant: int,
        group: Group,
        outcomes: dict[str, Outcome],
        records: dict[str, Record],
        decision: Decision,
        is_live: bool,
        placed: Node | None,
    ) -> None:
        change, session = self._change, self.session
        occurrence, writer = self.occurrence_at(instant)
        self.result.claim = claim = Claim(self.ledger, session, occurrence, writer)
        has_started = False
        for job in group:
            node, series = job.node, self._family[job.node.name]
            if series.pauses and series.is_paused_at(instant):
                outcomes[node.name] = outcomes[node.name]._replace(is_echo=True)
                continue
            if claim.timing is None:
                claim.timing, claim.waits_for_keys = series.timing, series.timing.is_one_off
                claim.hands_over_retries = self.is_main or bool(self.schedule_version(series))
            ticket = self._new_ticket(claim, series, instant, records.get(node.name), decision)
            ticket.outcome = outcomes.pop(node.name, None)
            is_first = not (job.after or ticket.outcome)
            has_place = node is placed or not node.needs_place
            if is_first and not node.stack.start_delay and has_place:
                ticket.move("start")
                has_started = True
            # Later instants wait for a backlog's run, and aren't skipped as overlaps.
            is_backlog = (not node.coalesce and (self.has_waited or not is_live)) or (
                series.timing.first(instant + 1, self.now) is not None
                and first_of(series.unseen(self.now)) is not None
            )
            ticket.replay = ticket.replay_once_started = AS_BACKLOG * is_backlog
            self.result.has_more_afterwards |= is_backlog
            if is_first and self.is_main:
                self._take_keys(ticket, series, is_live)
        is_waiting = claim.may_be_queued = not has_started and claim.is_waiting
        for ticket in claim.tickets.values():
            change.put[ticket.key] = record = ticket.unfinished_record(is_waiting)
            session.hold(ticket.key)
            self.result.written = ticket.key, record
        self.result.answers += (Answer(occurrence, group, outcomes, claim),)

    def _new_ticket(
        self, claim: Claim, series: Series, instant: int, earlier: Record | None, decision: Decision
    ) -> Ticket:
        change = self._change
        ticket = Ticket(claim, series.node, series.rows, series.rows.run(instant))
        ticket.change, ticket.last_success = change, series.state.succeeded
        ticket.waits_for_replays, ticket.needs_own_lease = True, self.is_main
        ticket.schedule_version = self.schedule_version(series)
        if earlier and decision is not TAKE:
            if ticket.key in change.put:  # we found it lost, and nobody else will now
                end_and_tell(change, claim.session, ticket.key, earlier)
                earlier = earlier.amended(announced=True)
            ticket.replaces = earlier if decision is REPEAT else None
            if decision is RESUME and earlier.awaits_retry:
                ticket.retry, ticket.has_begun = Retry.of_record(earlier), True
                claim.started.append(ticket)
        series.cursor = series.cursor.after_claiming(instant, earlier is None)
        return ticket

    def _take_keys(self, ticket: Ticket, series: Series, is_live: bool) -> None:
        """They have been found free. A run that mustn't be skipped takes its locks' keys too."""
        node, keys = series.node, [(series.node.name, series.rows.lease)]
        if not is_live and (ticket.claim.waits_for_keys or not node.stack.start_delay):
            keys += self._named_keys(node)
        elif ticket.phase == "waiting" and node.coalesce:
            return
        if ticket.phase == "waiting" and not node.coalesce:
            ticket.replay = AS_BACKLOG  # so that no later instant gets ahead of it
        for name, key in keys:
            ticket.take_free(self._change, name, key, self._change.expect[key])
            if series.state.blocked:
                self._change.put[waiter_key(key)] = None
        if series.state.blocked and len(keys) > len(self._named_keys(node)):
            series.state = without_block(series.state)
