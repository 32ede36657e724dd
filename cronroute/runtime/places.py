"""Limits how many tasks run at once. A task runs only while it holds a place."""

from __future__ import annotations

import asyncio
import threading
from collections import Counter, OrderedDict
from contextvars import ContextVar

from cronroute.errors import NoFreePlace
from cronroute.runtime.clock import clock
from cronroute.runtime.process import reset_after_fork
from cronroute.runtime.tasks import call_on
from cronroute.runtime.threads import HAS_THREADS

DEFAULT_THREADS = 32
_POLL_INTERVAL = 0.01
_MOST_NAMED = 5


class Place:
    """One task's place. Any thread may release it, and more than once."""

    __slots__ = ("lent", "places", "task")

    def __init__(self, places: Places, task: str) -> None:
        self.places = places
        self.task = task
        self.lent: Places | None = None

    def release(self) -> None:
        self.places.release(self)


current_place: ContextVar[Place | None] = ContextVar("cronroute_place", default=None)
"""The place of the task that the running code belongs to."""


class Places:
    """A first-come semaphore that all threads and event loops share.

    With a `size`, every task needs one while its function runs. Without, only sync tasks do.
    """

    def __init__(self, size: int | None, root: Places | None = None) -> None:
        self.limits_all = size is not None
        self._size = size or DEFAULT_THREADS
        self._root = root
        self._reset()
        reset_after_fork(self, Places._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._held: set[Place] = set()
        self._waiting: OrderedDict[Place, asyncio.Future[None] | None] = OrderedDict()

    def for_caller(self) -> Places | None:
        """The places to use for a call. One made from inside a task must not wait for that task."""
        outer = current_place.get()
        if outer is None or outer not in outer.places._held:
            return self if self.limits_all or HAS_THREADS else None
        if (outer.places._root or outer.places) is not self:
            return self
        if self.limits_all and outer.lent is None:
            outer.lent = Places(1, root=self)
        return outer.lent

    @property
    def free(self) -> int:
        return self._size - len(self._held)

    def try_take(self, task: str) -> Place | None:
        """A place, if one is free now."""
        with self._lock:
            if len(self._held) >= self._size:
                return None
            self._held.add(place := Place(self, task))
            return place

    async def take(self, task: str, limit: float) -> Place:
        """Wait up to `limit` seconds for a place, or raise NoFreePlace."""
        place = Place(self, task)
        turn = asyncio.get_running_loop().create_future()
        with self._lock:
            if len(self._held) < self._size:
                self._held.add(place)
                return place
            self._waiting[place] = turn if HAS_THREADS else None
        try:
            if HAS_THREADS:
                timer = turn.get_loop().call_later(limit, _wake, turn)
                try:
                    await turn
                finally:
                    timer.cancel()
            else:
                await self._poll(place, limit)
            if place not in self._held:
                raise self.refusal(task, limit)
        except BaseException:
            self.release(place)
            raise
        return place

    async def _poll(self, place: Place, limit: float) -> None:
        # Cloudflare cancels an invocation that only waits for another one to wake it.
        give_up = clock().monotonic() + limit
        while place not in self._held and clock().monotonic() < give_up:
            await asyncio.sleep(_POLL_INTERVAL)

    def release(self, place: Place) -> None:
        with self._lock:
            self._held.discard(place)
            self._waiting.pop(place, None)
            while self._waiting and len(self._held) < self._size:
                following, turn = self._waiting.popitem(last=False)
                self._held.add(following)
                if turn is None:
                    continue
                if turn.get_loop() is asyncio._get_running_loop():
                    _wake(turn)
                elif not call_on(turn.get_loop(), _wake, turn):
                    self._held.remove(following)

    def refusal(self, task: str, limit: float) -> NoFreePlace:
        with self._lock:
            holders = Counter(place.task for place in self._held)
        names = ", ".join(repr(name) for name, _ in holders.most_common(_MOST_NAMED))
        more = " and others" * (len(holders) > _MOST_NAMED)
        return NoFreePlace(
            f"{task!r} waited {limit:g} s to start, but all {self._size} places are held, by"
            f" {names}{more}. Raise concurrency=, or its catch_up= to wait longer."
        )


def _wake(turn: asyncio.Future[None]) -> None:
    if not turn.done():
        turn.set_result(None)
