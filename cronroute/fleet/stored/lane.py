"""Starts one task's due schedules, as fast as this replica has room for them.

What it has no room for stays in the index, where other replicas find it.
"""

from __future__ import annotations

import asyncio
import math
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
from cronroute.fleet.format import Definition, TaskRows
from cronroute.fleet.ledger import Claims, Ledger, RunOccurrence
from cronroute.fleet.news import announce_news
from cronroute.fleet.session import Session
from cronroute.fleet.stored.changes import clear_lock_stores, removing
from cronroute.fleet.stored.claims import Due, Start, StoredClaim, passing_over
from cronroute.fleet.stored.index import Entry
from cronroute.fleet.stored.nodes import Target
from cronroute.fleet.stored.waves import Stage, Wave
from cronroute.fleet.transactions import Step, Transactions
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import log
from cronroute.runtime.places import DEFAULT_THREADS
from cronroute.runtime.text import new_id
from cronroute.stores.protocol import Store
from cronroute.stores.source import resolve_store

MOST_RUNNING = 10_000  # for one task, in one process
WAVE = 125  # runs. With more in flight, the garbage collector costs more than the batch saves.
MOST_CHARACTERS = 2_000_000  # of payloads in one wave
QUICK_RUN = 0.1  # seconds. It is worth waiting this long for a wave to free its places.


@dataclass(frozen=True, slots=True, init=False)
class StoredTick(Tick):
    """A stored schedule's `ctx.trigger`: a tick with a payload."""

    payload: Any  # type: ignore[misc]

    def __init__(self, at: datetime, payload: Any) -> None:
        Tick.__init__(self, at=at)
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
        self._last_wave: Wave | None = None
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
        if not entries:
            return
        store = setting.store()
        definitions = await Transactions(store).read([entry.rows.definition for entry in entries])
        if self.task not in setting.router.graph.nodes:
            return
        (group,) = setting.router.groups_from(self.task)
        # One session for them all, so that they cost one heartbeat.
        session = Session(store, new_id(), shortest_ttl([job.node for job in group]))
        try:
            live, gone = [], []
            for entry, row in zip(entries, definitions, strict=True):
                if row is None or entry.is_removal:
                    gone.append((entry, row))
                else:
                    live.append((entry, row))
            for wave in _split_into_waves(live, group[0].node.needs_place_first):
                if session.is_open and not session.is_alive:
                    raise StoreUnavailable(f"A lease in {store!r} couldn't be renewed in time.")
                if setting.router.graph.nodes.get(self.task) is not group[0].node:
                    return  # it was removed or replaced while the last wave waited
                await self._take_wave(wave, group, session, looked_at)
            await self._remove(gone, group, session)
        finally:
            session.leave()
            if setting.tick_at is not None:  # the process may be about to end
                setting.spawn(session.wait_until_written())

    async def _take_wave(
        self, found: list[tuple[Entry, str]], group: Group, session: Session, looked_at: int
    ) -> None:
        while self._running + len(found) > MOST_RUNNING:
            self._has_room.clear()
            await self._has_room.wait()
        # A tick stands for a minute.
        slack = ON_TIME if self._setting.tick_at is None else CLOCK_SKEW
        looked_at = min(looked_at, self._setting.now())  # a fast clock may have been put right
        earliest = math.ceil(looked_at - max(group[0].node.catch_up, slack))
        runs: list[tuple[Due, int]] = []
        too_late: list[Step] = []
        for due in self._read(found, group):
            if due.entry.is_slightly_ahead:
                if (instant := due.instant_to_run(math.ceil(looked_at - ON_TIME))) is not None:
                    runs.append((due, instant))
            elif (instant := due.instant_to_run(earliest)) is None:
                too_late.append(partial(passing_over, due, session))
            else:
                runs.append((due, instant))
        if runs:
            await self._start(runs, session)
        if too_late:
            await session.commit(*too_late)
            self.has_moved_index = True
            self._setting.spawn(_finish_announcing(self._announce(session), session))

    def _read(self, found: list[tuple[Entry, str]], group: Group) -> Iterator[Due]:
        task_states = {job.node.name: TaskRows(job.node.name).state for job in group}
        now = self._setting.now()
        for entry, row in found:
            try:
                target = Target(group[0].node, entry.rows, Definition.read(row))
            except ValidationError as error:  # say, its zone is newer than this replica's tzdata
                if self.task not in self._setting.unreadable:
                    self._setting.unreadable.add(self.task)
                    text = "can't read the schedule %r of %r, and leaves it to other replicas: %s"
                    log.error(text, entry.rows.id, self.task, error)
            else:
                yield Due(entry, row, target, target.adapt_group(group), now, task_states)

    async def _start(self, runs: list[tuple[Due, int]], session: Session) -> None:
        wave = Wave(len(runs))
        for number, (due, instant) in enumerate(runs):
            self._running += 1
            self._setting.spawn(self._run(Start(due, wave, number), instant, session))
        await asyncio.sleep(0)  # each run enters the session, which then stays open for it
        # One wave is made ready while the store writes the one before.
        await self.wait_until_claimed()
        self._last_wave = wave
        if runs[0][0].target.node.needs_place_first:
            await self.wait_until_claimed()
            await wave.wait_until(Stage.PLACED)
            # A run that has its place when it is claimed needs no second write to start.
            await wave.wait_until(Stage.ENDED, QUICK_RUN)

    async def wait_until_claimed(self) -> None:
        """Call it after the last `take`. It raises as that does."""
        wave, self._last_wave = self._last_wave, None
        if wave:
            await wave.wait_until(Stage.CLAIMED)
            self.has_moved_index |= wave.has_moved_index
            if wave.error:
                raise wave.error

    async def _run(self, start: Start, instant: int, session: Session) -> None:
        setting, due = self._setting, start.due
        id, base = due.entry.rows.id, setting.ledger

        def on_claimed(claims: Claims) -> None:
            base.on_claimed(claims)
            for group in claims.groups:
                cast(StoredClaim, group).tell_wave()
            start.reach(Stage.CLAIMED)

        if is_backlog := due.is_backlog(instant):
            self._backlogs.add(id)
        report = Report()
        try:
            tick = StoredTick(datetime.fromtimestamp(due.now, UTC), due.target.payload)
            ledger = Ledger(session.store, base.nodes, StoredClaim, is_late=True, detail=start)
            ledger.on_claimed, ledger.sessions = on_claimed, base.sessions
            ledger.shared_session = session
            occurrence = Occurrence.of_instant(tick, instant, setting.env, id)
            report = await setting.run(occurrence, [due.group], ledger)
        except Exception:
            log.exception("a stored schedule's run broke off")
        finally:
            start.reach(Stage.ENDED)
            if is_backlog:
                self._backlogs.discard(id)
            self._running -= 1
            self._has_room.set()
        if report:
            setting.on_report(report, due)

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


def _split_into_waves(
    found: list[tuple[Entry, str]], needs_places: bool
) -> Iterator[list[tuple[Entry, str]]]:
    if found:
        size = max(1, MOST_CHARACTERS // max(len(row) for _, row in found))
        size = min(size, DEFAULT_THREADS if needs_places else WAVE)
        yield from (found[first : first + size] for first in range(0, len(found), size))


async def _finish_announcing(announcing: asyncio.Task[None], session: Session) -> None:
    await announcing
    await asyncio.sleep(0)  # its session leaves in a callback
    await session.wait_until_written()
