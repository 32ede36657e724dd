"""`concurrency=`: how many of a handler's tasks run at once on an event loop."""

import asyncio
import threading
from contextvars import ContextVar

from cronroute.runtime.arguments import count


class Slot:
    def __init__(self, semaphore: asyncio.Semaphore) -> None:
        self.semaphore = semaphore
        self.held = True

    def release(self) -> None:
        self.held = False
        self.semaphore.release()


_current: ContextVar[Slot | None] = ContextVar("cronroute_slot", default=None)


class Slots:
    def __init__(self, size: int) -> None:
        self._size = count(size, "concurrency")
        self._local = threading.local()

    async def take(self) -> Slot | None:
        loop = asyncio.get_running_loop()
        if getattr(self._local, "loop", None) is not loop:
            self._local.loop, self._local.semaphore = loop, asyncio.Semaphore(self._size)
        semaphore = self._local.semaphore
        outer = _current.get()
        if outer and outer.held and outer.semaphore is semaphore:
            return None  # a task that awaits handler.fire() would wait for its own slot
        await semaphore.acquire()
        _current.set(slot := Slot(semaphore))
        return slot


def leave_slot() -> None:
    """For work that a task starts and doesn't wait for: it needs slots of its own."""
    _current.set(None)
