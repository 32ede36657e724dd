"""Starts one task's due schedules, as fast as this replica has room for them.

What it has no room for stays in the index, where other replicas find it.
"""

from __future__ import annotations

import asyncio
import json
import math
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any, cast

from cronroute.core.occurrence import Occurrence
from cronroute.core.plan import Group
from cronroute.core.report import Report
from cronroute.core.router import Router
from cronroute.core.triggers import CLOCK_SKEW, Tick
from cronroute.errors import StoreUnavailable, ValidationError
from cronroute.fleet.catch_up import ON_TIME
from cronroute.fleet.declarations import shortest_ttl
from cronroute.fleet.format import Definition
from cronroute.fleet.ledger import Claims, Ledger, RunOccurrence
from cronroute.fleet.news import announce_news
from cronroute.fleet.session import Session
from cronroute.fleet.stored.changes import clear_lock_stores, removing
from cronroute.fleet.stored.claims import StoredClaim, passing_over
from cronroute.fleet.stored.due import Due, Page, Timetable
from cronroute.fleet.stored.index import PAGE, Entry
from cronroute.fleet.stored.nodes import schedule_of
from cronroute.fleet.stored.waves import CLAIMED, ENDED, PLACED, Start, Wave
from cronroute.fleet.transactions import Step
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import log
from cronroute.runtime.places import DEFAULT_THREADS
from cronroute.runtime.text import new_id
from cronroute.stores.protocol import Store
from cronroute.stores.source import resolve_store

MOST_RUNNING = 10_000  # for one task, in one process
QUICK_RUN = 0.1  # seconds. It is worth waiting this long for a wave to free its places.


@dataclass(frozen=True, slots=True, init=False)
class StoredTick(Tick):
    """A stored schedule's `ctx.trigger`: a tick with a payload."""

    payload: Any  # type: ignore[misc]

    def __init__(self, at: int, payload: Any) -> None:
        Tick.__init__(self, at=datetime.fromtimestamp(at, UTC))
        object.__setattr__(self, "payload", payload)


@dataclass
class Setting:
    """What all the lanes of one tick, or of one serve(), share."""

    router: Router
    run: RunOccurrence
    ledger: Ledger
    env: Any
    spawn: Callable[[Coroutine[Any, Any, None]], object] = asyncio.create_task
    on_report: Callable[[Report, Due], object] = lambda report, due: None
    tick_at: int | None = None
    unreadable: set[str] = field(default_factory=set)  # the faults that have been logged

    def store(self) -> Store:
        assert self.ledger.store is not None
        return resolve_store(self.ledger.store, self.env)

    def now(self) -> int:
        return math.floor(clock().time()) if self.tick_at is None else self.tick_at


