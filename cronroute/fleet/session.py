"""A session: one expiring row, renewed by a heartbeat, that keeps claims and leases alive.

A thousand running tasks then cost one renewal, and a dead process frees all that it held at once.
A session also lists its runs in the store, so that others can find and announce them if it dies.
"""

from __future__ import annotations

import asyncio
import math
import os
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from itertools import count
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from cronroute.errors import StoreUnavailable
from cronroute.fleet.format import News, cancel_key, in_flight_key, session_key, write_in_flight
from cronroute.fleet.transactions import (
    Batch,
    Step,
    Steps,
    Transactions,
    call_store,
    next_batch,
    putting,
)
from cronroute.runtime.clock import Clock, clock
from cronroute.runtime.failures import log
from cronroute.runtime.process import at_exit
from cronroute.runtime.text import digest
from cronroute.stores.protocol import CALL_LIMIT, Change, Store

DEFAULT_TTL = 30.0
KEEP_TRYING = 3600  # seconds for which an outcome that couldn't be written is tried again

# As shares of the ttl.
RENEW_AFTER = 0.3
GIVE_UP_AFTER = 0.9  # the holder stops before the store lets another in

LONGEST_INTERVAL = 10  # seconds between renewals, which also bring requests to cancel
TTL_AT_EXIT = 0.3

_numbers = count()
still_recording: WeakSet[Session] = WeakSet()
"""Sessions with outcomes that an outage has kept out of the store."""


