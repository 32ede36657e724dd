"""`concurrency=`: how many of a handler's tasks run at once on an event loop."""

import asyncio
import threading
from contextvars import ContextVar

from cronroute.runtime.arguments import count


class Slot:
    def __init__(self, pool: asyncio.Semaphore, taken_from: asyncio.Semaphore) -> None:
        self.pool = pool
        self.loan: asyncio.Semaphore | None = asyncio.Semaphore()
        """A task that awaits handler.fire() lends its slot, or it could wait for itself."""
        self._taken_from = taken_from

    def release(self) -> None:
        self.loan = None
        self._taken_from.release()


_current: ContextVar[Slot | None] = ContextVar("cronroute_slot", default=None)


class Slots:
    def __init__(self, size: int) -> None:
        self._size = count(size, "concurrency")
        self._local = threading.local()

    async def take(self) -> Slot:
        loop = asyncio.get_running_loop()
        if getattr(self._local, "loop", None) is not loop:
            self._local.loop, self._local.pool = loop, asyncio.Semaphore(self._size)
        pool = source = self._local.pool
        outer = _current.get()
        if outer and outer.loan and outer.pool is pool:
            source = outer.loan
        await source.acquire()
        _current.set(slot := Slot(pool, source))
        return slot


def leave_slot() -> None:
    """For work that a task starts and doesn't wait for: it needs slots of its own."""
    _current.set(None)