class Lane:
    """One task's way from the index to running. Tasks don't wait for each other's lanes."""

    def __init__(self, task: str, setting: Setting) -> None:
        self.task = task
        self.has_moved_index = False  # if so, the time of the next entry has changed
        self._setting = setting
        self._running = 0
        self._unclaimed: list[Wave] = []
        self._ready: deque[tuple[Start, Session]] = deque()
        self._has_room = asyncio.Event()
        self._backlogs: set[str] = set()  # the ids whose next instants wait for a run here

    async def take(self, entries: Sequence[Entry], looked_at: int) -> None:
        """Claim and start the entries' runs. Lateness is judged as of `looked_at`.

        Raises:
            StoreUnavailable: The entries that weren't claimed stay due.
        """
        setting = self._setting
        # A schedule may be listed twice. Its later entry waits for the next look.
        oldest = {e.rows.id: e for e in reversed(entries) if e.rows.id not in self._backlogs}
        entries = [entry for entry in entries if oldest.get(entry.rows.id) is entry]
        if not entries or self.task not in setting.router.graph.nodes:
            return
        store, (group,) = setting.store(), setting.router.groups_from(self.task)
        page = Page(group)
        await page.read(store, entries)
        # One session for them all, so that they cost one heartbeat.
        session = Session(store, new_id(), shortest_ttl([job.node for job in group]))
        setting.ledger.on_session(session)
        try:
            live, gone = [], []
            for entry in entries:
                row = page.rows.pop(entry.rows.definition)
                if row is None or entry.is_removal:
                    gone.append((entry, row))
                else:
                    live.append((entry, row))
            size = DEFAULT_THREADS if group[0].node.needs_place_first else PAGE
            for first in range(0, len(live), size):
                if session.is_open and not session.is_alive:
                    raise StoreUnavailable(f"A lease in {store!r} couldn't be renewed in time.")
                if setting.router.graph.nodes.get(self.task) is not group[0].node:
                    return  # it was removed or replaced while the last wave waited
                await self._take_wave(live[first : first + size], page, session, looked_at)
            await self._remove(gone, group, session)
        finally:
            session.leave()
            if setting.tick_at is not None:  # the process may be about to end
                setting.spawn(session.wait_until_written())

    async def _take_wave(
        self, found: list[tuple[Entry, str]], page: Page, session: Session, looked_at: int
    ) -> None:
        # While the store writes one wave, the next is made ready, and then a page is read.
        await self.wait_until_claimed(but_last=1)
        while self._running + len(found) > MOST_RUNNING:
            self._has_room.clear()
            await self._has_room.wait()
        # A tick stands for a minute.
        slack = ON_TIME if self._setting.tick_at is None else CLOCK_SKEW
        looked_at = min(looked_at, self._setting.now())  # a fast clock may have been put right
        earliest = math.ceil(looked_at - max(page.group[0].node.catch_up, slack))
        runs: list[tuple[Due, int]] = []
        too_late: list[Step] = []
        for due in self._read(found, page):
            if due.entry.is_slightly_ahead:
                if (instant := due.instant_to_run(math.ceil(looked_at - ON_TIME))) is not None:
                    runs.append((due, instant))
            elif (instant := due.instant_to_run(earliest)) is None:
                too_late.append(partial(passing_over, due, session))
            else:
                runs.append((due, instant))
        if runs:
            await self._start(runs, session, page.group[0].node.needs_place_first)
        if too_late:
            await session.commit(*too_late)
            self.has_moved_index = True
            self._setting.spawn(_finish_announcing(self._announce(session), session))

    def _read(self, found: list[tuple[Entry, str]], page: Page) -> Iterator[Due]:
        now, timetables = self._setting.now(), dict[str, Timetable]()
        for entry, row in found:
            definition = Definition.read(row)
            try:
                if (timetable := timetables.get(definition.schedule)) is None:
                    timetable = Timetable(page.group, schedule_of(definition), now)
                    timetables[definition.schedule] = timetable
            except ValidationError as error:  # say, its zone is newer than this replica's tzdata
                if self.task not in self._setting.unreadable:
                    self._setting.unreadable.add(self.task)
                    text = "can't read the schedule %r of %r, and leaves it to other replicas: %s"
                    log.error(text, entry.rows.id, self.task, error)
            else:
                yield Due(entry, row, definition, timetable, page)

    async def _start(
        self, runs: list[tuple[Due, int]], session: Session, needs_places: bool
    ) -> None:
        wave = Wave(len(runs))
        self._ready += [(Start(due, instant, wave), session) for due, instant in runs]
        try:  # workers whose runs end now go on with these, which is cheaper than new ones
            await asyncio.sleep(0)
        except BaseException:
            self._ready.clear()
            raise
        for _ in self._ready:
            self._setting.spawn(self._work())
        await asyncio.sleep(0)  # each run enters the session, which then stays open for it
        self._unclaimed.append(wave)
        if needs_places:
            await self.wait_until_claimed()
            await wave.wait_until(PLACED)
            # A run that has its place when it is claimed needs no second write to start.
            await wave.wait_until(ENDED, QUICK_RUN)

    async def wait_until_claimed(self, but_last: int = 0) -> None:
        """Call it after the last `take`. It raises as that does."""
        while len(self._unclaimed) > but_last:
            wave = self._unclaimed.pop(0)
            await wave.wait_until(CLAIMED)
            self.has_moved_index |= wave.has_moved_index
            if wave.error:
                self._unclaimed.clear()
                raise wave.error

    async def _work(self) -> None:
        while self._ready:
            await self._run(*self._ready.popleft())

    async def _run(self, start: Start, session: Session) -> None:
        setting, due = self._setting, start.due
        id, report = due.entry.rows.id, None
        self._running += 1
        if start.is_backlog:
            self._backlogs.add(id)
        try:
            tick = StoredTick(due.timetable.now, json.loads(due.definition.payload_json))
            occurrence = Occurrence.of_instant(tick, start.instant, setting.env, id)
            ledger = Ledger(
                session.store,
                setting.ledger.nodes,
                StoredClaim,
                is_late=True,
                on_claimed=self._note_claims,
                on_session=setting.ledger.on_session,
                shared_session=session,
                schedule=due.entry.rows,
                detail=start,
            )
            report = await setting.run(occurrence, [due.timetable.group], ledger)
        except Exception:
            log.exception("a stored schedule's run broke off")
        finally:
            start.reach(ENDED)
            if start.is_backlog:
                self._backlogs.discard(id)
            self._running -= 1
            self._has_room.set()
            # A wave's last run waits for all their outcomes, in case the process is about to end.
            if not (start.wave.yet_to_reach[ENDED] and due.timetable.coalesce):
                await session.wait_until_written()
        if report:
            setting.on_report(report, due)

    def _note_claims(self, claims: Claims) -> None:
        self._setting.ledger.on_claimed(claims)
        for group in claims.groups:
            cast(StoredClaim, group).tell_wave()
        claims.ledger.detail.reach(CLAIMED)

    async def _remove(
        self, gone: list[tuple[Entry, str | None]], group: Group, session: Session
    ) -> None:
        if gone:
            nodes, setting = [job.node for job in group], self._setting
            await session.commit(*(partial(removing, entry, row, nodes) for entry, row in gone))
            self.has_moved_index = True
            ended = [entry.rows for entry, row in gone if row]
            await clear_lock_stores(ended, nodes, session.store, setting.env)

    def _announce(self, session: Session) -> asyncio.Task[None]:
        return announce_news(session, self._setting.ledger.nodes, self._setting.env)


async def _finish_announcing(announcing: asyncio.Task[None], session: Session) -> None:
    await announcing
    await asyncio.sleep(0)  # its session leaves in a callback
    await session.wait_until_written()
