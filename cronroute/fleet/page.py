"""One page of a pass: a turn for each family that is due, all committed together."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from cronroute.core.node import Node
from cronroute.core.occurrence import Occurrence, Outcome
from cronroute.core.triggers import Tick
from cronroute.errors import NoFreePlace, ValidationError
from cronroute.fleet.cursor import ON_TIME
from cronroute.fleet.definitions import clear_lock_stores, deleting
from cronroute.fleet.due import Agenda, Due
from cronroute.fleet.format import FOREVER, LOOK, RecordWriter, ScheduleRows
from cronroute.fleet.index import move_entry, next_look, noting_leap
from cronroute.fleet.instants import Claiming, Room
from cronroute.fleet.ledger import Ledger
from cronroute.fleet.records import moment, with_followers
from cronroute.fleet.recovery import LossWatch
from cronroute.fleet.series import Family, Series, Stored, read_in_code, read_stored
from cronroute.fleet.session import Session
from cronroute.fleet.timing import shortest_ttl
from cronroute.fleet.transactions import Steps
from cronroute.runtime.failures import log
from cronroute.runtime.places import Place, Places
from cronroute.runtime.text import new_id
from cronroute.stores.protocol import Change
from cronroute.stores.source import StoreSource

TICK_SLACK = 59  # a tick stands for a minute


@dataclass(frozen=True, slots=True, init=False)
class StoredTick(Tick):
    """A stored schedule's `ctx.trigger`: a tick with a payload."""

    payload: Any  # type: ignore[misc]

    def __init__(self, tick: Tick, payload: Any) -> None:
        object.__setattr__(self, "at", tick.at)
        object.__setattr__(self, "cron", None)
        object.__setattr__(self, "schedule", None)
        object.__setattr__(self, "payload", payload)


class PlaceQueue:
    """A pass's way to the places that its runs need."""

    def __init__(self, places: Places | None) -> None:
        self._places = places
        self._needy: Node | None = None  # the latest task that found none
        self._spare: Place | None = None
        self._has_waited_too_long = False

    @property
    def is_short(self) -> bool:
        return self._needy is not None

    def take(self, node: Node) -> Place | Outcome | None:
        """A place, or None if there is none, or the failure of a task that has waited too long."""
        assert self._places
        place, self._spare = self._spare or self._places.try_take(node.name), None
        if place is None and self._has_waited_too_long:
            return Outcome.failure(self._places.refusal(node.name, node.place_limit))
        self._needy = self._needy if place else node
        return place

    async def wait_for_room(self) -> int:
        """Returns how many runs can then be claimed."""
        assert self._places
        assert self._needy
        self._has_waited_too_long = False
        try:
            self._spare = await self._places.take(self._needy.name, self._needy.place_limit)
        except NoFreePlace:
            self._has_waited_too_long = True
            return 2**31
        return 1 + self._places.free

    def release_spare(self) -> None:
        spare, self._spare = self._spare, None
        if spare:
            spare.release()


@dataclass
class Page:
    agenda: Agenda
    ledger: Ledger
    places: PlaceQueue
    trace_ids: dict[int, str]
    tick: Tick | None  # without one, it is serving
    now: int
    loss_watch: LossWatch | None

    def __post_init__(self) -> None:
        self.trigger = self.tick or Tick(at=moment(self.now))
        self._occurrences: dict[int, tuple[Occurrence, RecordWriter]] = {}

    def occurrence_at(self, instant: int) -> tuple[Occurrence, RecordWriter]:
        """The one that the tasks in code share."""
        if instant not in self._occurrences:
            trace_id = self.trace_ids.setdefault(instant, new_id())
            occurrence = Occurrence.of_instant(
                self.trigger, instant, self.ledger.env, None, trace_id
            )
            self._occurrences[instant] = occurrence, RecordWriter(trace_id)
        return self._occurrences[instant]

    async def commit(self, source: StoreSource, turns: list[Turn]) -> None:
        """Raises StoreUnavailable. Whatever may then have been claimed is handed over."""
        ledger, is_committed = self.ledger, False
        try:
            session = ledger.session(store := ledger.store(source))
            batch = session.batch()
            if self.loss_watch:
                batch.steps.append(self.loss_watch.checking)
            for turn in turns:
                turn.session, nodes = session, turn.due.nodes
                if len(nodes) > 1 or nodes[0].stack.locks:
                    turn.session = ledger.session(store, shortest_ttl(nodes))
                    turn.session.batch()  # it joins the same one
                batch.steps.append(turn.step)
            await ledger.commit(batch)
            is_committed = True
        finally:
            self.places.release_spare()
            for turn in turns:
                turn.conclude(is_committed)
        self._tidy_up(turns, session)

    def _tidy_up(self, turns: list[Turn], session: Session) -> None:
        """The writes that needn't be part of a claim."""
        if (watch := self.loss_watch) and any(turn.has_written for turn in turns):
            session.batch().steps.append(partial(watch.counting, self.now))
        for task in {turn.due.nodes[0].name for turn in turns if turn.has_leapt}:
            session.record(partial(noting_leap, task, self.now))
        for due in (turn.due for turn in turns if turn.has_removed):
            assert due.schedule
            self.ledger.spawn(clear_lock_stores(due.schedule, due.nodes, self.ledger))