class Session:
    """It opens with the first write that needs it, and closes when its last user leaves."""

    def __init__(self, store: Store, caller: str, ttl: float, invocation: object = None) -> None:
        self._invocation = invocation or object()
        self.store = store
        self.caller = caller
        self.id = f"{caller}-{next(_numbers)}"
        self.key = session_key(self.id)
        self.is_open = False
        self.renewed_at = self.alive_until = -math.inf  # on the monotonic clock
        self.cancel_key = cancel_key(self.id)
        self.cancel_row: str | None = None  # as the heartbeat last read it
        self.on_lost: Callable[[Session], object] | None = None  # called from any thread
        self.on_beat: Callable[[Session], object] | None = None  # the same, at each renewal
        self.unannounced: set[str] = set()  # the keys of its rows of news
        self.ttl = ttl
        self._pid = os.getpid()
        self._clock = clock()
        self._context = copy_context()
        self._lease_loop = (
            self._clock.lease_loop() if store.any_loop else asyncio.get_running_loop()
        )
        self._heartbeat: Heartbeat | None = None
        self._is_needed = self._is_closed = False
        self._unlisted: list[str] = []
        self._being_listed = 0
        self._own_rows: list[str] = []  # to delete when it closes
        self._users = 1
        self._users_lock = threading.Lock()
        self._batches: dict[Batch, list[Step]] = {}  # each with its steps that mustn't be lost
        self._backlog: list[Future[None]] = []
        self._latest_batch: Batch | None = None
        self._closing: Batch | None = None

    @property
    def is_alive(self) -> bool:
        return self.is_open and self._clock.monotonic() < self.alive_until

    @property
    def may_have_news(self) -> bool:
        return bool(self.unannounced or self._batches)

    @property
    def is_ours(self) -> bool:
        """False in a forked child, which must leave its parent's sessions alone."""
        return self._pid == os.getpid()

    def owns(self, owner: str) -> bool:
        # By caller, not by session: two store objects may well be the same store.
        return owner.startswith(self.caller)

    # For steps.

    def hold(self, record_key: str | None = None) -> None:
        """Say that this change names the session as the owner of a lease, or of this record."""
        self._is_needed = True
        if record_key:
            self._unlisted.append(record_key)

    def leave_news(self, change: Change, about: str, news: list[News]) -> None:
        """Store what must be announced, so that another process does it if this one can't."""
        key = in_flight_key(self.id, digest(about)[:16])
        change.put[key] = write_in_flight([], news)
        self.unannounced.add(key)
        self.hold()

    def forget_news(self, keys: list[str]) -> None:
        self._own_rows += keys

    # Committing.

    def batch(self) -> Batch:
        """The batch that is committed next. The session stays open until it has ended."""
        if (batch := self._latest_batch) and batch.is_open:
            return batch
        self._latest_batch = batch = next_batch(self.store, self._invocation)
        if batch not in self._batches:
            self._batches[batch] = []
            batch.hooks[self] = None
            batch.callbacks.append(self._after_batch)
            self.enter()
        return batch

    async def commit(self, *steps: Step) -> None:
        batch = self.batch()
        batch.steps += steps
        await batch.committed()

    async def commit_with_retry(self, step: Step) -> None:
        """Commit a step, waiting out an outage for as long as the session lasts."""
        while True:
            try:
                return await self.commit(step)
            except StoreUnavailable:
                if not self.is_alive:
                    raise

    def record(self, step: Step) -> Batch:
        """Commit a step. If the store is down, keep trying in the background."""
        batch = self.batch()
        batch.steps.append(step)
        self._batches[batch].append(step)
        return batch

    def record_last(self, step: Step) -> Batch:
        """`record` the session's only run. The same change closes it, which saves a write."""
        if self._users > 1 or not self.is_open or self.unannounced:
            return self.record(step)
        rows, self._own_rows, self._is_closed = self._closing_rows(), [], True

        def closing(change: Change) -> Steps[None]:
            yield from step(change)
            change.put.update(rows)

        return self.record(closing)

    def _closing_rows(self) -> dict[str, str | None]:
        # KV meters its writes, and the session's own row expires anyway.
        is_deleted = getattr(self.store, "atomic", True) and not self._is_closed
        return dict.fromkeys([self.key] * is_deleted + self._own_rows)

    def record_and_leave(self, step: Step) -> Future[None] | None:
        """Commit a step in the background, and then `leave`. Any thread may call it."""
        return self.spawn(self._keep_trying([step]))

    def before_write(self) -> Change | None:
        change = Change({}, {}, {})
        if self._is_needed and not self.is_open:
            change.put[self.key], change.ttl[self.key] = "1", self.ttl
            self.renewed_at = self._clock.monotonic()
            self.alive_until = self.renewed_at + self.ttl * GIVE_UP_AFTER
            # The heartbeat starts first, as a task may block this loop before it sees the reply.
            self._heartbeat = self._heartbeat or Heartbeat.of(
                self.store, self.ttl, self._lease_loop
            )
            self._heartbeat.add(self)
        if self._unlisted:
            self._own_rows.append(key := in_flight_key(self.id, next(_numbers)))
            change.put[key] = write_in_flight(self._unlisted, [])
        self._being_listed = len(self._unlisted)
        return change if change.put else None

    def after_write(self) -> None:
        self.is_open = True
        del self._unlisted[: self._being_listed]

    def _after_batch(self, batch: Batch) -> None:
        steps = self._batches.pop(batch)
        self._is_needed, self._unlisted = False, []
        if batch.error is None or not steps or self._heartbeat is None:
            self.leave()
            return
        log.warning("%d outcomes aren't recorded yet; still trying: %s", len(steps), batch.error)
        if backlog := self.spawn(self._keep_trying(steps)):
            self._backlog.append(backlog)

    async def _keep_trying(self, steps: list[Step]) -> None:
        give_up = self._clock.monotonic() + KEEP_TRYING
        pause, is_recorded = 0.1, False
        still_recording.add(self)
        try:
            while not is_recorded and self._clock.monotonic() < give_up:
                try:
                    await Transactions(self.store).run(steps)
                    is_recorded = True
                except StoreUnavailable:
                    await asyncio.sleep(pause)
                    pause = min(pause * 2, 5)
        finally:
            still_recording.discard(self)
            if not is_recorded:
                self._own_rows.clear()  # so that a sweep finds its runs, and announces them as lost
            closing = self._leave()
        if closing:
            with suppress(StoreUnavailable):
                await Transactions(self.store).run([closing])

    # Its life.

    def enter(self) -> None:
        """Keep the session open until a matching `leave`."""
        with self._users_lock:
            self._users += 1

    def leave(self) -> None:
        if closing := self._leave():
            self._closing = next_batch(self.store, self._invocation)
            self._closing.steps.append(closing)

    def _leave(self) -> Step | None:
        """For the last user, the step that closes the session."""
        with self._users_lock:
            self._users -= 1
            if self._users:
                return None
        self.on_lost = self.on_beat = None
        if self._heartbeat is None:
            return None
        self.lose()
        return putting(rows) if (rows := self._closing_rows()) else None

    async def wait_until_written(self) -> None:
        """Wait until what it was given is in the store, or has had its time."""
        if self._batches and self._latest_batch:  # they end in order
            await self._latest_batch.done.wait()
        if self._backlog:  # the process may be about to end
            await asyncio.wait(map(asyncio.wrap_future, self._backlog), timeout=CALL_LIMIT)
        if self._closing:
            await self._closing

    def lose(self) -> None:
        """Stop renewing it, and tell whoever depends on it."""
        self.alive_until = -math.inf
        if self._heartbeat:
            self._heartbeat.remove(self)
        if self.is_open and (on_lost := self.on_lost):
            on_lost(self)

    async def shorten(self, ttl: float) -> None:
        now = self._clock.monotonic()
        with suppress(Exception):
            change = Change({self.key: "1"}, {self.key: "1"}, {self.key: ttl})
            await self.store.write([change])
        if self.is_alive and self._heartbeat:
            self._heartbeat.remove(self)
            self.renewed_at, self.alive_until = now, now + ttl * GIVE_UP_AFTER
            self._heartbeat = Heartbeat.of(self.store, ttl, self._lease_loop)
            self._heartbeat.add(self)

    def spawn(self, work: Coroutine[Any, Any, None]) -> Future[None] | None:
        """Run `work` on the heartbeat's loop, which no task can block."""
        if self._lease_loop.is_closed():  # nothing renews the session now, so it will expire
            work.close()
            return None
        # In the creator's context, from whichever thread: it holds the clock.
        return self._context.copy().run(asyncio.run_coroutine_threadsafe, work, self._lease_loop)


