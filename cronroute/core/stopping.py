"""How a run is told to stop: a flag that threads can watch, and a time limit."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import TYPE_CHECKING, Any

from cronroute.errors import TaskTimeout
from cronroute.runtime.clock import clock

if TYPE_CHECKING:
    from cronroute.core.context import Context


class StopFlag(threading.Event):
    """True once it is set. Sync code can poll it, or `wait(seconds)` in place of a sleep."""

    on_set: Callable[[], object] | None = None  # for virtual time
    was_seen = False
    """Whether the task saw it set. If so, a function that returns may not have done its work."""

    def set(self) -> None:
        if not super().is_set():
            super().set()
            if self.on_set:
                self.on_set()

    def is_set(self) -> bool:
        if super().is_set():
            self.was_seen = True
        return self.was_seen

    __bool__ = is_set

    def wait(self, timeout: float | None = None) -> bool:
        clock().wait(self, timeout)
        return self.is_set()


class TimeLimit:
    """What `ctx.time_limit()` returns."""

    __slots__ = ("_ctx", "_left", "_seconds", "_task", "_timer", "expired")

    def __init__(self, ctx: Context[Any], seconds: float) -> None:
        self.expired = False
        self._ctx = ctx
        self._seconds = self._left = seconds
        self._task: Any = asyncio.current_task()
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> None:
        self._ctx._limits += (self,)
        self.resume()

    def resume(self) -> None:
        self._timer = self._task.get_loop().call_later(self._left, self._expire)

    def pause(self) -> bool:
        """Stop counting. Returns whether it was."""
        timer, self._timer = self._timer, None
        if timer:
            timer.cancel()
            self._left = timer.when() - self._task.get_loop().time()
        return timer is not None

    def _expire(self) -> None:
        self.expired, self._timer = True, None
        self._task.cancel()

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        ctx = self._ctx
        ctx._limits = ctx._limits[:-1]
        if self._timer:
            self._timer.cancel()
        if not self.expired:
            return
        self._task.uncancel()
        if error is None or (
            isinstance(error, Exception | asyncio.CancelledError) and not ctx.stopping
        ):
            # The cause's traceback shows where the task was stuck.
            raise TaskTimeout(f"{ctx.task!r} didn't end within {self._seconds:g} s.") from error


@contextmanager
def pausing(limits: Iterable[TimeLimit]) -> Iterator[None]:
    paused = [limit for limit in limits if limit.pause()]
    try:
        yield
    finally:
        for limit in paused:
            limit.resume()
