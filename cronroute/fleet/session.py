"""A session: one expiring row, renewed by a heartbeat, that keeps claims and leases alive.

A thousand running tasks then cost one renewal, and a dead process frees all that it held at once.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from typing import Any, NamedTuple

from cronroute.errors import StoreUnavailable
from cronroute.fleet.calls import ask, in_turn
from cronroute.fleet.rows import session_key
from cronroute.fleet.transactions import Step, Transactions
from cronroute.runtime.clock import clock
from cronroute.stores.protocol import CALL_LIMIT, Change, Store

DEFAULT_TTL = 30.0
SURE_SHARE = 0.9  # of the ttl: the holder gives up before the store lets another in
KEEP_TRYING = 3600  # seconds for which an outcome that couldn't be written is tried again

log = logging.getLogger("cronroute")


def new_id() -> str:
    return os.urandom(16).hex()


class _Queued(NamedTuple):
    steps: Sequence[Step]
    persist: bool
    done: "asyncio.Future[None]"


class Session(Transactions):
    """It opens with its first write, and closes when its last user leaves."""

    def __init__(self, store: Store, caller: str, ttl: float) -> None:
        super().__init__(store)
        self.caller = caller
        self.id = f"{caller}-{round(ttl * 1000)}"
        self.key = session_key(self.id)
        self._is_open = False
        self.on_lost: Callable[[Session], object] | None = None  # called from any thread
        self._ttl = ttl
        self._clock = clock()
        self._context = copy_context()
        self._loop = self._clock.lease_loop() if store.any_loop else asyncio.get_running_loop()
        self._sure_until = 0.0
        self._heartbeat: Future[None] | None = None
        self._users = 1
        self._users_lock = threading.Lock()
        self._queue: list[_Queued] = []
        self._backlog: list[Future[None]] = []
        self._flusher: asyncio.Task[None] | None = None

    @property
    def alive(self) -> bool:
        return self._is_open and self._clock.monotonic() < self._sure_until

    def owns(self, owner: str) -> bool:
        # By caller, not by session: two store objects may well be the same store.
        return owner.startswith(self.caller)

    def submit(self, *steps: Step, persist: bool = False) -> "asyncio.Future[None]":
        """Commit steps, in order, together with all others that come before the store is free.

        With `persist`, an outage is no error: they are tried again in the background.
        """
        loop = asyncio.get_running_loop()
        done = loop.create_future()
        self._queue.append(_Queued(steps, persist, done))
        if self._flusher is None:
            self._flusher = loop.create_task(self._flush())
        return done

    async def insist(self, step: Step) -> None:
        """Commit a step, waiting out an outage for as long as the session lasts."""
        while True:
            try:
                return await self.submit(step)
            except StoreUnavailable:
                if not self.alive:
                    raise

    async def _flush(self) -> None:
        batch = self._queue
        try:
            while self._queue:
                batch, self._queue = self._queue, []
                try:
                    await self.run([step for queued in batch for step in queued.steps])
                except Exception as error:
                    self._fail(batch, error)
                for queued in batch:
                    if not queued.done.done():
                        queued.done.set_result(None)
        except asyncio.CancelledError:
            self._fail(batch + self._queue, StoreUnavailable("The event loop is closing."))
            self._queue = []
            raise
        finally:
            self._flusher = None

    def _fail(self, batch: list[_Queued], error: Exception) -> None:
        lasting = [step for queued in batch if queued.persist for step in queued.steps]
        if lasting and self._heartbeat:
            log.warning("%d outcomes aren't recorded yet; trying on: %s", len(lasting), error)
            self.enter()
            if backlog := self._spawn(self._persist(lasting)):
                self._backlog.append(backlog)
        for _, persist, done in batch:
            if done.done():
                continue
            if persist:
                done.set_result(None)
            else:
                done.set_exception(error)

    def enter(self) -> None:
        """Keep the session open until a matching `leave_after`."""
        with self._users_lock:
            self._users += 1

    def leave_after(self, step: Step) -> None:
        """Commit a step in the background, and then leave. Call it from any thread."""
        self._spawn(self._persist([step]))

    async def _persist(self, steps: list[Step]) -> None:
        give_up = self._clock.monotonic() + KEEP_TRYING
        pause = 0.1
        try:
            while self._clock.monotonic() < give_up:
                with suppress(StoreUnavailable):
                    await Transactions(self.store).run(steps)
                    self._known = {}
                    return
                await asyncio.sleep(pause)
                pause = min(pause * 2, 5)
        finally:
            await self._leave()

    async def close(self) -> None:
        """Leave as the session's creator, once what it submitted is in or has had its time."""
        try:
            if self._flusher:
                await asyncio.wait([self._flusher])
            if self._backlog:  # the process may be about to end
                await asyncio.wait(map(asyncio.wrap_future, self._backlog), timeout=CALL_LIMIT)
        finally:
            await self._leave()

    async def _leave(self) -> None:
        with self._users_lock:
            self._users -= 1
            if self._users or self._heartbeat is None:
                return
        self.on_lost = None
        self._heartbeat.cancel()
        self._sure_until = 0
        # Other stores meter their writes, and the row expires anyway.
        if self._is_open and self.store.any_loop:
            closing = [Change({}, {self.key: None}, {})]
            with suppress(StoreUnavailable):
                await in_turn(self.store, lambda: ask(self.store, self.store.write(closing)))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "Future[None] | None":
        if self._loop.is_closed():  # nothing renews the session now, so it will expire
            work.close()
            return None
        # In the creator's context, from whichever thread: it holds the clock.
        return self._context.copy().run(asyncio.run_coroutine_threadsafe, work, self._loop)

    def _beat(self, expect: dict[str, str | None]) -> Change:
        return Change(expect, {self.key: "1"}, {self.key: self._ttl})

    async def _write(self, changes: list[Change]) -> list[bool]:
        if self._is_open:
            return await super()._write(changes)
        # The heartbeat starts first, as a task may block this loop before it sees the reply.
        if self._heartbeat:
            self._heartbeat.cancel()
        self._sure_until = self._clock.monotonic() + self._ttl * SURE_SHARE
        self._heartbeat = self._spawn(self._keep_alive())
        _, *made = await super()._write([self._beat({}), *changes])
        self._is_open = True
        return made

    async def _keep_alive(self) -> None:
        clock = self._clock.monotonic
        while self._users:
            left = self._sure_until - clock()
            await asyncio.sleep(max(left - self._ttl * 0.6, min(left, self._ttl / 20)))
            sent = clock()
            if sent >= self._sure_until:
                break
            limit = min(CALL_LIMIT, self._ttl / 3, self._sure_until - sent)
            with suppress(StoreUnavailable):
                renewal = self.store.write([self._beat({self.key: "1"})])
                was_open = self._is_open
                if all(await ask(self.store, renewal, limit)):
                    self._sure_until = sent + self._ttl * SURE_SHARE
                elif was_open:
                    break
        self._sure_until = 0
        if self._is_open and (on_lost := self.on_lost):
            on_lost(self)