class Heartbeat:
    """Keeps sessions alive. One write renews all those of a store that are due."""

    def __init__(self, store: Store, ttl: float, loop: asyncio.AbstractEventLoop) -> None:
        self.ttl = ttl
        self.sessions: dict[Session, None] = {}
        self._interval = min(ttl * RENEW_AFTER, LONGEST_INTERVAL)
        self._retry_after = self._interval / 6
        self._store = store
        self._loop = loop
        self._clock = clock()
        self._is_beating = False
        self._beating: Future[None] | None = None

    @classmethod
    def of(cls, store: Store, ttl: float, loop: asyncio.AbstractEventLoop) -> Heartbeat:
        if not store.any_loop:  # a Worker's timers end with the invocation that set them
            return cls(store, ttl, loop)
        key = id(store), ttl, id(loop)
        return _shared.get(key) or _shared.setdefault(key, cls(store, ttl, loop))

    def add(self, session: Session) -> None:
        """Any thread may call this, and `remove`."""
        self.sessions[session] = None
        if not self._is_beating and not self._loop.is_closed():
            self._is_beating = True
            start = asyncio.run_coroutine_threadsafe
            self._beating = copy_context().run(start, self._beat(), self._loop)

    def remove(self, session: Session) -> None:
        self.sessions.pop(session, None)
        if self._beating and not self._store.any_loop:
            self._is_beating = False
            self._beating.cancel()

    async def _beat(self) -> None:
        while True:
            # In this order, so that a session which another thread adds is never overlooked.
            self._is_beating = False
            if not (sessions := list(self.sessions)):
                return
            self._is_beating = True
            now = self._clock.monotonic()
            renew_at = min(session.renewed_at for session in sessions) + self._interval
            lapse_at = min(session.alive_until for session in sessions)
            await asyncio.sleep(min(max(renew_at - now, self._retry_after), lapse_at - now))
            await self._renew()

    async def _renew(self) -> None:
        now = self._clock.monotonic()
        due = []
        for session in list(self.sessions):
            if now >= session.alive_until - 1e-6:
                session.lose()
            elif now >= session.renewed_at + self._interval - self._retry_after:
                due.append(session)
        if not due:
            return
        opened = [session for session in due if session.is_open]
        # A request to cancel makes the renewal fail, so looking for one costs no call of its own.
        changes = [
            Change({s.key: "1", s.cancel_key: s.cancel_row}, {s.key: "1"}, {s.key: self.ttl})
            for s in due
        ]
        limit = min(CALL_LIMIT, self.ttl / 3, *(session.alive_until - now for session in due))
        with suppress(StoreUnavailable):
            made = await call_store(self._store, self._store.write(changes), limit)
            for session, was_renewed in zip(due, made, strict=True):
                if was_renewed and session in self.sessions:
                    session.renewed_at, session.alive_until = now, now + self.ttl * GIVE_UP_AFTER
                elif session in self.sessions and session in opened:
                    reading = self._store.read([session.key, session.cancel_key])
                    is_alive, session.cancel_row = await call_store(self._store, reading, limit)
                    if not is_alive:
                        session.lose()
                if session.is_alive and (on_beat := session.on_beat):
                    on_beat(session)


_shared: WeakValueDictionary[object, Heartbeat] = WeakValueDictionary()


def shorten(sessions: Iterable[Session], ttl: float) -> list[Future[None]]:
    """Renew them with this ttl from now on, as the process is about to end. Returns the writes."""
    longer = (s for s in sessions if s.is_alive and s._heartbeat and ttl < s._heartbeat.ttl)
    return [write for session in longer if (write := session.spawn(session.shorten(ttl)))]


@at_exit
def _shorten_at_exit() -> None:
    """A task's thread dies with the process, so its lease should too, and not 30 s later."""
    real = [each for each in _shared.values() if type(each._clock) is Clock]
    sessions = [session for each in real for session in list(each.sessions) if session.is_ours]
    wait(shorten(sessions, TTL_AT_EXIT), TTL_AT_EXIT)