class Turn(Claiming):
    """One Due's step, which reads its rows, plans, claims, and moves its entry in the index."""

    is_main = is_first_attempt = True
    has_written = has_leapt = has_removed = False
    _place: Place | None = None
    _stored: Stored | None = None

    def __init__(self, page: Page, due: Due) -> None:
        self.due, self._page, self.ledger = due, page, page.ledger
        self.asked, self.live_instant, self.has_waited = due.asked, due.at, due.has_waited
        self.now = due.found_at if page.tick and due.schedule is None else page.now
        self.found_at = min(due.found_at, self.now)
        self.slack = TICK_SLACK if page.tick else ON_TIME

    @property
    def due_again(self) -> Due:
        """Its Due, less the groups that have had their outcome."""
        answered = {id(answer.group) for answer in self.result.answers}
        return self.due._replace(asked=[group for group in self.asked if id(group) not in answered])

    def step(self, change: Change) -> Steps[None]:
        watch, schedule = self._page.loss_watch, self.due.schedule
        if self.ledger.is_closed or (self.attempts and (yield from self._confirm_attempt(change))):
            return
        self.result, self.has_written = Claiming.result, False
        family = yield from (
            self._read_stored(schedule, change) if schedule else self._read_in_code()
        )
        if not family:
            return
        if watch and (lost := watch.lost):
            for series in family.values():
                series.skip_what_was_lost(change, *lost)
        yield from self.plan_and_claim(family, change)
        self.is_first_attempt = False
        if schedule and not self.result.lacks_room:
            yield from self._move_entry(schedule, change, family)
        for series in () if self.has_removed else family.values():
            series.adopt_schedule(change)
            series.save(change)
        if self.ledger.is_closed:  # the call was cancelled while this step waited for the store
            change.put.clear()
        self.has_written = bool(change.put)

    def _read_in_code(self) -> Steps[Family]:
        nodes, back_at = self.due.nodes, self._page.agenda.back_at
        keep, asked = self.session.store.keep, self.now if self.asked else FOREVER
        family = yield from read_in_code(nodes, keep, self.now, self._served_since, asked)
        for name in back_at.keys() & family.keys() if back_at else ():
            family[name].skip_to(min(back_at[name], self.now))
        # A task with no schedule matters only if it had one, whose retry must now end.
        matters = nodes[0].schedules or any(s.state.retrying for s in family.values())
        return family if matters else {}

    def _read_stored(self, schedule: ScheduleRows, change: Change) -> Steps[Family]:
        page, due, keep = self._page, self.due, self.session.store.keep
        try:
            self._stored = stored = yield from read_stored(
                change, due.nodes, schedule, keep, self.now
            )
        except ValidationError as error:  # say, its zone is newer than this replica's rules
            if schedule.task not in page.agenda.unreadable:
                page.agenda.unreadable.add(schedule.task)
                text = "can't read the schedule %r of %r, and leaves it to other replicas: %s"
                log.error(text, schedule.id, schedule.task, error)
            return {}
        if stored is None and due.entry and (yield [due.entry]) != [None]:
            change.put[due.entry], self.has_written = None, True
        if stored and due.at is not None:  # an entry may only ask for a look, ahead of the instant
            on_time = max(due.at, self.found_at - self.slack)
            self.live_instant = stored.family[schedule.task].timing.first(on_time, self.now)
        return stored.family if stored and not stored.is_task_paused else {}

    def _served_since(self, name: str) -> int:
        page, latest = self._page, self.now if self.due.at is None else self.due.at - 1
        # If its rows have vanished since the first attempt, the store has been emptied.
        is_new_here = self.is_first_attempt and not page.tick
        return min(page.agenda.added_at.get(name, latest), latest) if is_new_here else latest

    def schedule_version(self, series: Series) -> str:
        return str(self._stored.definition.since) if self._stored else series.timing.digest

    def occurrence_at(self, instant: int) -> tuple[Occurrence, RecordWriter]:
        page, stored, schedule = self._page, self._stored, self.due.schedule
        if stored is None or schedule is None:
            return page.occurrence_at(instant)
        payload = stored.definition.payload_json
        tick = StoredTick(page.trigger, None if payload == "null" else json.loads(payload))
        occurrence = Occurrence.of_instant(tick, instant, page.ledger.env, schedule.id)
        occurrence.schedule_task = schedule.task
        occurrence.timezone = stored.family[schedule.task].timing.zone
        return occurrence, RecordWriter(occurrence.trace_id)

    def take_place(self, node: Node) -> Room | Outcome:
        if self.ledger.is_closed:
            return "full"
        found = self._place or self._page.places.take(node)
        if isinstance(found, Place):
            self._place, found.task = found, node.name
            return "placed"
        # On Cloudflare each further page would take queries, of which there are few.
        return found or ("full" if self.session.store.any_loop else "it may wait")

    def _move_entry(self, rows: ScheduleRows, change: Change, family: Family) -> Steps[None]:
        entry, first, now, result = self.due.entry, family[rows.task], self.now, self.result
        self.has_leapt = any(series.has_leapt for series in family.values())
        at = next_look(first, result, now, now if self._page.tick else now + 1)
        is_in_use = result.written or result.is_busy_elsewhere
        is_main_entry = not result.written and entry == rows.due(first.state.due or 0)
        self.has_removed = self.due.is_removal and is_main_entry and at is None and not is_in_use
        if self.has_removed:
            yield from deleting(rows, first.node.catch_up, change, family)
            return
        queued = None  # its entry in the queue for a key that the task's schedules share
        if result.block and result.block.is_named_key:
            queued = entry if entry and self.due.at is None else rows.waiting(result.block.instant)
        if entry and entry != queued and (result.written or (yield [entry])[0]):
            change.put[entry] = None
        if queued and queued != entry:
            change.put[queued] = LOOK
        is_earlier = at is not None and at < (first.state.due or math.inf)
        if result.written or is_main_entry or (is_earlier and not (queued and queued == entry)):
            first.state = move_entry(change, rows, first.state, at, now)
        if len(family) > 1:
            first.state = with_followers(first.state, rows.task, family)

    def _confirm_attempt(self, change: Change) -> Steps[bool]:
        """After a lost reply, find whether an earlier attempt's change was made."""
        made = [(each, *each.written) for each in self.attempts if each.written]
        rows = yield [key for _, key, _ in made]
        ours = [
            (row == record, place)
            for place, ((_, _, record), row) in enumerate(zip(made, rows, strict=True))
            if row and self.session.owns(row.split(" ", 2)[1])
        ]
        if not ours:
            return False
        self.result, key, _ = made[max(ours)[1]]
        change.put[key] = change.expect[key]  # so that the session knows that it is open
        for ticket in self.result.claim.tickets.values() if self.result.claim else ():
            ticket.change = None
            self.session.hold(ticket.key)
            # This write opens the session again, even if it expired while the reply was awaited.
            if not (yield from ticket.has_kept_leases()):
                ticket.claim.hand_over()
        return True

    def conclude(self, is_committed: bool) -> None:
        super().conclude(is_committed)
        if self._place and is_committed and self.result.claim:
            self.result.claim.place = self._place
        elif self._place:
            self._place.release()
