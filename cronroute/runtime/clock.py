"""The one place that reads clocks and waits on threads, so that virtual time can stand in."""

import asyncio
import threading
import time
from concurrent.futures import Future
from contextvars import ContextVar
from typing import TypeVar

from cronroute.runtime.threads import HAS_THREADS, background_loop, join

T = TypeVar("T")

CLOCK_SKEW = 60  # seconds by which the clocks of replicas and schedulers may differ


class Clock:
    """The real machine's time. `cronroute.testing` has a virtual one."""

    lead = 0.005
    """serve() claims an instant this many seconds early, so that its tasks start right on it."""

    def time(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def timer_for(self, seconds: float) -> float:
        """How long to set a timer for, on the way to a wall-clock time `seconds` from now."""
        if seconds <= 0.001:
            time.sleep(max(seconds, 0))  # an event loop's timers are coarser than this
            return 0
        # Timers miss a clock step or a suspend, so look each second. They also fire a little late.
        return min(1, max(0, seconds * 0.99 - 0.001))

    def lease_loop(self) -> asyncio.AbstractEventLoop:
        """The event loop on which leases are renewed."""
        return background_loop() if HAS_THREADS else asyncio.get_running_loop()

    def join(self, job: Future[T]) -> "asyncio.Future[T]":
        """Await a task's thread."""
        return join(job)

    def wait(self, flag: threading.Event, timeout: float | None) -> bool:
        """Block a task's thread until `flag` is set."""
        return threading.Event.wait(flag, timeout)


CURRENT_CLOCK = ContextVar("cronroute_clock", default=Clock())  # noqa: B039 (it has no state)
clock = CURRENT_CLOCK.get
